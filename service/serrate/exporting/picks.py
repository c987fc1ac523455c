"""`steps[mask]`, where the mask picks one step of each row, traced as a read by position.

A mask may pick any number of entries, so nothing proves which row each came from. A model that lines the result up
with its rows means one for each. The export reads that one, and refuses a row that has none or several.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from serrate.exporting.torch_private import is_free


class MaskedPicks(TorchFunctionMode):
    """Trace within it. Reads by a (rows, width) mask are numbered in order, and those in `single` are rewritten."""

    def __init__(self, single: Collection[int]) -> None:
        super().__init__()
        self._single = single
        self._counts: list[tuple[Any, Any]] = []  # for each read, the number of entries picked and of rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func is not Tensor.__getitem__ or not _is_row_mask(args[1]):
            return func(*args, **kwargs or {})
        picked = _one_per_row(*args) if len(self._counts) in self._single else func(*args)
        self._counts.append((picked.shape[0], args[1].shape[0]))
        return picked

    def tied_to_rows(self) -> set[int]:
        """After tracing: the reads that the model needs to give as many entries as there are rows."""
        return {at for at, (picked, rows) in enumerate(self._counts) if statically_known_true(picked == rows)}


def _is_row_mask(index: object) -> bool:
    if not isinstance(index, Tensor) or index.dtype is not torch.bool or index.dim() != 2:
        return False
    return is_free(index.shape[0]) and isinstance(index.shape[1], int)


def _one_per_row(steps: Tensor, mask: Tensor) -> Tensor:
    rows, width = mask.shape
    ones = mask.long()
    places = (ones * torch.arange(width)).sum(1).masked_fill(ones.sum(1) != 1, width)  # which is out of range
    return steps[torch.arange(rows), places]
