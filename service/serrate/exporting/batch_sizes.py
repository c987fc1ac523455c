"""A packed sequence's `batch_sizes`, for a model that loops over the steps itself. Every step has all the rows."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FACTORIES = frozenset(
    [
        *(torch.zeros, torch.ones, torch.full, torch.empty),
        *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty),
    ]
)
_FIRST_MARKER = -(2**40)  # no tensor can have such a size, so a marker that strays makes the export fail
_marked: ContextVar[dict[int, torch.SymInt]] = ContextVar("marked")


@dataclass(frozen=True)
class BatchSizes:
    """Stands in for that tensor. It keeps the lengths, which a new `PackedSequence` of the loop's results needs."""

    lengths: Tensor  # (rows, 1)
    width: int
    device: ClassVar = torch.device("cpu")

    def __len__(self) -> int:
        return self.width

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __getitem__(self, step: int) -> Any:
        rows = self.tolist()[step]
        return _RowCount(rows.node) if isinstance(rows, torch.SymInt) else rows  # type: ignore[no-untyped-call]

    def tolist(self) -> list[Any]:
        return [self.lengths.shape[0]] * self.width


class _RowCount(torch.SymInt):
    """`int()` would fix the number of rows at the example's, so it gives a marker that `MarkedSizes` turns back."""

    def __int__(self) -> int:
        marked = _marked.get()
        marked[marker := _FIRST_MARKER - len(marked)] = self.item()
        return marker

    def item(self) -> torch.SymInt:
        return torch.SymInt(self.node)


class MarkedSizes(TorchFunctionMode):
    """Trace within it, so that `torch.zeros(int(batch_sizes[0]), n)` has a row for each row of any batch."""

    def __enter__(self) -> Any:
        self._sizes: dict[int, torch.SymInt] = {}
        self._token = _marked.set(self._sizes)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        _marked.reset(self._token)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self._sizes and func in _FACTORIES:
            args = self._restored(args)
        return func(*args, **kwargs or {})

    def _restored(self, size: Any) -> Any:
        if isinstance(size, list | tuple):
            return [self._restored(each) for each in size]
        return self._sizes.get(size, size) if type(size) is int else size
