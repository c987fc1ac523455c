"""What each process measures: from arrays on the host to scores on the host, which are checked first."""

import fcntl
import platform
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice, pairwise
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType

from benchmarks.gpu.figures import EAGER, TORCH_COMPILE, Figure
from benchmarks.gpu.models import Bags, Model, make
from benchmarks.report import CORES
from serrate.compiler.fetching import fetch
from serrate.compiler.inductor import Compilation
from serrate.compiler.load import Loaded, load
from serrate.core.collate import collate
from serrate.core.rows import Array, Rows
from serrate.core.settings import Settings
from serrate.engine.engine import Engine
from serrate.engine.job import job_for
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits

Scorer = Callable[[Iterable[Any]], Iterator[Array]]
"""Gives each batch's scores in turn."""

_BATCHES = 4  # different ones, so that stale scores show
_WARM_UP, _MIN_TIMED = 8, 8  # batches
_TOLERANCE = 1e-4


def heading(options: Namespace) -> Iterator[str]:
    name = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    yield f"On {name}, with {CORES} cores, Python {platform.python_version()} and torch {torch.__version__}"


def serrate(options: Namespace, name: str) -> Iterator[Figure | str]:
    """As a server starts, and then as it runs once it has compiled."""
    model = make(name, options.quick)
    loaded = _load(options, name, model)
    cases = {rows: _decoded(model, loaded, rows) for rows in options.rows}

    def figures(entrant: str) -> Iterator[Figure | str]:
        engine = loaded.engine
        yield f"{name}, {entrant}: {_routes(loaded)}"
        with _turn(options):
            for rows, case in cases.items():
                yield Figure(name, rows, entrant, _seconds(options, partial(_in_flight, engine, 1), *case))
                if engine.in_flight > 1:
                    scorer = partial(_in_flight, engine, engine.in_flight)
                    yield Figure(name, rows, f"{entrant}, in flight", _seconds(options, scorer, *case))

    yield from figures("serrate")
    if options.compile:
        compilation = Compilation(loaded.opened, loaded.engine)
        if obstacle := compilation.obstacle():
            yield f"{name}: serrate does not compile it: {obstacle}"
        else:
            compilation.finish()
            yield from figures("serrate compiled")


def plain_torch(options: Namespace, name: str, rows: int) -> Iterator[Figure]:
    """`torch.compile` gets one shape, which is its best case."""
    model = make(name, options.quick)
    batches, expected = _cases(model, rows)
    model.to(options.device)

    def scores(score: Callable[..., torch.Tensor], batches: Iterable[list[Array]]) -> Iterator[Array]:
        for batch in batches:
            yield score(*[torch.from_numpy(array).to(options.device) for array in batch]).cpu().numpy()

    compiled = {TORCH_COMPILE: torch.compile(model.score, mode="reduce-overhead", dynamic=False, fullgraph=True)}
    with torch.inference_mode():
        for entrant, score in ({EAGER: model.score} | (compiled if options.compile else {})).items():
            next(scores(score, batches))  # it compiles here, while others have their turns
            with _turn(options):
                yield Figure(name, rows, entrant, _seconds(options, partial(scores, score), batches, expected))


def lookups(options: Namespace) -> Iterator[str]:
    """The bytes of the vectors that a large batch reads, over its kernels' time, beside a plain copy's rate."""
    model, rows = make("lookups", options.quick), max(options.rows)
    assert isinstance(model, Bags)
    loaded = _load(options, "lookups", model)
    batches, expected = _decoded(model, loaded, rows)
    scorer, read = partial(_in_flight, loaded.engine, 1), rows * sum(model.lengths) * model.width * 4
    yield f"lookups: {_routes(loaded)}"
    with _turn(options):
        whole, bandwidth = _seconds(options, scorer, batches, expected), _copy_rate(options)
        yield (
            f"lookups: {rows:,} rows of {sum(model.lengths)} ids of width {model.width} take {1e6 * whole:,.0f} us "
            f"from host to host. A copy on the device reads and writes {bandwidth / 1e9:,.0f} GB/s in all."
        )
        on_cpu = options.device == "cpu"
        kernels = {"the whole batch": whole} if on_cpu else _kernel_seconds(scorer, batches)
    longest = max(kernels, key=kernels.__getitem__)
    for what, seconds in ((f"the longest kernel ({longest:.60})", kernels[longest]), ("all", sum(kernels.values()))):
        share = f"{read / seconds / 1e9:,.0f} GB/s of vectors, {read / seconds / bandwidth:.0%} of the copy's rate"
        yield f"lookups, {what}: {1e6 * seconds:,.0f} us, so {share}"


