"""The engine against eager torch, for any archives. The exported graph, run by torch, stands in for the eager model."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch
from torch import fx

from benchmarks.report import Failures, say, table
from benchmarks.store import Store
from benchmarks.timing import microseconds
from serrate.compiler.load import load
from serrate.compiler.reading.program import read_program
from serrate.core.rows import Rows
from serrate.core.samples import sample
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.engine.job import job_for
from serrate.graph.interpreter import as_array, trace
from serrate.graph.program import Program
from serrate.graph.pt2.archive import open_archive
from serrate.graph.scores import agree


def run(options: Namespace, _: Store, failures: Failures) -> None:
    say(
        f"Microseconds of processor time a batch of made-up rows, on one thread; medians of {options.rounds} "
        "interleaved rounds. Torch gets ready tensors. A model that can't take a size is measured at the nearest."
    )
    lines, ratios = [], []
    for path in options.archives:
        with failures.apart(str(path)):
            pairs = _measure(path, options)
            ratios.append([eager / ours for ours, eager in pairs])
            cells = [cell for ours, eager in pairs for cell in (f"{ours:,.0f}", f"{eager:,.0f}", f"{eager / ours:.2f}")]
            lines.append([path.parent.name if path.stem == "model" else path.stem, *cells])
    for title, summary in (("geometric mean", geometric_mean), ("worst", min)):
        lines.append([title, *(cell for own in zip(*ratios, strict=True) for cell in ("", "", f"{summary(own):.2f}"))])
    titles = [title for count in options.rows for title in (f"batch of {count:,}: serrate", "torch", "torch / serrate")]
    table(["model", *titles], lines)


def _measure(path: Path, options: Namespace) -> list[tuple[float, ...]]:
    """The engine's time and torch's, for each size of batch."""
    loaded, pairs = load(job_for(path, Settings(device="cpu", threads=1))), []
    with open_archive(path, None) as archive:
        program = read_program(archive).program
        for count in options.rows:
            draw = partial(_draw, loaded.signature)
            try:
                eager = _exported_graph(program, rows := draw(count))
            except (IndexError, RuntimeError):  # a bare `squeeze()` drops the batch of a lone row
                eager = _exported_graph(program, rows := draw(max(count, 2)))
            ours = partial(loaded.engine.score, rows)
            found, results = ours(), [as_array(tensor) for tensor in eager()[0]]
            expected = {own.name: own.read(results, len(rows)) for own in program.outputs if own.name in found}
            if not expected or not agree(expected, found, 1e-3):
                raise RuntimeError(f"the scores of {len(rows)} rows differ from torch's")
            pairs.append(tuple(map(median, microseconds([ours, eager], options))))
    return pairs


def _draw(signature: Signature, count: int) -> Rows:
    """Ids with no known range are small, since the exported graph has no guards."""
    rows = sample(signature, np.random.default_rng(0), count)
    unbounded = np.array([feature.ids is None for feature in signature.sparse], bool)
    rows.values[unbounded[rows.features].repeat(rows.lengths)] %= 16
    return rows


def _exported_graph(program: Program, rows: Rows) -> partial:
    """As straight-line Python, with its weights and inputs bound."""
    arguments = [value for node, value in trace(program, rows) if node.op == "placeholder"]
    graph, copies = fx.Graph(), {}
    for at, node in enumerate(program.graph.find_nodes(op="placeholder")):
        copies[node] = graph.placeholder(f"argument_{at}")
    graph.output(graph.graph_copy(program.graph, copies))
    return partial(torch.inference_mode()(fx.GraphModule({}, graph).forward), *arguments)
