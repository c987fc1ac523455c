"""What is known about each node's result: its dtype and shape, the features it depends on, and its axis."""

from dataclasses import dataclass, replace
from typing import Literal, Self


@dataclass(frozen=True)
class Axis:
    """How a value depends on the rows of a batch.

    | kind | the value has |
    | constant | no dependence on the request |
    | row | `outer x rows x inner` entries along `dim`, each computed from its own row alone |
    | id | likewise, with an entry for each id of the `lists` in place of each row |
    | mixed | anything else |

    In all but a mixed value, the other dimensions have the same size in every batch.
    """

    kind: Literal["constant", "row", "id", "mixed"]
    dim: int = 0
    outer: int = 1
    inner: int = 1
    lists: tuple[int, ...] = ()
    """Positions in `Signature.sparse`. Their ids lie feature after feature, as in a KeyedJaggedTensor."""
    mask: str | None = None
    """Where only some of the entries are left, the name of the node that picked them."""

    @property
    def batched(self) -> bool:
        return self.kind in ("row", "id")

    def at(self, dim: int) -> Self:
        return replace(self, dim=dim)

    def __str__(self) -> str:
        if not self.batched:
            return self.kind
        factors = "" if self.outer == self.inner == 1 else f", as {self.outer} x {self.kind}s x {self.inner}"
        return f"{self.kind} in dim {self.dim}{factors}{', masked' if self.mask else ''}"


CONSTANT, ROW, MIXED = Axis("constant"), Axis("row"), Axis("mixed")


@dataclass(frozen=True)
class Value:
    axis: Axis
    dtype: str | None = None
    """None for a plain number, and for the several results of one operator."""
    shape: tuple[int, ...] = ()
    """In a batch of `Program.example_rows`."""
    features: frozenset[str] = frozenset()
    per_request: bool = False
    """Whether its rows are the first row of each request, in a Program that hoists shared work."""