@contextmanager
def _turn(options: Namespace, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """One process at a time may time anything, and none while a model loads."""
    with (options.folder / "turn").open("a") as file:
        fcntl.flock(file, kind)
        yield


def _load(options: Namespace, name: str, model: Model) -> Loaded:
    settings = Settings(device=options.device, threads=1, cache_dir=options.scratch / f"{name}-cache")
    entry = fetch(job := job_for(model.export(options.scratch / f"{name}.pt2"), settings))
    with _turn(options, fcntl.LOCK_SH):
        return load(job, entry)


def _routes(loaded: Loaded) -> str:
    routes = [
        f"from {each.min_rows} rows {' + '.join(each.stages)}" for each in loaded.report.routes if not each.shared
    ]
    return "; ".join([*routes, *(f"**without {level}**: {why}" for level, why in loaded.report.fallbacks.items())])


def _cases(model: Model, rows: int) -> tuple[list[list[Array]], list[Array]]:
    """Batches, and the eager model's scores for them on the CPU."""
    batches = [model.batch(np.random.default_rng(seed), rows) for seed in range(_BATCHES)]
    return batches, [model.score(*map(torch.from_numpy, batch)).numpy() for batch in batches]


def _decoded(model: Model, loaded: Loaded, rows: int) -> tuple[list[Rows], list[Array]]:
    (batches, expected), decoder = _cases(model, rows), Decoder(loaded.signature, Limits())
    requests = [decoder.decode_document({"inputs": model.request(*batch)}) for batch in batches]
    return [collate([request.rows], loaded.signature).rows for request in requests], expected


def _in_flight(engine: Engine, depth: int, batches: Iterable[Rows]) -> Iterator[Array]:
    staged = deque[Any]()
    for rows in batches:
        staged.append(engine.prepare(rows))
        if len(staged) == depth:
            yield engine.run(staged.popleft())["output"].values
    while staged:
        yield engine.run(staged.popleft())["output"].values


def _seconds(options: Namespace, scorer: Scorer, batches: Sequence[Any], expected: Sequence[Array]) -> float:
    """For a batch: the median over rounds of all the batches. Raises `AssertionError` for a wrong score."""
    for found, wanted in zip(scorer(islice(cycle(batches), _WARM_UP)), cycle(expected)):
        np.testing.assert_allclose(found[: len(wanted)], wanted, rtol=0, atol=_TOLERANCE * max(1, abs(wanted).max()))
    end = perf_counter() + options.seconds

    def until_the_end() -> Iterator[Any]:
        for count, batch in enumerate(cycle(batches)):
            if count > _MIN_TIMED and perf_counter() > end:
                return
            yield batch

    times = [perf_counter() for _ in scorer(until_the_end())]
    return median(after - before for before, after in pairwise(times[:: len(batches)])) / len(batches)


def _copy_rate(options: Namespace) -> float:
    """Bytes a second."""
    source = torch.ones(2**24 if options.quick else 2**30, dtype=torch.uint8, device=options.device)
    target, copies, seconds = source.clone(), 10, []
    for _ in range(4):
        start = perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        seconds.append(perf_counter() - start)
    return 2 * len(source) * copies / min(seconds)


def _kernel_seconds(scorer: Scorer, batches: list[Rows]) -> dict[str, float]:
    """What each kernel takes of a batch, without the copies."""
    count = 3 * len(batches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        deque(scorer(islice(cycle(batches), count)), 0)
    events = [each for each in profile.key_averages() if each.device_type == DeviceType.CUDA]
    if not (events := [each for each in events if not each.key.startswith("Memcpy")]):
        raise RuntimeError("torch's profiler saw no kernel")
    return {each.key: each.device_time_total / 1e6 / count for each in events}
