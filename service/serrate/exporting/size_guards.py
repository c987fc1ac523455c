"""Finds the batch sizes at which a traced graph stops being known to be the model.

Where `forward` asks about a size, as in `if x.shape[0] > 500`, torch traces one answer and notes the condition, which
it calls a guard. torch's own operators add guards too, mostly harmless ones. Only a trial tells which is which.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.export import ExportedProgram

from serrate.exporting.example import Example, dotted
from serrate.exporting.torch_private import Path, first_sizes, guards_of

Group = tuple[Path, ...]
"""The sparse features whose ids lie in one tensor. The empty group stands for the rows."""

_LARGEST = 2**31


@dataclass(frozen=True)
class BatchSize:
    """What a batch must have. A count that no guard reads is left free."""

    counts: tuple[tuple[Group, int], ...]

    @property
    def rows(self) -> int | None:
        return dict(self.counts).get(())

    @property
    def ids(self) -> dict[Group, int]:
        return {group: count for group, count in self.counts if group}

    def __str__(self) -> str:
        return " and ".join(f"{count} {_unit(group)}" for group, count in self.counts)


class SizeGuard(NamedTuple):
    """Two sizes that differ by one, on either side of a guard."""

    inside: BatchSize
    outside: BatchSize
    line: str | None  # None where torch's own code asked


class _Symbol(NamedTuple):
    """An input's first size, which is `scale * count + shift`."""

    group: Group
    scale: int
    shift: int


def size_guards(program: ExportedProgram, example: Example, inputs: dict[Path, Any], rows: int) -> list[SizeGuard]:
    """`inputs` are the leaves of the call that was traced, which had that many `rows`."""
    symbols, traced = {}, dict[Group, int]({(): rows})
    for (path, leaf), symbol in zip(inputs.items(), first_sizes(program), strict=True):
        if isinstance(leaf, Tensor):
            group = example.lists_in(path)
            symbols[symbol] = _Symbol(group, *divmod(len(leaf), traced.setdefault(group, len(leaf))))
    found: dict[BatchSize, SizeGuard] = {}
    for guard, line in guards_of(program):
        if guard.free_symbols <= symbols.keys():
            own = {symbol: each for symbol, each in symbols.items() if symbol in guard.free_symbols}
            for inside, outside in _sides(guard, own, {each.group: traced[each.group] for each in own.values()}):
                if line or outside not in found:
                    found[outside] = SizeGuard(inside, outside, line)
    return list(found.values())


def tied_size(guards: Sequence[SizeGuard]) -> BatchSize | None:
    """A size with rows and ids from which neither can move alone, up or down."""
    ways = Counter(guard.inside for guard in guards if guard.inside.rows and guard.inside.ids)
    return next((size for size, count in ways.items() if count == 2 * len(size.counts)), None)


def _sides(guard: Any, symbols: dict[Any, _Symbol], traced: dict[Group, int]) -> Iterator[tuple[BatchSize, BatchSize]]:
    """Moves one count at a time, up and down from where it was traced."""
    numbers = {abs(int(number)) for number in guard.atoms(sympy.Number) if number.is_finite}
    numbers |= {1, *traced.values(), *(each.scale for each in symbols.values())}
    likely = {a // b + step for a, b, step in product(numbers, numbers - {0}, (-1, 0, 1))}
    likely |= {2**power for power in range(_LARGEST.bit_length())}
    for group, start in traced.items():

        def holds(count: int, group: Group = group) -> bool:
            counts = traced | {group: count}
            sizes = {symbol: sympy.Integer(s.scale * counts[s.group] + s.shift) for symbol, s in symbols.items()}
            try:
                return bool(guard.xreplace(sizes))
            except (ArithmeticError, TypeError):
                return False

        counts = sorted(count for count in likely | {start - 1, start + 1} if 2 <= count <= _LARGEST)
        for way in ([c for c in counts if c > start], [c for c in reversed(counts) if c < start]):
            if edge := _first_edge(holds, [start, *way]):
                inside, outside = (BatchSize(tuple((traced | {group: count}).items())) for count in edge)
                yield inside, outside


def _first_edge(holds: Callable[[int], bool], counts: list[int]) -> tuple[int, int] | None:
    for inside, outside in pairwise(counts):
        if not holds(outside):
            while abs(outside - inside) > 1:
                middle = (inside + outside) // 2
                inside, outside = (middle, outside) if holds(middle) else (inside, middle)
            return inside, outside
    return None


def _unit(group: Group) -> str:
    return f"ids in {dotted(group[0] if len(group) == 1 else group[0][:-1])!r}" if group else "rows"
