"""The compiled extension, built from `service/native`. An install may lack it, so use `serrate.extension`."""

from collections.abc import Sequence
from typing import TypeAlias

from serrate.rows import Array, Ints

Span: TypeAlias = tuple[int, int, int]
"""A buffer, a first column and a number of columns."""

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

    def read(
        self, body: bytes, json: bool, /
    ) -> (
        tuple[Ints, Array | None, Ints, Ints, Ints, tuple[Array, ...], list[int], list[int], bool, Array | None, bool]
        | None
    ):
        """The first six fields of `Rows`; the shared features and the outputs, by position; `packed`; a mask of the
        ids that were sent from 2^63 up, if any; and whether it is settled. If so, the dense values are in their
        blocks. If not, each feature's are flat: finite float32, float64, int64 or uint64.
        """

def pack(document: object, /) -> bytes | None:
    """As msgpack, with NumPy columns as packed arrays. None where it is large, or holds anything unusual."""

HAS_KERNELS: bool
"""Whether this processor runs the classes below. If not, the module lacks them."""

def use_lanes(lanes: int, /) -> bool:
    """Switch to the kernels of 8 lanes or of 16, and say whether the processor runs them. The widest is the default."""

class Pooling:
    def __init__(self, matrix: Array, slots: Sequence[tuple[int, int]], mean: bool, /) -> None:
        """A slot is a feature and its table's first row. The matrix is not copied."""

    def pool(self, values: Ints, weights: Array | None, lengths: Ints, index: Ints, /) -> Array:
        """(rows, slots x width)."""

class Steps:
    """Each call but the last two adds a buffer, which holds a vector for each row."""

    def input(self, width: int, /) -> None: ...
    def constant(self, values: Array, /) -> None: ...
    def gather(self, spans: Sequence[Span], /) -> None: ...
    def linear(self, x: Span, weight: Array, bias: Array, relu: bool, /) -> None: ...
    def dots(self, vectors: Sequence[Span], pairs: Sequence[Sequence[int]], /) -> None: ...
    def apply(self, operation: str, a: Span, b: Span, /) -> None: ...
    def output(self, result: Span, /) -> None: ...
    def run(self, inputs: Sequence[Array], /) -> list[Array]:
        """From (rows, width) for each input to the same for each output."""
