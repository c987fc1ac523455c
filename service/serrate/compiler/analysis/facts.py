"""What the analysis knows about a node beyond its `Value`. The passes use it, and it is not saved."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor, fx

from serrate.compiler.analysis.sizes import ZERO, Size
from serrate.graph.nodes import VALUE
from serrate.graph.values import Axis, Value


@dataclass(frozen=True)
class Run:
    """An entry for each row: the length of one feature's list, or where that list starts or ends."""

    feature: int
    kind: Literal["lengths", "starts", "ends"]
    base: Size = ZERO


Line: TypeAlias = tuple[Run | Size, ...]
Layout: TypeAlias = tuple[Line, ...]
"""Every entry of a tensor of lengths, offsets or totals. A matrix has a line for each of its first indices."""


@dataclass(frozen=True)
class Stream:
    """Says what stands at each id of one list feature."""

    feature: int
    holds: Literal["ids", "weights", "positions", "position weights"]
    table: str | None = None
    """The weight that the position weights are from."""
    offset: int = 0
    modulus: int = 0
    pad_to: int | None = None
    """The lists have been cut or padded to this length, with `pad_id`."""
    pad_id: int = 0


class Cells(NamedTuple):
    """Says which dense column each entry of a tensor holds, as `value % modulus + offset`. Each has its shape."""

    columns: Tensor  # numbered from 1 through all the dense features; 0 is anything else
    offsets: Tensor
    moduli: Tensor  # 0 for none


@dataclass(frozen=True)
class Facts(Value):
    parts: tuple["Facts", ...] | None = None
    """Of an operator with several results."""
    constant: Any = None
    """The result itself, where the axis is constant."""
    every_row: Tensor | None = None
    """One row of it, where it has the same entries in every row of any batch, as `zeros(rows, n)` has."""
    size: Size | None = None
    holds: bool = False
    """It is a comparison of sizes that is true of every batch, but for export's customary minimum of 2."""
    layout: Layout | None = None
    row_numbers: tuple[Axis, int] | None = None
    """Each entry along that axis is the number of its own row in the batch, times that step."""
    streams: tuple[Stream | None, ...] = ()
    """One for each list feature along its axis."""
    cells: Cells | None = None
    narrowed: bool = False
    """Its `streams` or `cells` have passed a cast that large ids would not survive."""
    bounds: tuple[int, int] | None = None
    """The least and the greatest that an integer entry can be."""
    place: bool = False
    """It is a place in the batch, computed from row numbers or offsets. What reads by it is what mixes the rows."""
    mixed_by: fx.Node | None = None
    """The node to blame where the value is mixed."""


def facts(node: fx.Node) -> Facts:
    found: Facts = node.meta[VALUE]
    return found


def size_of(argument: Any) -> Size | None:
    """Of an argument that is a whole number, given or computed."""
    if isinstance(argument, fx.Node):
        return facts(argument).size
    return Size(argument) if type(argument) is int else None


def constant_of(argument: Any) -> Any:
    """None where the argument depends on the request."""
    return facts(argument).constant if isinstance(argument, fx.Node) else argument
