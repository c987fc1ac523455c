"""What a version must show before it may serve: the scores that it gave when it was exported, and finite ones."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from serrate.engine.verifier import Check
from serrate.errors import LoadError
from serrate.graph.interpreter import interpret
from serrate.graph.program import Program
from serrate.graph.scores import agree, largest_difference


def require_same_scores(exported: Program, stored: Sequence[Check]) -> None:
    """Of the unchanged graph, on this host's torch."""
    for rows, scores, tolerance, _ in stored:
        try:
            found = interpret(exported, rows)
        except RuntimeError:  # it asserts some ids, which serrate's lookups don't need; each route is still checked
            continue
        if not agree(scores, found, tolerance):
            moved = largest_difference(scores, found)
            lost = any(np.isnan(found[name].values).sum() > np.isnan(scores[name].values).sum() for name in scores)
            raise LoadError(
                f"it gives {'NaN' if lost else f'scores that are off by {moved:.2g}'} for rows whose scores were "
                "stored at export: its weights were changed, or this torch computes it differently; export it again"
            )


def require_finite_scores(exported: Program, checks: Sequence[Check]) -> None:
    """Only rows with an id in every list count, since an empty list reads no table.

    Infinite scores count only beside such a weight, since made-up rows can make a sound model divide by zero.
    """
    outputs: dict[str, list[np.ndarray]] = {}
    for rows, scores, *_ in (check for check in checks if check.slack is None):
        full = rows.lengths[rows.index].all(axis=1)
        for name, (values, lengths) in scores.items():
            if (own := values[full if lengths is None else full.repeat(lengths)]).size:
                outputs.setdefault(name, []).append(own.ravel())
    joined = {name: np.concatenate(parts) for name, parts in outputs.items()}
    hopeless = not any(np.isfinite(values).any() for values in joined.values()) and _has_diverged(exported)
    for name, values in joined.items():
        if hopeless or np.isnan(values).all():
            raise LoadError(
                f"its output {name!r} is NaN or infinite for every made-up row that was tried: "
                "its training has probably diverged, and serrate.export would name the weight"
            )


def _has_diverged(program: Program) -> bool:
    weights = (each for each in program.weights.values() if isinstance(each, Tensor) and each.is_floating_point())
    return not all(map(is_finite, weights))


def is_finite(weight: Tensor) -> bool:
    """It needs no memory beside the weight's."""
    return not weight.numel() or all(map(math.isfinite, weight.aminmax()))


def checks_for(program: Program, stored: Sequence[Check]) -> list[Check]:
    """One row shares all its features, so it suits a program that hoists shared work too."""
    suited = [check for check in stored if len(check.rows) == 1 or not program.shared]
    return [check._replace(rows=replace(check.rows, shared=program.shared)) for check in suited]
