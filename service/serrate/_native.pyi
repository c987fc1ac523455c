"""The compiled extension, built from `service/native`. An install may lack it, so use `serrate.core.extension`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from serrate.core.rows import Array, Ints, Rows

Decoded: TypeAlias = tuple[Any, ...] | None
"""None where the request is wrong. A pair, such as ("rows", 100001), where a count has passed its limit. Otherwise the
first five fields of `Rows`, its dense blocks, its `shared`, the other fields of `Bound`, and the bytes of each field
that is left to Python.
"""

class Reader:
    def __init__(self, model: dict[str, Any], /) -> None:
        """`serrate.wire.native` describes the model."""

    def read(self, body: bytes, json: bool, /) -> Decoded: ...
    def read_group(
        self, bodies: Sequence[bytes], json: bool, options: Sequence[str], own_rows: int, rows: int, ids: int, /
    ) -> tuple[list[tuple[list[int], list[int], Decoded]], list[tuple[int, Decoded]]]:
        """The requests that were joined, as their positions, their rows and the whole. Then each of the others."""

    def read_objects(self, document: object, /) -> Decoded: ...
    def read_tensors(self, body: bytes, json_size: int, retrieves: bool, /) -> Decoded: ...
    def read_message(self, body: bytes, retrieves: bool, /) -> Decoded: ...
    def suspects(self, document: object, /) -> Ints | None: ...

def find_words(table: memoryview, words: tuple[str | int, ...], /) -> Ints:
    """In the table of a `Vocabulary`, the id of each word that it has in that very form, and otherwise -1."""

def words_at(table: memoryview, ids: Ints, /) -> list[Any]:
    """In a table of strings."""

def best(scores: Array, count: int, /) -> Ints:
    """As `core.ranking.best`, for float32 scores."""

class Splitter:
    def __init__(self, common: Sequence[bytes], own: Sequence[bytes], most_bytes: int, /) -> None:
        """The first two are names of headers, in lower case."""

    def split(self, message: bytes, /) -> tuple[Any, ...] | None:
        """For exactly one POST: its URL and `common` headers as lines, its body, and each `own` header or None."""

HAS_KERNELS: bool
"""Whether this processor runs the classes below. If not, the module lacks them."""

def use_lanes(lanes: int, /) -> bool:
    """Switch to the kernels of 8 lanes or of 16, and say whether the processor runs them. The widest is the default."""

class Pooling:
    def __init__(
        self,
        matrix: Array,  # (rows, bytes), which is not copied
        format: str,
        width: int,
        lookups: Sequence[tuple[Any, int, Sequence[float]]],  # a `Lookup`, its table's first row, its position weights
        changed: list[Any],  # `ChangedRows`, oldest first. Each call reads the list anew.
        threads: int,  # the most that share a large batch
        /,
    ) -> None: ...
    def pool(self, rows: Rows, into: Array | None = None) -> Array:
        """What `graph.lookup.lookup` gives, as float32. `into` is contiguous and of that size, and is returned."""

class Linear:
    def __init__(self, weight: Array, bias: Array, relu: bool, /) -> None:
        """Lays out a copy of an (outputs, inputs) weight, which several steps may share."""

class Steps:
    """Each call but the last two adds a buffer, which holds a vector for each row. `steps.h` says what they do.

    An operand is the addresses at which its lines begin, each as `buffer << 24 | column`.
    """

    def input(self, width: int, argument: int, owners: int | None, /) -> None:
        """Which argument of `run` it is and, if that has an entry for each request, which gives the rows' requests."""

    def constant(self, values: Array, /) -> None: ...
    def gather(self, addresses: Ints, /) -> None: ...
    def linear(self, x: Ints, layer: Linear, /) -> None: ...
    def product(self, a: Ints, b: Ints, counts: Sequence[int], inputs: int, outputs: int, stride: int, /) -> None: ...
    def dots(self, a: Ints, b: Ints, length: int, /) -> None: ...
    def shared_product(self, a: Ints, b: Ints, counts: Sequence[int], inputs: int, outputs: int, /) -> None: ...
    def apply(self, operation: str, operands: Sequence[Ints], singles: int, length: int, /) -> None: ...
    def softmax(self, x: Ints, length: int, safe: bool, /) -> None: ...
    def finish(self, results: Sequence[Ints], /) -> None:
        """Each is the addresses of all of a result's numbers, in its shape for one row."""

    def run(self, *arguments: Any) -> list[Array]: ...

def sketch(parts: Sequence[Array], /) -> Array:
    """The bytes that `sketch.h` describes, for float32 matrices of (items, columns) that lie side by side."""

class ItemScan:
    """Blocks of items, for the scan of `scan.h`. It copies none of their arrays."""

    def __init__(self, positions: int, /) -> None: ...
    def add(
        self,
        parts: Sequence[Array],
        sketch: Array | None,
        current: Array,
        start: int,
        rows: Ints | None,
        order: Ints | None,
        /,
    ) -> None: ...
    def best(
        self,
        vectors: Array,  # (users, columns of all the parts) in float64
        offsets: Array,  # (users,)
        used: Sequence[bool],  # for each part
        link: str,
        wanted: Sequence[tuple[int, Array | None, Ints]],  # how many, a mask of those that pass, and the excluded
        sifts: Sequence[bool],  # for each user, whether to take the first pass
        /,
    ) -> tuple[Ints, Array, list[int], int]:
        """The positions and scores, user after user; how many each user has; and how many scores were computed."""
