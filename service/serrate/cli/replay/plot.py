"""Pictures of a run and of a search. matplotlib is an optional extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from serrate.cli.replay.outcome import Outcome
from serrate.errors import ConfigError

SUFFIXES = (".png", ".svg", ".pdf")


class Plot:
    def __init__(self, path: Path) -> None:
        """Raises `ConfigError` now, rather than after the run."""
        if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir():
            raise ConfigError(
                f"can't plot to {path}; give a file ending in {', '.join(SUFFIXES)}, in a folder that exists"
            )
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ConfigError("--plot needs matplotlib: in serrate's folder, run pip install '.[plot]'") from None
        self._path, self._figure = path, Figure((8, 4.5), layout="constrained")
        self._axes: Any = self._figure.subplots()

    def run(self, outcome: Outcome) -> None:
        axes = self._axes
        if outcome.latencies:
            milliseconds = np.array(outcome.latencies) * 1e3
            axes.plot(outcome.due, milliseconds, ".", markersize=3, alpha=0.5, rasterized=True, label="scored")
            for rank, style in ((50, ":"), (99, "--")):
                level = np.percentile(milliseconds, rank)
                axes.axhline(level, color="black", linestyle=style, linewidth=1, label=f"p{rank}: {level:.1f} ms")
        if failed := outcome.failed_due:
            along_the_top = {"transform": axes.get_xaxis_transform(), "rasterized": True}
            axes.plot(failed, np.full(len(failed), 0.98), "|", color="tab:red", label="failed", **along_the_top)
        self._save(f"{outcome.rate:,g} requests a second", "seconds into the run", "latency, ms")

    def search(self, outcomes: Sequence[Outcome], p99_ms: float, capacity: float | None) -> None:
        axes, scored = self._axes, sorted((o for o in outcomes if o.latencies), key=lambda outcome: outcome.rate)
        for rank in (50, 99):
            levels = [np.percentile(outcome.latencies, rank) * 1e3 for outcome in scored]
            axes.plot([outcome.rate for outcome in scored], levels, "o-", label=f"p{rank}")
        axes.axhline(p99_ms, color="tab:red", linestyle="--", linewidth=1, label="limit")
        title = f"Capacity: {capacity:,g} requests a second" if capacity else "No rate held"
        self._save(title, "requests offered a second", "latency of scored requests, ms")

    def _save(self, title: str, across: str, up: str) -> None:
        self._axes.set(title=title, xlabel=across, ylabel=up, yscale="log")
        self._axes.yaxis.get_minor_locator().set_params(subs=(2, 3, 5))
        self._axes.yaxis.set_major_formatter("{x:,g}")
        self._axes.yaxis.set_minor_formatter("{x:,g}")
        self._figure.legend(loc="outside right upper")
        try:
            self._figure.savefig(self._path, dpi=120)
        except OSError as error:
            raise ConfigError(f"can't write {self._path}: {error.strerror}") from None
