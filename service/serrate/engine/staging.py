"""Lays what a route reads of a batch out in one buffer, so that a single copy takes it to the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.rows import Array
from serrate.engine.backends import Blank, Ragged

_ALIGNMENT = 64


class Place(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None
    """None for all the rest of the buffer."""

    def view(self, buffer: Tensor) -> Tensor:
        end = None if self.shape is None else self.start + math.prod(self.shape) * self.dtype.itemsize
        flat = buffer[self.start : end].view(getattr(torch, self.dtype.name))
        return flat if self.shape is None else flat.view(self.shape)


class InputBuffer:
    """First comes what has the same place in every batch of a bucket, then the ids, and then all that varies.

    `fixed` says of each reader whether the bucket decides its arrays' shapes. What several read is sent once.
    """

    def __init__(self, read: Sequence[Sequence[Any]], fixed: Sequence[bool], bags: int) -> None:
        self._read, self.size = read, 0
        self._placed: dict[Any, tuple[Place, Any]] = {}
        ids, varying = [], []
        for items, stays in zip(read, fixed, strict=True):
            for item in items:
                if type(item) is not Ragged:
                    self._place(item) if stays else varying.append(item)
                elif item.capacity is None:
                    ids.append(item)
                else:
                    self._place(item, (max(item.capacity, bags, len(item.arrays[0])),))
        if ids:
            self._place(max(ids, key=lambda item: len(item.arrays)))
        self.key = tuple([place for place, _ in self._placed.values()])
        """Batches that agree in it can replay one CUDA graph."""
        for item in varying:
            self._place(item)

    def write(self, buffer: Array) -> None:
        for (start, dtype, shape), item in self._placed.values():
            if type(item) is Ragged:
                for array in item.arrays:
                    np.ndarray(array.shape, array.dtype, buffer, start)[...] = array
                    start += array.nbytes
            elif type(item) is Blank:
                item.fill(np.ndarray(item.shape, dtype, buffer, start))
            else:
                np.ndarray(shape or (), dtype, buffer, start)[...] = item

    def tensors(self, reader: int, buffer: Tensor) -> list[Any]:
        """What one reader gave, as views of the device's copy."""
        places = [self._placed.get(_name(item)) for item in self._read[reader]]
        return [
            placed[0].view(buffer) if placed else item for placed, item in zip(places, self._read[reader], strict=True)
        ]

    def _place(self, item: Any, room: tuple[int] | None = None) -> None:
        if not isinstance(item, (np.ndarray, Ragged, Blank)) or (name := _name(item)) in self._placed:
            return
        if isinstance(item, Ragged):
            place = Place(self.size, item.arrays[0].dtype, room)
            size = room[0] * place.dtype.itemsize if room else sum([array.nbytes for array in item.arrays])
        else:
            place = Place(self.size, item.dtype, item.shape)
            size = math.prod(item.shape) * item.dtype.itemsize
        self._placed[name] = place, item
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT


def _name(item: Any) -> Any:
    return (id(item.arrays[0]), item.capacity is None) if type(item) is Ragged else id(item)


def pack(*results: Tensor) -> tuple[Tensor, list[Place]]:
    """A route's results as one run of bytes, for a single copy to the host. NumPy has no bfloat16."""
    tensors = [(each.float() if each.dtype is torch.bfloat16 else each).contiguous() for each in results]
    order = sorted(range(len(tensors)), key=lambda at: -tensors[at].itemsize)  # which keeps each one aligned
    places, size = {}, 0
    for at in order:
        places[at] = Place(size, np.dtype(str(tensors[at].dtype).removeprefix("torch.")), tuple(tensors[at].shape))
        size += tensors[at].numel() * tensors[at].itemsize
    flat = [tensors[at].as_strided((tensors[at].numel(),), (1,)).view(torch.uint8) for at in order]
    return torch.cat(flat), [places[at] for at in range(len(tensors))]


def unpack(buffer: Array, places: Sequence[Place]) -> list[Array]:
    return [np.ndarray(shape or (), dtype, buffer, start) for start, dtype, shape in places]
