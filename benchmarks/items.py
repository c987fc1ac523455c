"""A two-tower model with stored items: retrieval beside NumPy, candidates by key, and deltas under load."""

import shutil
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import serrate
from benchmarks import closed_loop
from benchmarks.memory import MB
from benchmarks.overload import apart, steady_rate
from benchmarks.report import CORES, Failures, percentile, say, spread, table
from benchmarks.servers import CLIENT, Serrate
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.workloads import WORKLOADS, Shape
from serrate.cli.replay.outcome import Outcome

ITEMS, WIDTH, TOP_K, CANDIDATES, TAGS, FACTS = 1_000_000, 64, 100, 500, 3, 8
DELTAS, DELTA_SHARE, RATE, WINDOW_SECONDS = 10, 0.1, 300, 2.0
USER, FEED_ITEMS, SHELVES, CHANGED_ITEMS = {"user": 7}, 200, 100, 100


class Towers(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.users, self.items, self.tags = (nn.Embedding(rows, WIDTH) for rows in (1000, items, 1000))
        self.user_layer, self.item_layer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH + FACTS, WIDTH)

    def user_tower(self, user: Tensor) -> Tensor:
        return self.user_layer(self.users(user))

    def item_tower(self, item: Tensor, tags: Tensor, facts: Tensor) -> Tensor:
        return self.item_layer(torch.cat([self.items(item) + self.tags(tags).sum(1), facts], 1))

    def forward(self, user: Tensor, item: Tensor, tags: Tensor, facts: Tensor) -> Tensor:
        return (self.user_tower(user) * self.item_tower(item, tags, facts)).sum(1)


@dataclass
class Shop:
    model: Towers
    columns: dict[str, np.ndarray]
    shelves: np.ndarray
    stored: Stored

    def tensors(self, chosen: Any = np.s_[:]) -> list[Tensor]:
        return [torch.from_numpy(column[chosen]) for column in self.columns.values()]

    def check(self, server: Serrate, body: bytes, keys: np.ndarray) -> None:
        expected = self.model(torch.tensor([USER["user"]]), *self.tensors(keys))
        np.testing.assert_allclose(server.scores(body), expected, rtol=1e-4, atol=1e-4)


