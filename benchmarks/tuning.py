"""Chooses each peer's workers, threads and batching for a workload by short trials, and keeps them in the store."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import msgspec

from benchmarks.entrants import PEERS, PeerSettings
from benchmarks.figures import Figures
from benchmarks.report import CORES, Failures, progress, table
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.workloads import WORKLOADS, Workload

TRIAL_SECONDS = 0.5


def run(options: Namespace, store: Store, failures: Failures) -> None:
    lines = []
    for workload in (WORKLOADS[name] for name in options.workloads):
        for peer in entering(options.servers, workload):
            with failures.apart(f"{peer} on {workload.name}"):
                model = store.onnx_model(workload.model)
                _file(peer, model, workload).unlink(missing_ok=True)
                lines.append([workload.name, PEERS[peer].title, str(best_settings(peer, model, workload))])
    table(["workload", "server", "settings"], lines)


def entering(servers: list[str], workload: Workload) -> list[str]:
    """Those that are peers, and have settings for this workload."""
    return [name for name in servers if name in PEERS and PEERS[name].candidates(workload)]


def best_settings(peer: str, model: Stored, workload: Workload) -> PeerSettings:
    """Those with the highest rate."""
    if len(candidates := PEERS[peer].candidates(workload)) == 1:
        return candidates[0]
    if not (file := _file(peer, model, workload)).exists():
        file.write_bytes(msgspec.json.encode(_try(peer, model, workload, candidates)))
    return msgspec.json.decode(file.read_bytes(), type=PeerSettings)


def _try(peer: str, model: Stored, workload: Workload, candidates: list[PeerSettings]) -> PeerSettings:
    """Each has a trial, and the best two have another."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(CORES) as pool:
            servers = pool.map(lambda own: stack.enter_context(PEERS[peer].start(model, workload, own)), candidates)
        figures = {own: Figures(server, workload) for own, server in zip(candidates, servers, strict=True)}
        for survivors in (2, 1):
            for own in candidates:
                figures[own].take_busy(TRIAL_SECONDS)
                progress(f"{workload.name}, trial of {peer} ({own}): {figures[own].busy[-1].per_second:,.0f}/s")
            candidates = sorted(candidates, key=lambda own: -figures[own].busy_rate)[:survivors]
    return candidates[0]


def _file(peer: str, model: Stored, workload: Workload) -> Path:
    return model.folder / f"{workload.name}.{peer}.json"
