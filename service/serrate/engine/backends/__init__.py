"""The contract of a back end. Back ends don't know each other, and never check or time themselves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import fx

from serrate.core.rows import Array, Rows
from serrate.core.settings import Precision
from serrate.engine.stage import Stage


class Unsupported(Exception):
    """Why a back end can't compile a stage whose nodes it took."""


class Ragged(NamedTuple):
    """Arrays whose sizes vary from batch to batch, for a kernel that must find them at the same address each time.

    On the device they lie end to end at the start of one flat tensor of the first one's dtype. The rest of it holds
    arbitrary numbers.
    """

    arrays: tuple[Array, ...]
    capacity: int | None = None
    """That tensor's length, which the number of rows must decide. None is for the ids, which get all that is left."""


class Blank(NamedTuple):
    """An array that is written straight into the buffer that goes to the device."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Callable[[Array], object]


@dataclass(frozen=True)
class Kernel:
    """A compiled stage."""

    run: Callable[..., Sequence[Any]]
    """From the stage's inputs, or from what `read` gave, to its outputs."""
    read: Callable[[Rows], list[Any]] | None = None
    """The share of a stage of lookups that is on the host. Arrays and `Ragged` ones reach a device as tensors."""
    numpy: bool = False
    """Whether `run` takes and gives NumPy arrays, and not tensors."""
    on_host: bool = False
    """Whether its lookups run on the host whatever the device, so that only their results are sent there."""
    fills: Sequence[Callable[[Rows, Array], object]] = ()
    """Where it is `on_host`, it may have one for each lookup, which writes float32 vectors into a given array."""
    capturable: bool = False
    """Whether the number of rows alone decides its shapes, and it never waits. Only lookups say so themselves."""
    holds_gil: bool = False
    precision: Precision = Precision.FP32


class Backend(Protocol):
    name: str

    def refusal(self, node: fx.Node) -> str | None:
        """Why it can't run the node, or None if it can."""

    def compile(self, stage: Stage) -> Kernel:
        """Raises `Unsupported`."""
