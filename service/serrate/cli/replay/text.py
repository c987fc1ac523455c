"""An outcome in words. A server's messages are escaped before they reach a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm import tqdm

from serrate.cli.replay.load import Watcher
from serrate.cli.replay.outcome import RANKS, Outcome
from serrate.serving.telemetry.logs import printable

RECENT = 1000  # answers in the live p99


@contextmanager
def progress(rate: float, seconds: float) -> Iterator[Watcher]:
    """A bar on stderr, if that is a terminal."""
    shape = f"{rate:,g}/s {{percentage:3.0f}}% |{{bar}}| {{desc}}"
    with tqdm(total=seconds, bar_format=shape, disable=None, leave=False) as bar:

        def watch(outcome: Outcome, gone: float) -> None:
            if not bar.disable:
                p99 = (
                    f", p99 {np.percentile(outcome.latencies[-RECENT:], 99) * 1e3:.1f} ms" if outcome.latencies else ""
                )
                counts = f"{len(outcome.latencies):,} scored, {len(outcome.failed_due):,} failed"
                bar.n = min(gone, seconds)
                bar.set_description_str(f"{counts}, {outcome.in_flight:,} in flight{p99}")

        yield watch


def report(summary: dict[str, Any]) -> str:
    lines = [
        f"Sent {summary['sent']:,} requests in {summary['seconds']:g} s; "
        f"{summary['scored']:,} were scored, {summary['scored_per_second']:,.1f} a second."
    ]
    if summary["latency_ms"]:
        times = {"latency": summary["latency_ms"]} | {f"  {stage}": ms for stage, ms in summary["stages_ms"].items()}
        lines += ["", f"{'ms':<10}" + "".join(f"{name:>10}" for name in ("mean", *RANKS))]
        lines += [f"{name:<10}" + "".join(f"{ms:>10,.2f}" for ms in found.values()) for name, found in times.items()]
    if summary["errors"]:
        lines += ["", "errors"]
        lines += [printable(f"{e['count']:>10,}  {code}: {e['first']}") for code, e in summary["errors"].items()]
    return "\n".join(lines)


def step(summary: dict[str, Any], held: bool) -> str:
    """One line of a search."""
    p99 = f"p99 {summary['latency_ms']['p99']:,.1f} ms" if summary["latency_ms"] else "none scored"
    errors = "".join(f", {error['count']:,} {code}" for code, error in summary["errors"].items())
    return printable(f"{summary['rate']:>9,g}/s  {'holds' if held else 'fails'}  {p99}{errors}")