def run(options: Namespace, store: Store, failures: Failures) -> None:
    with TemporaryDirectory(dir=store.folder) as folder, torch.no_grad():
        shop = _made(Path(folder, "shop"), ITEMS // (50 if store.quick else 1))
        parts = {"retrieval": retrieval, "served": served, "by-key": by_key, "item-changes": item_changes}
        for name, part in (parts | {"deltas": deltas}).items():  # the last changes the model
            with failures.apart(name):
                if name in options.parts:
                    part(options, shop)


def retrieval(options: Namespace, shop: Shop) -> None:
    def by_numpy() -> np.ndarray:
        return np.argpartition(items @ user, -TOP_K)[-TOP_K:]

    def by_serrate() -> np.ndarray:
        return predictor.predict(shared=USER, items="all", top_k=TOP_K)["items"]

    items = shop.model.item_tower(*shop.tensors()).numpy()
    user = shop.model.user_tower(torch.tensor(USER["user"])).numpy()
    say(f"### Retrieval: the top {TOP_K} of {len(items):,} items of width {WIDTH}, in process, with every core")
    with serrate.load(shop.stored.archive, device="cpu", threads=CORES) as predictor:
        np.testing.assert_array_equal(np.sort(by_serrate()), np.sort(by_numpy()))
        times: list[list[float]] = [[], []]
        for call, own in [*zip((by_numpy, by_serrate), times, strict=True)] * options.rounds:
            samples, end = [], perf_counter() + options.seconds
            while (start := perf_counter()) < end:
                call()
                samples.append(1e3 * (perf_counter() - start))
            own.append(median(samples))
    cells = [*(spread(own, ".1f") for own in times), f"{median(times[1]) / median(times[0]):.2f}"]
    table(["NumPy's product and `argpartition`, ms", "serrate, ms", "ratio"], [cells])


def served(options: Namespace, shop: Shop) -> None:
    say(f"### The top {FEED_ITEMS} of {len(shop.shelves):,} items over HTTP, with the load on its own core")
    asked = [{"shared": {"user": user}, "items": "all", "top_k": FEED_ITEMS} for user in range(1000)]
    narrow = [body | {"filter": {"shelf": f"shelf-{at % SHELVES}", "in_stock": True}} for at, body in enumerate(asked)]
    kinds = {"no filter": asked, f"a filter that keeps {1 / SHELVES:.0%}": narrow}
    scores = shop.model.item_tower(*shop.tensors()) @ shop.model.user_tower(torch.tensor(7))
    with apart(shop.stored) as server:
        files, rates = {}, {(kind, connections): [] for kind in kinds for connections in (1, 64)}
        for (kind, bodies), passing in zip(kinds.items(), (True, shop.shelves == 7), strict=True):
            found = CLIENT.post(f"{server.url}/predict", json=bodies[7]).json()["items"]
            best = np.sort(scores.numpy()[passing].ravel())[::-1][:FEED_ITEMS]
            np.testing.assert_allclose(scores[found], best, atol=1e-4)
            workload = replace(WORKLOADS["point"], name=kind)
            files[kind] = shop.stored.write_bodies(workload, list(map(msgspec.json.encode, bodies)))
        for (kind, connections), own in [*rates.items()] * options.rounds:
            own.append(closed_loop.measure(server.url, files[kind], connections, 2 * options.seconds).per_second)
            sleep(0.3)  # for the last batch to end
        table(
            ["requests/s", "1 connection", "64"], [[k, *(spread(rates[k, n], ",.0f") for n in (1, 64))] for k in kinds]
        )
        capacity, lines = median(rates["no filter", 64]), []
        for headers in ({}, {"X-Timeout-Ms": "500"}):
            flood = server.offer(list(map(msgspec.json.encode, asked)), 10 * capacity, 6 * options.seconds, headers)
            cells = (
                f"{len(flood.late) / flood.seconds:,.0f}",
                f"{steady_rate(flood) / capacity:.0%}",
                f"{_p99([flood]):,.0f}",
            )
            lines.append([headers.get("X-Timeout-Ms", "none"), *cells])
            sleep(2)
    table(["at ten times capacity; timeout ms", "offered/s", "scored, of capacity", "scored: p99 ms"], lines)


def item_changes(_: Namespace, large: Shop) -> None:
    say(f"### Deltas of {CHANGED_ITEMS} items: seconds from the file until a retrieval shows it, polled every 50 ms")
    lines = []
    for shop in (_made(large.stored.folder.parent / "small/shop", len(large.shelves) // 10), large):
        draw, folder, live = np.random.default_rng(3), shop.stored.folder / "deltas", []
        with Serrate(shop.stored, "--poll-seconds", "0.05") as server:
            sleep(3)  # meanwhile the preparing process ends
            for number in range(DELTAS):
                keys = draw.choice(len(shop.shelves), CHANGED_ITEMS, replace=False)
                facts = pa.FixedSizeListArray.from_arrays(draw.random(len(keys) * FACTS, np.float32), FACTS)
                changed = pa.table({"item": keys, "facts": facts, "shelf": [f"new-{number}"] * len(keys)})
                body = {"shared": USER, "items": "all", "top_k": FEED_ITEMS, "filter": {"shelf": f"new-{number}"}}
                serrate.export_delta(folder / f"{number}.safetensors", items=changed)
                start = perf_counter()
                while {*CLIENT.post(f"{server.url}/predict", json=body).json()["items"]} != {*keys.tolist()}:
                    sleep(0.02)
                    assert perf_counter() < start + 60
                live.append(perf_counter() - start)
        shutil.rmtree(folder)
        lines.append([f"{len(shop.shelves):,}", f"{live[0]:.2f}", spread(live[1:], ".2f")])
    table(["items", "the first, with no preparing process yet", "the others"], lines)


def by_key(options: Namespace, shop: Shop) -> None:
    say(f"### {CANDIDATES} candidates in JSON, by key and in full")
    plain = replace(shop.stored, folder=shop.stored.folder.parent / "plain/shop")
    plain.folder.mkdir(parents=True)
    plain.archive.hardlink_to(shop.stored.archive)
    draws = np.random.default_rng(1).integers(len(shop.columns["item"]), size=(200, CANDIDATES))
    with Serrate(shop.stored) as keyed, Serrate(plain) as full:
        candidates = []
        for server, names in ((keyed, ["item"]), (full, shop.columns)):
            bodies = [_body({name: _listed(shop.columns[name][keys]) for name in names}) for keys in draws]
            shop.check(server, bodies[0], draws[0])
            candidates.append((server, server.model.write_bodies(WORKLOADS["point"], bodies), [], []))
        for server, file, latencies, rates in candidates * options.rounds:
            latencies.append(closed_loop.measure(server.url, file, 1, options.seconds).median_ms)
            rates.append(closed_loop.measure(server.url, file, 8, options.seconds).per_second)
    lines = [[spread(latencies, ".2f"), spread(rates, ",.0f")] for *_, latencies, rates in candidates]
    table(["", "ms at 1 connection", "requests/s at 8"], [["by key", *lines[0]], ["in full", *lines[1]]])


def deltas(_: Namespace, shop: Shop) -> None:
    count, draw, folder = len(shop.columns["item"]), np.random.default_rng(2), shop.stored.folder / "deltas"
    changed, keys = int(count * DELTA_SHARE), np.arange(0, count, count // 20)
    say(f"### Deltas of {changed:,} random rows of {count:,}, with items' values to compute again")
    body, live, during, at_rest = _body({"item": keys.tolist()}), [], [], []
    folder.mkdir()
    with Serrate(shop.stored, "--poll-seconds", "0.05", "--workers", "1") as server:
        server.offer([body], RATE, 2 * WINDOW_SECONDS)  # meanwhile the preparing process ends
        memory = [server.memory().pss]
        for number in range(1, DELTAS + 1):
            ids, rows = torch.from_numpy(draw.choice(count, changed, replace=False)), torch.randn(changed, WIDTH)
            draft = serrate.export_delta(folder / ".next", {"items.weight": (ids, rows)})
            shop.model.items.weight[ids] = rows
            at_rest.append(server.offer([body], RATE, WINDOW_SECONDS))
            draft.rename(folder / f"{number:03}.safetensors")
            start = perf_counter()
            if number % 2:
                while not _is_applied(server, number) and perf_counter() < start + 60:
                    server.offer([body], RATE, 0.03)
                live.append(perf_counter() - start)
            else:  # asking takes the load's time, so the latencies come from every other delta
                during.append(server.offer([body], RATE, WINDOW_SECONDS))
            server.wait_until(partial(_is_applied, server, number))
            shop.check(server, body, keys)
            memory.append(server.memory().pss)
    shutil.rmtree(folder)
    p99 = [_p99(runs) for runs in (at_rest, during)]
    cells = [spread(live, ".2f"), *(f"{own:.2f}" for own in p99), f"{(memory[1] - memory[0]) / MB:,.0f}"]
    header = ["seconds from the file to live", "p99 ms at rest", f"in the {WINDOW_SECONDS:g} s from a file on"]
    table([*header, "MB more after the first"], [cells])
    say(f"At {RATE} requests/s of {len(keys)} keys, Poisson. Unscored: {sum(own.errors.total() for own in during)}.")


def _is_applied(server: Serrate, number: int) -> bool:
    return bool((CLIENT.get(f"{server.url}/models/shop").json()["delta"] or {}).get("applied") == number)


def _p99(runs: list[Outcome]) -> float:
    return 1e3 * percentile([seconds for own in runs for seconds in own.latencies], 99)


def _made(folder: Path, count: int) -> Shop:
    torch.manual_seed(0)
    draw = np.random.default_rng(0)
    columns = {"item": np.arange(count), "tags": draw.integers(1000, size=(count, TAGS))}
    columns["facts"] = draw.random((count, FACTS)).round(3).astype(np.float32)
    shop = Shop(
        Towers(count), columns, draw.integers(SHELVES, size=count), Stored(Shape("shop", (), count, WIDTH), folder)
    )
    serrate.export(shop.model, (torch.arange(2), *shop.tensors(np.s_[:2])), shop.stored.archive)
    (folder / "model.toml").write_text(
        '[items]\nkey = "item"\nfile = "items.parquet"\nattributes = ["shelf", "in_stock"]\n'
    )
    lists = {
        name: pa.FixedSizeListArray.from_arrays(a.ravel(), a.shape[1]) for name, a in columns.items() if a.ndim > 1
    }
    attributes = {"shelf": np.char.add("shelf-", shop.shelves.astype(str)), "in_stock": np.ones(count, bool)}
    pq.write_table(pa.table(columns | lists | attributes), folder / "items.parquet")
    return shop


def _listed(array: np.ndarray) -> Any:
    return (array.astype(float).round(3) if array.dtype.kind == "f" else array).tolist()


def _body(inputs: dict[str, Any]) -> bytes:
    return msgspec.json.encode({"shared": USER, "inputs": inputs})
