"""The log lines for a change of plan."""

import logging

from serrate.repository.plan import Plan, Problem, Routing
from serrate.repository.revision import Revision

log = logging.getLogger(__name__)


def log_changes(before: Plan, after: Plan) -> None:
    earlier = {(each.name, each.version): each for each in before.serving}
    for revision in after.serving:
        _log_revision(earlier.get((revision.name, revision.version)), revision, after.starting or before.starting)
    for name, routing in after.models.items():
        if not before.starting and _loaded(routing) != _loaded(before.models.get(name)):
            shares = (f"version {each.version} ({share:.0%}) at revision {each.id}" for each, share in routing.shares)
            log.info("%r now serves %s", name, ", ".join(shares))
    for name in before.models.keys() - after.models.keys():
        log.info("%r no longer serves", name)
    failed_before, fails = (any(not problem.name for problem in plan.problems) for plan in (before, after))
    for problem in after.problems:
        if problem not in before.problems and (problem.name or not failed_before):  # a store's words vary
            _log_problem(problem, after)
    if failed_before and not fails:
        log.info("the repository is being followed again")


def _loaded(routing: Routing | None) -> list[tuple[str, float]]:
    return [(revision.model_key, share) for revision, share in routing.shares] if routing else []


def _log_revision(old: Revision | None, new: Revision, starting: bool) -> None:
    if old == new:
        return
    which = f"{new.name!r}, version {new.version},"
    if not old or old.model_key != new.model_key:
        if new.changes:
            since = "before" if new.changes[0].since == new.version else f"version {new.changes[0].since}"
            log.warning("%s unlike %s, %s", which, since, "; ".join(change.text for change in new.changes))
        if new.rules and new.rules.overrides and not starting:  # or else the summary says so
            log.warning("%s has its rules %s", which, new.rules.origin)
    elif new.items and old.base_key != new.base_key:
        log.info("%s now has %d stored items, at revision %s", which, new.items.number, new.id)
        if count := sum(delta.has_items and delta.items_file != new.items.content for delta in new.deltas.applied):
            log.warning("%s has %d earlier deltas over its new items file: delete those that it includes", which, count)
    had, has = ([(delta.name, delta.content) for delta in each.deltas.applied] if each else [] for each in (old, new))
    for name, _ in sorted({*had} - {*has}):
        log.warning("%s no longer has the delta %s", which, name)
    for name, _ in (delta for known in [{*had}] for delta in has if delta not in known):
        log.info("%s has applied the delta %s, and is at revision %s", which, name, new.id)


def _log_problem(problem: Problem, plan: Plan) -> None:
    name, version, error = problem
    if not name:
        log.error("%s%s", error, "" if plan.starting else "; what is loaded goes on serving")
        return
    serves = any((each.name, each.version) == (name, version) for each in plan.serving)
    log.error(
        "%r can't %s %s: %s",
        name,
        "update" if serves else "serve",
        f"version {version}" if version else "as told",
        error,
    )
