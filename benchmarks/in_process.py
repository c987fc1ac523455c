"""serrate's decoder and engine with no HTTP: native against eager, plain against IR exports, and how costs grow."""

from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import memray
import msgspec
import numpy as np
import torch

from benchmarks import models
from benchmarks.flattening import is_json
from benchmarks.report import Failures, say, spread, table
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.timing import microseconds
from benchmarks.workloads import SHAPES, WORKLOADS, Document, Workload, fields, mostly_empty, uniform
from serrate.compiler.load import Loaded, load
from serrate.core.collate import collate
from serrate.core.rows import Scores
from serrate.core.settings import Settings
from serrate.engine.job import job_for
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits

Call = Callable[[], Scores]


def run(options: Namespace, store: Store, failures: Failures) -> None:
    torch.set_num_threads(1)
    say(f"Processor time on one thread. Medians of {options.rounds} rounds, with the lowest and the highest.")
    for name in options.parts:
        with failures.apart(name):
            {"engines": engines, "exports": exports, "scaling": scaling}[name](options, store)


def engines(options: Namespace, store: Store) -> None:
    say("### With and without the extension")
    say("From a body's bytes to scores, with every body of the workload in turn.")
    rows = []
    for workload in (own for own in WORKLOADS.values() if SHAPES[own.model].library == "torchrec"):
        model = store.model(workload.model)
        calls = [_through(model, workload, native) for native in (False, True)]
        without, native = microseconds(calls, options)
        rows.append(
            [workload.name, spread(without, ",.0f"), spread(native, ",.0f"), f"{median(without) / median(native):.1f}"]
        )
    table(["workload", "`--no-native`, µs", "default, µs", "times quicker"], rows)


def _load(archive: Path, native: bool = True) -> Loaded:
    return load(job_for(archive, Settings(device="cpu", native=native)))


def _through(model: Stored, workload: Workload, native: bool) -> Call:
    """A call that scores the next body. The first is checked against the eager model."""
    loaded, bodies = _load(model.archive, native), cycle(model.bodies(workload))
    decoder = Decoder(loaded.signature, Limits(), native=native)

    def score() -> Scores:
        rows = decoder.decode(body := next(bodies), Encoding.JSON if is_json(body) else Encoding.MSGPACK).rows
        return loaded.engine.score(rows)

    np.testing.assert_allclose(score()["output"].values, model.facts[workload.name]["expected"][0], 1e-4, 1e-4)
    return score


def exports(options: Namespace, store: Store) -> None:
    say("### A plain export against an IR export")
    model, rows = store.model("dlrm"), []
    both = {"IR": _load(model.archive), "plain": _load(model.plain_archive)}
    for count in (1, 32, 128):
        document = uniform(model.shape, count, np.random.default_rng(3))
        ir, plain = microseconds([_call(model, loaded, document, decoding=False) for loaded in both.values()], options)
        rows.append([str(count), spread(ir, ",.0f"), spread(plain, ",.0f"), f"{median(plain) / median(ir):.2f}"])
    titles = [f"{name} export ({loaded.report.path}), µs a batch" for name, loaded in both.items()]
    table(["rows", *titles, "plain / IR"], rows)


def scaling(options: Namespace, store: Store) -> None:
    say("### Ten times the work")
    say("From JSON bytes to scores. Memory is the peak of what a request allocates, by memray.")
    draw, rows = np.random.default_rng(4), []
    stored = {name: store.model(name) for name in ("dlrm", "narrow", "wide")}
    for name in ("din", "hstu"):
        stored[name], length = store.model(name), SHAPES[name].history_length
        stored[f"short {name}"] = store.custom_model(
            f"{name}-short", replace(SHAPES[name], history_length=length // 10)
        )
    loaded = {name: _load(model.archive) for name, model in stored.items()}
    dlrm = stored["dlrm"].shape
    pairs = {
        "100 to 1,000 rows": [("dlrm", uniform(dlrm, count, draw)) for count in (100, 1000)],
        "1,000 to 10,000 rows": [("dlrm", uniform(dlrm, count, draw)) for count in (1000, 10_000)],
        "260 to 2,600 ids in each of 100 rows": [("dlrm", uniform(dlrm, 100, draw, length)) for length in (10, 100)],
        "30 to 300 features, 100 rows": [(n, mostly_empty(stored[n].shape, 100, draw)) for n in ("narrow", "wide")],
    }
    for name in ("din", "hstu"):
        length, pair = SHAPES[name].history_length, (f"short {name}", name)
        title = f"{name.upper()}, a shared history of {length // 10} to {length}, 200 candidates"
        pairs[title] = [(own, fields(stored[own].shape, 200, draw)) for own in pair]
    for title, pair in pairs.items():
        calls = [_call(stored[name], loaded[name], document, decoding=True) for name, document in pair]
        times = [median(samples) / 1e3 for samples in microseconds(calls, options)]
        rows.append([title, *_growth(*times), *_growth(*(_peak_bytes(call) / 1e6 for call in calls))])
    table(["from and to", "ms", "times", "MB", "times"], rows)


def _growth(small: float, large: float) -> list[str]:
    return [f"{small:,.2f} to {large:,.2f}", f"{large / small:.1f}"]


def _call(model: Stored, loaded: Loaded, document: Document, decoding: bool) -> Call:
    """A call that scores the document, checked against the eager model."""
    decoder, body = Decoder(loaded.signature, Limits()), msgspec.json.encode(document)
    decoded = decoder.decode(body, Encoding.JSON)

    def score() -> Scores:
        batch = collate([(decoder.decode(body, Encoding.JSON) if decoding else decoded).rows], loaded.signature)
        return batch.split(loaded.engine.score(batch.rows))[0]

    expected = models.scores(torch.load(model.eager, mmap=True, weights_only=False), model.shape, document)
    np.testing.assert_allclose(score()["output"].values, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
    return score


def _peak_bytes(call: Call) -> int:
    """On a new thread, which has none of the scratch memory that earlier calls left behind."""
    with TemporaryDirectory() as folder:
        record = Path(folder, "allocations")
        with memray.Tracker(record, trace_python_allocators=True), ThreadPoolExecutor(1) as thread:
            thread.submit(call).result()
        with memray.FileReader(record) as found:
            return found.metadata.peak_memory
