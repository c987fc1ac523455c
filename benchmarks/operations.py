"""serrate under stress: overload, version swaps, and two workers on a large model."""

import shutil
import struct
import time
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import msgspec

from benchmarks.memory import MB, Memory
from benchmarks.overload import floods, logging, one_row
from benchmarks.report import Failures, percentile, progress, say, table
from benchmarks.servers import Serrate
from benchmarks.store import Store
from benchmarks.workloads import DENSE, DENSE_WIDTH, WORKLOADS
from serrate.cli.replay.outcome import Outcome

POINT = WORKLOADS["point"]
PAGE_BYTES = 4096
SWAP_SECONDS, AFTER_SWAP_SECONDS = 120, 0.2


def run(options: Namespace, store: Store, failures: Failures) -> None:
    for name in options.parts:
        with failures.apart(name):
            PARTS[name](options, store)


def swaps(options: Namespace, store: Store) -> None:
    say("### Version swaps")
    model = store.model(POINT.model)
    bodies, rate, cached = model.bodies(POINT), options.swap_rate, set(store.cache.rglob("*"))
    during, memory = [], {}
    with TemporaryDirectory(dir=store.folder) as repository:
        versions = Path(repository, model.shape.name)
        (versions / "1").mkdir(parents=True)
        shutil.copy(model.archive, versions / "1")
        with Serrate(model, "--workers", "2", "--poll-seconds", "0.05", source=Path(repository)) as server:
            server.check_scores(POINT)
            at_rest = [server.offer(bodies, rate, 2 * options.seconds)]
            for swap in range(1, options.swaps + 1):
                _publish_retrained(model.archive, versions, swap + 1)
                during.append(server.offer(bodies, rate, SWAP_SECONDS, watch=partial(_end_at_swap, server, swap + 1)))
                if during[-1].seconds == SWAP_SECONDS:
                    raise RuntimeError(f"version {swap + 1} did not serve within {SWAP_SECONDS} s")
                shutil.rmtree(versions / str(swap))
                progress(f"swap {swap}: {during[-1].seconds:.1f} s")
                if swap in (1, options.swaps):
                    memory[swap] = _memory_with_all_pages(server)
            at_rest.append(server.offer(bodies, rate, 2 * options.seconds))
    for path in set(store.cache.rglob("*")) - cached:  # the tables of versions that are gone
        if path.is_file():
            path.unlink()
    _show_swaps(memory, at_rest, during, rate)


def _end_at_swap(server: Serrate, version: int, outcome: Outcome, now: float) -> None:
    if f"now serves version {version} " in (server.home / "log").read_text():
        outcome.seconds = min(outcome.seconds, now + AFTER_SWAP_SECONDS)


def _show_swaps(memory: dict[int, Memory], at_rest: list[Outcome], during: list[Outcome], rate: int) -> None:
    table(
        ["after swap", "summed PSS MB", "summed RSS MB"],
        [[str(swap), f"{own.pss / MB:,.0f}", f"{own.rss / MB:,.0f}"] for swap, own in memory.items()],
    )
    growth = memory[max(memory)].pss / memory[1].pss - 1
    say(f"With every table page touched, PSS moved by {growth:+.1%}.")
    rows, p99 = [], []
    for title, runs in (("at rest, before and after", at_rest), ("during swaps", during)):
        latencies = [1e3 * seconds for own in runs for seconds in own.latencies]
        p99.append(percentile(latencies, 99))
        unscored = sum(own.errors.total() for own in runs)
        counts = [f"{sum(own.seconds for own in runs):.0f}", f"{len(latencies):,}", str(unscored)]
        rows.append([title, *counts, f"{percentile(latencies, 50):.2f}", f"{p99[-1]:.2f}"])
    table([f"{rate} one-row requests/s, Poisson", "seconds", "scored", "unscored", "median ms", "p99 ms"], rows)
    say(
        "A swap lasts from a version's arrival until just after it serves. "
        f"Its p99 is {p99[1] / p99[0]:.1f} times that at rest."
    )


def _publish_retrained(archive: Path, versions: Path, version: int) -> None:
    """One weight of a table differs, so that serrate has to lay the tables out anew."""
    draft = versions / ".draft"
    draft.mkdir()
    with ZipFile(archive) as source, ZipFile(draft / archive.name, "w") as target:
        weights = [entry for entry in source.infolist() if "/weights/weight" in entry.filename]
        sizes = Counter(entry.file_size for entry in weights)
        a_table = max(weights, key=lambda entry: sizes[entry.file_size])
        for entry in source.infolist():
            data = source.read(entry)
            target.writestr(entry.filename, struct.pack("<f", 1 / version) + data[4:] if entry is a_table else data)
    draft.rename(versions / str(version))


def workers(_: Namespace, store: Store) -> None:
    say("### Two workers on one large model")
    workload = WORKLOADS["multi-hot"]
    model = store.model(workload.model)
    with Serrate(model, "--workers", "2") as server:
        server.check_scores(workload)
        memory = _memory_with_all_pages(server)
    size = model.facts["weight_bytes"]
    mapped = sum(resident for path, resident in memory.files.items() if Path(path).is_relative_to(store.cache))
    cells = [f"{count / MB:,.0f}" for count in (size, mapped, memory.rss, memory.pss)]
    table(["weights MB", "mapped tables resident MB", "summed RSS MB", "summed PSS MB"], [cells])


def _memory_with_all_pages(server: Serrate) -> Memory:
    """Looks up an id in each page of each table, often enough that every worker is likely to get the request."""
    shape = server.model.shape
    ids = list(range(0, shape.table_rows, PAGE_BYTES // (4 * shape.width)))
    bags = [ids[at : at + 100] for at in range(0, len(ids), 100)]
    rows = [{DENSE: [0] * DENSE_WIDTH} | dict.fromkeys(shape.keys, bag) for bag in bags]
    server.wait_until(server.is_settled)
    for _ in range(8):
        server.scores(msgspec.json.encode({"instances": rows}))
    time.sleep(1)  # for an old version to be freed
    return server.memory()


PARTS = {"overload": floods, "one-row": one_row, "logging": logging, "workers": workers, "swaps": swaps}
