"""`serrate.load` beside ONNX Runtime, OpenVINO and eager torch, in one process."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch

import serrate
from benchmarks import models, runtimes
from benchmarks.flattening import columns, parse
from benchmarks.report import Failures, say, table
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.tensors import Layout
from benchmarks.timing import microseconds
from benchmarks.workloads import Document, Shape, Workload, fields, workloads_of

REQUESTS = 200
"""They take turns, so that the lookups reach all over the tables."""


def run(options: Namespace, store: Store, failures: Failures) -> None:
    torch.set_num_threads(1)
    say(
        f"Microseconds of processor time a call, on one thread; medians of {options.rounds} interleaved rounds. "
        "serrate gets NumPy columns and checks them. The others get ready tensors."
    )
    lines, sharing, ratios = [], [], defaultdict(list)
    for name in options.models:
        with failures.apart(name), serrate.load((model := store.onnx_model(name)).archive, device="cpu") as predictor:
            contest = Contest(model, predictor)
            for workload in workloads_of(name):
                for shared in (True, False) if model.shape.histories and workload.rows > 1 else (None,):
                    times = [median(own) for own in microseconds(contest.calls(workload, bool(shared)), options)]
                    ours, *theirs, eager = times
                    if shared is not False:
                        ratios[workload.rows].append(min(theirs) / ours)
                    title = name + {True: ", user shared", False: ", user in every row", None: ""}[shared]
                    cells = [f"{time:,.0f}" for time in times] + [f"{time / ours:.2f}" for time in (min(theirs), eager)]
                    lines.append([title, str(workload.rows), *cells])
            if model.shape.histories and options.candidates:
                once, repeated = map(median, microseconds(contest.candidates(options.candidates), options))
                sharing.append([name, f"{once:,.0f}", f"{repeated:,.0f}", f"{repeated / once:.1f}"])
    ratio_titles = ["better runtime / serrate", "eager / serrate"]
    table(["model", "rows", "serrate", "ONNX Runtime", "OpenVINO", "eager torch", *ratio_titles], lines)
    means = [[str(rows), *(f"{of(own):.2f}" for of in (geometric_mean, median, min))] for rows, own in ratios.items()]
    table(["rows, with any user shared", "better runtime / serrate: geometric mean", "median", "worst"], means)
    if sharing:
        table([f"serrate, {options.candidates} candidates", "user shared", "user in every row", "times"], sharing)


class Contest:
    """One model in every library. Each call that it makes has been checked against the eager model."""

    def __init__(self, model: Stored, predictor: serrate.Predictor) -> None:
        self._model, self._predictor = model, predictor
        self._runtimes = [runtimes.onnx_runtime(model.onnx), runtimes.openvino(model.onnx)]
        self._eager = torch.inference_mode()(torch.load(model.eager, mmap=True, weights_only=False))

    def calls(self, workload: Workload, shared: bool) -> list[Callable[[], object]]:
        """serrate's, each runtime's, and eager torch's."""
        shape = self._model.shape
        documents = [parse(body) for body in self._model.bodies(workload)[:REQUESTS]]
        layout, expected = Layout(shape), self._model.facts[workload.name]["expected"][:2]
        stacked = [layout.stack([document]) for document in documents]
        if shape.histories and not shared:
            stacked = [own | {"histories": own["histories"].repeat(workload.rows, axis=0)} for own in stacked]
        feeds = [layout.feeds(own) for own in stacked]
        return [
            _checked(self._predict, [_request(shape, document, shared) for document in documents], expected),
            *(_checked(runtime, feeds, expected) for runtime in self._runtimes),
            _checked(self._eager, [models.arguments(shape, document)[0] for document in documents], expected),
        ]

    def candidates(self, count: int) -> list[Callable[[], object]]:
        """serrate's calls for one user's candidates, with the user shared and then in every row."""
        shape = self._model.shape
        document = fields(shape, count, np.random.default_rng(2))
        expected = [models.scores(self._eager, shape, document)]
        return [_checked(self._predict, [_request(shape, document, shared)], expected) for shared in (True, False)]

    def _predict(self, request: Document) -> np.ndarray:
        return self._predictor.predict(**request)["output"]


def _request(shape: Shape, document: Document, shared: bool) -> Document:
    inputs = columns(shape, document)
    if not shared:
        return {"inputs": inputs}
    return {"shared": {name: inputs.pop(name)[0].tolist() for name in document["shared"]}, "inputs": inputs}


def _checked(score: Callable[[Any], Any], inputs: Sequence[Any], expected: list[Any]) -> Callable[[], object]:
    """A call that scores the next of the inputs. The first few give the expected scores."""
    for own, scores in zip(inputs, expected, strict=False):
        np.testing.assert_allclose(score(own), scores, rtol=1e-4, atol=1e-4)
    turns = cycle(inputs)
    return lambda: score(next(turns))
