"""What the reconciler knows of its workers: what each has open, and which revisions seem to kill them. Pure logic."""

import signal
from collections.abc import Collection

from serrate.core.processes.child import describe_exit
from serrate.repository.plan import Plan, WorkerReport
from serrate.repository.revision import Revision
from serrate.repository.versions import MOST_CRASHES, SET_ASIDE

SUSPECT_SECONDS = 600.0
"""For how long a crash is remembered, and for how long a revision that has begun to serve is the one to blame."""


class Workers:
    def __init__(self, names: Collection[str]) -> None:
        self._reports: dict[str, WorkerReport | None] = dict.fromkeys(names, WorkerReport())  # None while it is down
        self._opening_since: dict[tuple[str, str], float] = {}
        self._crashes: dict[str, list[float]] = {}  # by a revision's base key
        self._serving_since: dict[str, float] = {}  # by its model key; minus infinity for those of the start

    def report(self, worker: str, report: WorkerReport, now: float) -> None:
        self._reports[worker], since = report, self._opening_since
        self._opening_since = {pair: start for pair, start in since.items() if pair[0] != worker}
        self._opening_since |= {(worker, key): since.get((worker, key), now) for key in report.opening}

    def follow(self, plan: Plan, now: float) -> None:
        since, start = self._serving_since, now if self._serving_since and not plan.starting else -float("inf")
        self._serving_since = {each.model_key: since.get(each.model_key, start) for each in plan.serving}

    def exited(self, worker: str, status: int, plan: Plan, now: float) -> dict[Revision, str]:
        """The revisions that have now killed a worker twice, each with its problem."""
        report, found = self._reports[worker] or WorkerReport(), {}
        self.report(worker, WorkerReport(), now)
        self._reports[worker] = None
        for revision, doing in self._suspects(report, status, plan, now):
            recent = [at for at in self._crashes.get(revision.base_key, ()) if now - at < SUSPECT_SECONDS]
            self._crashes[revision.base_key] = [*recent, now]
            if len(recent) + 1 >= MOST_CRASHES:
                found[revision] = f"the process that {doing} it {describe_exit(status)}; {SET_ASIDE}"
        return found

    def all_have(self, revision: Revision) -> bool:
        """A worker that is still starting holds nothing up, unless all are: it catches up before it takes requests."""
        running = list(filter(None, self._reports.values()))
        counted = [report for report in running if report.is_ready] or running
        return bool(counted) and all(revision.key in report.opened for report in counted)

    def any_has(self, revision: Revision) -> bool:
        return any(report and revision.key in report.opened for report in self._reports.values())

    def may_open(self, worker: str, revision: Revision) -> bool:
        """One worker tries a new model first, so that the others serve on if it kills that one."""
        ready = [name for name, report in self._reports.items() if report and report.is_ready]
        if not ready or revision.model_key in self._serving_since or self.any_has(revision):
            return True
        if trying := [name for name, key in self._opening_since if key == revision.key]:
            return worker in trying
        return worker == ready[0] and (revision.base_key not in self._crashes or len(ready) == len(self._reports))

    def seconds_opening(self, revision: Revision, now: float) -> float:
        return max((now - start for (_, key), start in self._opening_since.items() if key == revision.key), default=0.0)

    def _suspects(self, report: WorkerReport, status: int, plan: Plan, now: float) -> list[tuple[Revision, str]]:
        """What it was opening or else, unless it was killed from outside, the latest model to have begun to serve."""
        if status and (opening := [each for each in plan.next if each.key in report.opening]):
            return [(revision, "opened") for revision in opening]
        if status in (0, -signal.SIGKILL, -signal.SIGTERM) or not report.is_ready or report.is_lost:
            return []
        serving = sorted(plan.serving, key=lambda revision: self._serving_since[revision.model_key])
        is_known = serving and (len(serving) == 1 or now - self._serving_since[serving[-1].model_key] < SUSPECT_SECONDS)
        return [(serving[-1], "served")] if is_known else []
