"""How far float32 rounding can move each score of a graph, found by running it with its last bits disturbed.

A sum in another order is the exact sum of slightly different terms, so sums and products get disturbed operands. Other
operators get disturbed results. Steps keep the results of the undisturbed run, so nothing excuses one that flips.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Array, Rows, Scores
from serrate.graph.dims import pointwise
from serrate.graph.interpreter import as_array, evaluate, scores_in
from serrate.graph.lookup import lookup
from serrate.graph.nodes import WEIGHT, aten, packet
from serrate.graph.private import returns_view, writes_in_place
from serrate.graph.program import Program
from serrate.graph.sensitivity import jumps, rounds
from serrate.graph.traits import Kind, Trait, kind_of, trait_of

_SEEDS = 0x2545F491, 0x4C957F2D, 0x61C88647, 0x7FEB352D, -0x2545F491
"""One for each disturbed run. The last mirrors the first, so that a tie is tipped both ways."""
_DISTURBANCE = 2.0**-20
_MARGIN = 64  # times the furthest that a run moved, since so few runs may all move little by chance
_OVERFLOWING = 1e18  # its square is at the end of float32, so the order of a sum decides between infinity and NaN
_CANCELLING = (aten.gelu, aten.elu, aten.selu, aten.celu, aten.sin, aten.cos, aten.hardswish, aten.hardsigmoid)
"""Near zero, these are only as exact as their operand's larger digits. A cosine near 1 rounds by its own size."""
_LOGARITHMS_OF_SUMS = (aten.log_softmax, aten._log_softmax, aten.logsumexp)  # a sum near 1 rounds by its own size
_GATED = (aten.gru, aten.lstm)  # a state is a sum of terms up to 1, which may cancel


class Rounded(NamedTuple):
    results: list[Array]
    slack: list[Array]
    """For each number, how far rounding can move it. It is infinite where it can give anything.

    Results that are not floats stand for themselves, since they may say how the others are laid out.
    """


def results_with_slack(program: Program, rows: Rows) -> Rounded:
    plain: dict[fx.Node, Any] = {}
    runs: dict[int, dict[fx.Node, Any]] = {seed: {} for seed in _SEEDS}
    last_readers = {source: node for node in program.graph.nodes for source in node.all_input_nodes}
    with torch.inference_mode():
        for node in program.graph.nodes:
            plain[node] = evaluate(program, node, rows, plain.__getitem__)
            for seed, own in runs.items():
                own[node] = _disturbed_result(node, partial(evaluate, program, node, rows), own, plain[node], seed)
            for source in (each for each in node.all_input_nodes if last_readers[each] is node):
                for own in (plain, *runs.values()):
                    del own[source]
    results, *others = ([as_array(each) for each in own[node][0]] for own in (plain, *runs.values()))
    return Rounded(results, [_slack(result, *moved) for result, *moved in zip(results, *others, strict=True)])


def slack_in(program: Program, slack: list[Array], rows: int) -> dict[str, Array]:
    """By output, as `scores.within` takes it."""
    return {name: column.values for name, column in scores_in(program, slack, rows).items()}


def least_slack(scores: Scores) -> dict[str, Array]:
    """What these scores have whatever their graph. It takes no disturbed run to know."""
    return {name: _slack(values, values) for name, (values, _) in scores.items()}


def _slack(result: Array, *moved: Array) -> Array:
    if result.dtype.kind != "f":
        return result
    with np.errstate(invalid="ignore", over="ignore"):
        furthest = np.max([np.abs(each - result) for each in moved], 0) + _DISTURBANCE / 8 * np.abs(result)
        return np.asarray(np.nan_to_num(_MARGIN * furthest, nan=np.inf, posinf=np.inf), np.float32)


def _disturbed_result(
    node: fx.Node, run: Callable[[Callable[[fx.Node], Any]], Any], own: dict[fx.Node, Any], plain: Any, seed: int
) -> Any:
    def operand(source: fx.Node) -> Any:
        return own[source] if WEIGHT in source.meta else _disturbed(own[source], seed)

    if node.op == "output":
        return run(own.__getitem__)
    if jumps(node) and isinstance(plain, Tensor) and not writes_in_place(node.target):
        return plain.clone()
    is_inexact = node.target is lookup or rounds(node) or (node.op == "call_function" and kind_of(node) is Kind.BAG)
    if not is_inexact or writes_in_place(node.target) or returns_view(node.target):
        return _floats_of(run(own.__getitem__), plain)
    is_pointwise = trait_of(node.target) == Trait(Kind.COMPUTE, pointwise)
    result = _floats_of(run(own.__getitem__ if is_pointwise else operand), plain)
    if isinstance(result, list):
        return [_rounded(node, part, own, seed) for part in result]
    return _rounded(node, result, own, seed)


def _rounded(node: fx.Node, result: Any, own: dict[fx.Node, Any], seed: int) -> Any:
    if not _is_single(result) or not result.numel():
        return result
    if packet(node) in _CANCELLING:
        size = own[node.all_input_nodes[0]].abs().clamp(max=8).maximum(result.abs().clamp(max=1))
        return result + _noise(own[node.all_input_nodes[0]].float(), seed) * size
    if packet(node) is aten.scaled_dot_product_attention:  # torch's own kernels differ where the logits are not finite
        query, key = (own[each].abs() for each in node.args[:2] if isinstance(each, fx.Node))
        largest = query.amax(-1, keepdim=True) * key.amax(tuple(range(min(1, key.dim() - 2), key.dim())), keepdim=True)
        result = result.where(largest < _OVERFLOWING**2, torch.nan)
    if packet(node) in (*_LOGARITHMS_OF_SUMS, *_GATED):
        return result + _noise(result, seed) * (1 + result.abs())
    if node.target is lookup or kind_of(node) is Kind.BAG:  # the terms of its sums are out of reach
        return result + _noise(result, seed) * result.abs().amax(-1, keepdim=True)
    return _disturbed(result, seed).masked_fill(result.isfinite() & (result.abs() > _OVERFLOWING), torch.nan)


def _floats_of(result: Any, plain: Any) -> Any:
    """With all that is not a float as the undisturbed run has it."""
    if isinstance(result, list | tuple):
        return list(map(_floats_of, result, plain))
    if not isinstance(result, Tensor):
        return result
    return result if result.is_floating_point() or torch.equal(result, plain) else plain.clone()


def _disturbed(numbers: Any, seed: int) -> Any:
    return numbers * (1 + _noise(numbers, seed)) if _is_single(numbers) else numbers


def _noise(numbers: Tensor, seed: int) -> Tensor:
    """Equal numbers get equal noise, so a flat row stays flat."""
    bits = numbers.contiguous().view(torch.int32)
    mixed = (bits ^ (bits >> 15)) * abs(seed) + abs(seed)
    return ((mixed ^ (mixed >> 13)) * seed).float() * (_DISTURBANCE / 2**31)


def _is_single(given: Any) -> bool:
    return isinstance(given, Tensor) and given.dtype is torch.float32 and given.layout is torch.strided
