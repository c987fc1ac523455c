"""The compiled extension, built from `service/native`. An install may lack it, so use `serrate.core.extension`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from serrate.core.rows import Array, Ints, Rows

Range: TypeAlias = tuple[int, int]
"""Both ends are included."""

class Reader:
    def __init__(
        self,
        sparse: Sequence[tuple[str, bool]],  # name, weighted
        dense: Sequence[tuple[str, Sequence[int], str]],  # name, shape, dtype
        outputs: Sequence[str],
        max_rows: int,
        max_ids: int,
        /,
    ) -> None: ...
    def settle_within(
        self,
        ids: Sequence[Range],  # by sparse feature
        lengths: Sequence[Range],
        columns: Sequence[Sequence[Range]],  # by dense feature; for floats, one from -2^63 is any number
        blocks: Sequence[tuple[Sequence[int], bool]],  # its dense features, and whether each is one column
        max_cells: int,
        /,
    ) -> None:
        """From now on, a request that keeps to these is settled: it needs no check or repair."""

    def take_words(
        self,
        feature: int,  # sparse ones first
        spelling: int,  # these two as `words.h` numbers them
        policy: int,
        vocabulary: memoryview | None,
        columns: Sequence[tuple[int, int, int, int, int, bool]],  # each a `Words::Column`
        /,
    ) -> None: ...
    def fill_gaps(self, feature: int, default: Sequence[float], /) -> None: ...
    def count_as(self, keys: Sequence[Sequence[tuple[str, str]]], /) -> None:
        """By feature, the keys in `RuleUses` of its words, of its repairs and of its defaults."""

    def ignore_all_but(self, names: set[str], /) -> None:
        """From now on it skips unknown features, but leaves a request with one of these names to Python."""

    def read(self, body: bytes, json: bool, /) -> tuple[Any, ...] | None:
        """The first six fields of `Rows`; the shared features and the outputs, by position; `packed`; a mask of the
        ids that were sent from 2^63 up, if any; whether it is settled; `RuleUses`; whether a feature was ignored;
        `top_k` or 0; and `rank_by`, by position. If it is settled, the dense values are in their blocks. If not,
        each feature's are flat: float32 that is finite or a default, float64, int64 or uint64.
        """

def pack(document: object, /) -> bytes | None:
    """As msgpack, with NumPy columns as packed arrays. None where it is large, or holds anything unusual."""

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
        /,
    ) -> None: ...
    def pool(self, rows: Rows, into: Array | None = None) -> Array:
        """What `graph.lookup.lookup` gives, as float32. `into` is contiguous and of that size, and is returned."""

class Steps:
    """Each call but the last two adds a buffer, which holds a vector for each row. `steps.h` says what they do.

    An operand is the addresses at which its lines begin, each as `buffer << 24 | column`.
    """

    def input(self, width: int, argument: int, owners: int | None, /) -> None:
        """Which argument of `run` it is and, if that has an entry for each request, which gives the rows' requests."""

    def constant(self, values: Array, /) -> None: ...
    def gather(self, addresses: Ints, /) -> None: ...
    def linear(self, x: Ints, weight: Array, bias: Array, relu: bool, /) -> None: ...
    def product(self, a: Ints, b: Ints, counts: Sequence[int], inputs: int, outputs: int, stride: int, /) -> None: ...
    def dots(self, a: Ints, b: Ints, length: int, /) -> None: ...
    def apply(self, operation: str, operands: Sequence[Ints], singles: int, length: int, /) -> None: ...
    def softmax(self, x: Ints, length: int, safe: bool, /) -> None: ...
    def finish(self, results: Sequence[Ints], /) -> None:
        """Each is the addresses of all of a result's numbers, in its shape for one row."""

    def run(self, *arguments: Any) -> list[Array]: ...
