"""Arithmetic on one row's numbers, written down as steps. Only the lines of a step that a result needs are kept."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from serrate.core.rows import Ints
from serrate.engine.backends.native.buffers import Buffers

Places: TypeAlias = Ints
"""Stands for a tensor in a batch of one row. Each number that is given or computed has a place of its own."""
Operand: TypeAlias = Places | Tensor | float

_THIN = 4  # a product with fewer rows or columns would leave most of a vector idle
_CACHED = 1 << 15  # weights that each row can read anew
_LONG = 16  # lines, which pay for a weight that is made for them alone
_RECENT = 4  # multiplications, among which a sum looks for its terms


class _Step(NamedTuple):
    result: Places  # (lines, width)
    reads: Callable[[Ints], Sequence[Places]]
    """The operands of some of its lines."""
    write: Callable[..., Ints]
    """From those lines and their operands' addresses, to the addresses of their results."""


class StepWriter:
    """Moving numbers about takes no step: it only rearranges their places."""

    def __init__(self) -> None:
        self._buffers, self._steps, self._count = Buffers(), list[_Step](), 0
        self._inputs: list[tuple[Places, int, int | None]] = []
        self._products: list[tuple[Places, Sequence[Places]]] = []  # each multiplication's result, and its factors

    def input(self, shape: Sequence[int], argument: int, owners: int | None = None) -> Places:
        """With `owners`, the position of another argument, it has an entry for each request."""
        self._inputs.append((places := self._fresh(math.prod(shape)), argument, owners))
        return places.reshape(shape)

    def places(self, operand: Operand) -> Places:
        if isinstance(operand, np.ndarray):
            return operand
        numbers = torch.as_tensor(operand, dtype=torch.float32).numpy()
        flat, constant = numbers.ravel(), self._buffers.constant
        return self._add(flat.size, 1, lambda _: [], lambda kept: constant(flat[kept])).reshape(numbers.shape)

    def apply(self, operation: str, *operands: Operand) -> Places:
        """One of the operations in `kernels.h`, number by number."""
        full = np.broadcast_arrays(*map(self.places, operands))
        for product, term in (full, full[::-1]) if operation == "add" else ():
            if factors := self._factors(product):
                return self.apply("muladd", *factors, term)
        result = self._by_line([x.ravel() for x in full], 1, partial(self._buffers.apply, operation))
        if operation == "mul":
            self._products.append((result.ravel(), full))
        return result.reshape(full[0].shape)

    def softmax(self, x: Places, safe: bool = False) -> Places:
        """Along the last dimension. A line that is all minus infinity gives NaN or, if `safe`, zeros."""
        write = partial(self._buffers.softmax, safe=safe)
        return self._by_line([x.reshape(-1, x.shape[-1])], x.shape[-1], write).reshape(x.shape)

    def linear(self, x: Places, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Places:
        outputs, inputs = weight.shape
        if outputs < _THIN and inputs >= 16:
            y = self._multiply(x.reshape(-1, inputs), self.places(weight).T)
        elif (scaled := self._with_scaled_weights(x, weight)) is not None:
            y = scaled
        else:
            added = np.broadcast_to(np.float32(0) if bias is None else bias.numpy(), outputs)
            write = partial(self._buffers.linear, weight=weight.numpy(), bias=added, relu=relu)
            return self._by_line([x.reshape(-1, inputs)], outputs, write).reshape(*x.shape[:-1], outputs)
        y = y if bias is None else self.apply("add", y, bias)
        return (self.apply("max", y, 0) if relu else y).reshape(*x.shape[:-1], outputs)

    def matmul(self, a: Places | Tensor, b: Places | Tensor) -> Places:
        """As torch's, except that a vector leaves a dimension of 1."""
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if isinstance(b, Tensor) and b.ndim == 2:
            return self.linear(self.places(a), b.T)
        b = self.places(b)
        if isinstance(a, Tensor) and a.ndim == 2 and not (a.numel() <= _CACHED and b.shape[-1] >= 16 and _in_runs(b)):
            return self.linear(b.swapaxes(-1, -2), a).swapaxes(-1, -2)
        return self._multiply(self.places(a), b)

    def sum(self, x: Places, dims: Sequence[int], times: Places | None = None) -> Places:
        """Of `x` or of its products with `times`. It keeps the dimensions."""
        dims = sorted(dim % x.ndim for dim in dims)
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        length, kept = x.size // math.prod(shape), [size for size in shape if size > 1] or [1]

        def lines(places: Places) -> Places:
            return np.moveaxis(places, dims, range(-len(dims), 0)).reshape(*kept, length)

        if times is not None:
            return self._dots(lines(x)[..., None, :], lines(times)[..., None]).reshape(shape)
        if length > 1 and (factors := self._factors(x)):
            a, b = map(lines, factors)
            if _in_runs(a) and _in_runs(b):
                return self.sum(factors[0], dims, factors[1])
            for weights, vectors in ((a, b), (b, a)):  # as where attention pools a history
                if kept[-1] >= _THIN and (weights == weights[..., :1, :]).all():
                    return self._multiply(weights[..., :1, :], vectors.swapaxes(-1, -2)).reshape(shape)
        return self._multiply(lines(x), self.places(torch.ones(length, 1))).reshape(shape)

    def finish(self, results: Sequence[Places]) -> Callable[..., Sequence[Any]]:
        """From the arguments to the results, as float32 arrays with the rows first."""
        needed, addresses = np.zeros(self._count, bool), np.full(self._count, -1)
        for result in results:
            needed[result] = True
        live = []
        for step in reversed(self._steps):
            if len(kept := np.flatnonzero(needed[step.result].any(1))):
                live.append((step, kept, operands := step.reads(kept)))
                for operand in operands:
                    needed[operand] = True
        inputs = [each for each in self._inputs if needed[each[0]].any()] or self._inputs[:1]  # to count the rows
        for places, argument, owners in inputs:
            addresses[places] = self._buffers.input(len(places), argument, owners)
        for step, kept, operands in reversed(live):
            addresses[step.result[kept].ravel()] = step.write(kept, *[addresses[x] for x in operands])
        self._buffers.steps.finish([addresses[result] for result in results])
        return self._buffers.steps.run

    def _factors(self, x: Places) -> list[Places]:
        """If one multiplication made all of it. A step that reads these in its place may leave that one unneeded."""
        for result, factors in self._products[-_RECENT:]:
            if result[0] <= x.min() and x.max() <= result[-1]:
                return [np.asarray(each.ravel()[x - result[0]]) for each in factors]
        return []

    def _with_scaled_weights(self, x: Places, weight: Tensor) -> Places | None:
        """`cat([h, t * h]) @ W` is `h @ (W1 + t W2)`: half the work, where a candidate `t` meets a history `h`."""
        if x.ndim < 2 or x.shape[-2] < _LONG or x.shape[-1] % 2 or weight.numel() > _CACHED:
            return None
        halves = list(zip(np.split(x, 2, -1), weight.T.chunk(2), strict=True))
        for (plain, first), (product, second) in (halves, halves[::-1]):
            for scales, lines in permutations(self._factors(product), 2):
                if np.array_equal(lines, plain) and (scales == scales[..., :1, :]).all():
                    return self._product(plain, self.apply("muladd", scales[..., 0, :, None], second, first))
        return None

    def _multiply(self, a: Places, b: Places) -> Places:
        """(..., m, k) by (..., k, n), whichever way suits how they lie."""
        (m, k), n, a_t, b_t = a.shape[-2:], b.shape[-1], a.swapaxes(-1, -2), b.swapaxes(-1, -2)
        if n >= _THIN and self._is_shared(b):  # as where candidates attend to their user's history
            return self._product(a, b)
        if m >= _THIN and self._is_shared(a):
            return self._product(b_t, a_t).swapaxes(-1, -2)
        symmetric = np.array_equal(a, b_t)  # so that half of it is likely to go unused
        if k >= 8 and (min(m, n) < _THIN or symmetric) and (m == n == 1 or (_in_runs(a) and _in_runs(b_t))):
            return self._dots(a, b)
        return self._product(b_t, a_t).swapaxes(-1, -2) if n < min(m, _THIN) else self._product(a, b)

    def _is_shared(self, x: Places) -> bool:
        """Whether it is all from one input that has an entry for each request."""
        return any(owners is not None and own[0] <= x.min() and x.max() <= own[-1] for own, _, owners in self._inputs)

    def _dots(self, a: Places, b: Places) -> Places:
        b = b.swapaxes(-1, -2)
        left, right = np.broadcast_arrays(_numbered(a.shape[:-1])[..., None], _numbered(b.shape[:-1])[..., None, :])
        sides = [(x.reshape(-1, x.shape[-1]), which.ravel()) for x, which in ((a, left), (b, right))]

        def write(kept: Ints, own_a: Ints, own_b: Ints) -> Ints:
            i, j = (np.unique(which[kept], return_inverse=True)[1] for _, which in sides)
            return self._buffers.dots(own_a, own_b, i, j)

        result = self._add(left.size, 1, lambda kept: [x[np.unique(which[kept])] for x, which in sides], write)
        return result.reshape(left.shape)

    def _product(self, a: Places, b: Places) -> Places:
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2])
        lines, matrices = (
            np.broadcast_to(a, (*shape, a.shape[-1])).reshape(-1, a.shape[-1]),
            b.reshape(-1, *b.shape[-2:]),
        )
        which = np.broadcast_to(_numbered(b.shape[:-2])[..., None], shape).ravel()

        def firsts(kept: Ints) -> Ints:
            return np.flatnonzero(np.diff(which[kept], prepend=-1))

        def reads(kept: Ints) -> list[Places]:
            return [lines[kept], matrices[which[kept[firsts(kept)]]]]

        def write(kept: Ints, own_a: Ints, own_b: Ints) -> Ints:
            product = self._buffers.shared_product if self._is_shared(b) else self._buffers.product
            return product(own_a, own_b, np.diff(firsts(kept), append=len(kept)))

        return self._add(len(lines), b.shape[-1], reads, write).reshape(*shape, -1)

    def _by_line(self, operands: list[Places], width: int, write: Callable[..., Ints]) -> Places:
        return self._add(len(operands[0]), width, lambda kept: [x[kept] for x in operands], lambda _, *own: write(*own))

    def _add(self, lines: int, width: int, reads: Callable[[Ints], list[Places]], write: Callable[..., Ints]) -> Places:
        self._steps.append(_Step(result := self._fresh(lines * width).reshape(lines, width), reads, write))
        return result

    def _fresh(self, count: int) -> Places:
        self._count += count
        return np.arange(self._count - count, self._count)


def _in_runs(x: Places) -> bool:
    """Whether its lines are runs of neighbours, or so few runs that a copy is cheap."""
    return bool((np.diff(x) == 1).mean() > 0.8)


def _numbered(shape: Sequence[int]) -> Ints:
    return np.arange(math.prod(shape)).reshape(shape)
