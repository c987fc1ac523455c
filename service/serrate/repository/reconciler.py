"""Decides what to build, what workers open and what serves. Pure logic: no I/O, and no clock of its own.

It is told what the source holds, how each build ended, and what each worker has open. Then `reconcile` brings `builds`
and `plan_for` up to date.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from serrate.compiler.fetching import time_limit
from serrate.core.cache.entries import EntryRef
from serrate.core.config_files.toml import did_you_mean
from serrate.core.host import size
from serrate.core.settings import Settings
from serrate.repository.building import Predecessors
from serrate.repository.layout import POLICY, Listing, ModelFiles, VersionFiles
from serrate.repository.pipelines import PipelineStage, why_unfit
from serrate.repository.plan import Plan, Problem, Routing, Shadow, WorkerReport
from serrate.repository.policy import Policy, Shares, Status, by_number, decide
from serrate.repository.revision import Revision
from serrate.repository.versions import RETRY_SECONDS, Outcome, Refusal, Step, VersionState
from serrate.repository.workers import Workers

PATIENCE_SECONDS = 20.0
"""After this, a second version may be built beside a slow one, and a start falls back on what served before it."""
MOST_BUILDS = 2


@dataclass(frozen=True, eq=False)
class Build:
    name: str
    version: str
    step: Step
    before: Predecessors
    started: float
    is_urgent: bool
    """A pin, a rollback or an update to what serves. It waits for no other build."""


@dataclass
class _Model:
    versions: defaultdict[str, VersionState] = field(default_factory=lambda: defaultdict(VersionState))
    files: ModelFiles = field(default_factory=lambda: ModelFiles(policy=None))
    shares: Shares = field(default_factory=dict)
    shadow: Shadow | None = None
    recorded: Routing | None = None
    """What served before the restart, until anything does."""
    wanted: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    """The versions that pipelines name. They stay loaded, even with none of the traffic."""
    served: dict[str, Revision] = field(default_factory=dict)
    """The last revision of each version that has served, and is still in the source."""
    unfit: dict[str, str] = field(default_factory=dict)
    """For each version that is loaded and gets no traffic because a pipeline would break, why."""

    @property
    def policy(self) -> Policy | None:
        return self.files.policy if isinstance(self.files.policy, Policy) else None

    @property
    def routing(self) -> Routing | None:
        idle = [*([self.shadow.version] if self.shadow else []), *(self.held if self.shares else [])]
        shares = self.shares | {version: self.shares.get(version, 0.0) for version in idle}
        pairs = tuple((live, share) for version, share in shares.items() if (live := self.versions[version].live))
        return Routing(pairs, self.shadow) if pairs else None

    @property
    def latest(self) -> tuple[tuple[Revision, float], ...]:
        """What serves or, until anything does, what served before the restart."""
        routing = self.routing or self.recorded
        return routing.shares if routing else ()

    @property
    def main(self) -> Revision | None:
        """The one that callers are written for."""
        return max(self.latest, key=lambda pair: pair[1])[0] if self.latest else None


class Reconciler:
    def __init__(
        self, settings: Settings, workers: Collection[str], recorded: Mapping[str, Routing], made_for: str, room: float
    ) -> None:
        """`room` is the bytes that all loaded weights may take."""
        self._settings, self._room = settings, room
        self.workers = Workers(workers)
        self.plan = Plan()
        self.builds: dict[tuple[str, str], Build] = {}
        """Those that should be running."""
        self._models = {name: _Model(recorded=routing) for name, routing in recorded.items()}
        for name, routing in recorded.items():
            for revision, _ in routing.shares:
                self._models[name].versions[revision.version] = VersionState(revision, revision.made_for == made_for)
        self._source_error: str | None = None
        self._started: float | None = None

    # What it is told.

    def observe(self, listing: Listing | None, error: str | None, now: float) -> None:
        """What the source holds, as far as that has lain still. With an `error` no model is taken to be gone."""
        self._source_error, self._started = error, now if self._started is None else self._started
        for name, files in (listing or {}).items():
            self._models.setdefault(name, _Model()).files = files
        if listing is not None and not error:  # an empty repository is likelier a lost mount than a wish
            self._models = {name: self._models[name] for name in listing}

    def finish(self, build: Build, outcome: Outcome | None, now: float) -> None:
        """With no outcome, the build is started again."""
        if self.builds.get(key := (build.name, build.version)) is build:
            del self.builds[key]
            if outcome and (model := self._models.get(build.name)):
                model.versions[build.version].finish(build.step, outcome, now)

    def report(self, worker: str, report: WorkerReport, now: float) -> None:
        self.workers.report(worker, report, now)
        if report.is_lost and self.plan.starting:
            return  # its replacement leaves out the level that faulted the device, so the start has not failed yet
        for state in self._states():
            for revision in filter(None, (state.live, state.target)):
                if not (failure := report.failed.get(revision.key)):
                    continue
                refusal = Refusal(failure.error, now + RETRY_SECONDS, worker)
                if failure.is_missing and revision.key not in state.refusals:
                    state.refusals[revision.key] = refusal
                    state.rebuild()
                elif not failure.is_missing and (revision != state.live or not self.workers.any_has(revision)):
                    state.refuse(revision, refusal)
                if revision == state.live and not self.workers.any_has(revision):
                    state.live = None

    def worker_exited(self, worker: str, status: int, now: float) -> None:
        suspects = self.workers.exited(worker, status, self.plan, now)
        for state in self._states():
            state.refusals = {key: refusal for key, refusal in state.refusals.items() if refusal.worker != worker}
            for revision in (each for each in (state.live, state.target) if each and each in suspects):
                state.refuse(revision, Refusal(suspects[revision]))

    def entry_lost(self, entry: EntryRef) -> None:
        """It is built again. What serves still has it mapped."""
        for state in self._states():
            if any(entry in revision.entries for revision in state.revisions):
                state.rebuild()
                state.target = None

    # What it says.

    def plan_for(self, worker: str) -> Plan:
        return replace(self.plan, next=tuple(each for each in self.plan.next if self.workers.may_open(worker, each)))

    @property
    def record(self) -> dict[str, Routing]:
        """What a restart falls back on."""
        return {name: routing for name, own in self._models.items() if (routing := own.routing or own.recorded)}

    @property
    def wanted(self) -> dict[tuple[str, str], VersionFiles | None]:
        return {(name, v): own.files.versions.get(v) for name, own in self._models.items() for v in own.wanted}

    @property
    def revisions(self) -> list[Revision]:
        """All whose entries must stay in the cache."""
        return [revision for state in self._states() for revision in state.revisions]

    def reconcile(self, now: float) -> None:
        if self._started is None:
            return
        overdue = now - self._started > PATIENCE_SECONDS
        problems = [Problem("", "", self._source_error)] if self._source_error else []
        stages = [stage for state in self._states() for revision in state.revisions for stage in revision.stages]
        for name, model in sorted(self._models.items(), key=lambda pair: _has_pipelines(pair[1])):
            named = dict.fromkeys(stage.pinned for stage in stages if stage.model == name and stage.pinned)
            self._reconcile_model(model, list(named), now, overdue)
        for name, model in self._models.items():
            problems += (Problem(name, version, error) for version, error in _problems_of(model))
        self._start_builds(now)
        models = {name: routing for name, model in self._models.items() if (routing := model.routing)}
        serving = {revision for routing in models.values() for revision, _ in routing.shares}
        opened = (model.versions[version] for model in self._models.values() for version in model.wanted)
        next_ = tuple(each for state in opened for each in (state.live, state.target) if each and each not in serving)
        busy = {name for name, model in self._models.items() if _is_busy(model)}
        starting = self.plan.starting and bool(busy - models.keys() if overdue else busy)
        self.plan = Plan(models, next_, tuple(problems), starting, bool(busy))
        self.workers.follow(self.plan, now)

    def _states(self) -> Iterator[VersionState]:
        return (state for model in self._models.values() for state in model.versions.values())

    def _reconcile_model(self, model: _Model, named: list[str], now: float, overdue: bool) -> None:
        files, policy, advanced = model.files, model.policy, set[str]()
        present = {*files.versions, *(v for v, state in model.versions.items() if v in files.arriving and state.good)}

        def status(version: str) -> Status:
            if version in files.arriving and version not in present:
                return Status.PENDING
            if version not in advanced:
                advanced.add(version)
                self._keep_fitting(model, model.versions[version], now)
                self._advance(model.versions[version], files.versions.get(version), now)
            return model.versions[version].status

        def status_for_traffic(version: str) -> Status:
            found, live = status(version), model.versions[version].live
            is_idle = policy and policy.weights and not policy.weights.get(version)
            takes_over = (model.shares or present & {*earlier}) and not (model.shares or earlier).get(version)
            if live and takes_over and not is_idle and (cause := self._why_breaking(live, is_routed=True)):
                model.unfit[version] = cause
                return Status.FAILED
            return found

        if any(not model.versions[version].live for version in model.shares):
            model.recorded, model.shares = self._last_routing(model), {}
        recorded = model.recorded
        if files.policy is None and not model.shares and (files.versions or files.arriving) and not overdue:
            return  # the policy has not lain still yet
        earlier = {r.version: share for r, share in recorded.shares if share} if recorded else {}
        model.unfit = {}
        model.shares, wanted = decide(policy, present, status_for_traffic, model.shares, earlier, overdue)
        model.wanted = wanted if files.policy else list(dict.fromkeys([*wanted, *model.wanted]))  # it is being written
        shadow = model.shadow or (recorded and recorded.shadow) or None
        if policy:
            shadow = Shadow(policy.shadow_version, policy.shadow_share) if policy.shadow_version else None
        model.shadow = shadow if shadow and model.shares and status(shadow.version) is Status.READY else None
        model.wanted += [shadow.version] if shadow and model.shares and shadow.version not in model.wanted else []
        known = {
            *files.versions,
            *files.arriving,
            *(version for version, state in model.versions.items() if state.good),
        }
        model.held = [version for version in named if version in known]
        model.wanted += [version for version in model.held if version not in model.wanted]
        for version in model.wanted:
            status(version)
        if routing := model.routing:
            model.recorded = None
            for revision, _ in routing.shares:
                model.versions[revision.version].good, model.versions[revision.version].is_reusable = revision, True
            served = model.served | {revision.version: revision for revision, _ in routing.shares}
            model.served = {version: revision for version, revision in served.items() if version in present}
        kept = {*model.wanted, *(revision.version for revision, _ in (model.recorded.shares if model.recorded else ()))}
        for version in model.versions.keys() - kept:
            del model.versions[version]

    def _last_routing(self, model: _Model) -> Routing:
        pairs = ((model.versions[version].good, share) for version, share in model.shares.items())
        return Routing(tuple((good, share) for good, share in pairs if good))

    def _advance(self, state: VersionState, files: VersionFiles | None, now: float) -> None:
        state.advance(files, now)
        pipeline = next((each for each in (state.target, state.live) if each and each.stages), None)
        may_serve, state.obstacle = self._stages_of(pipeline.stages) if pipeline else (True, None)
        if not (target := state.target) or (target.stages and not may_serve):
            return
        limit = time_limit(self._settings, target.archive.size)
        if self.workers.all_have(target):
            state.live = target
        elif self.workers.seconds_opening(target, now) > limit:
            error = f"opening it took more than {limit:g} s; raise --prepare-seconds to allow longer"
            state.refuse(target, Refusal(error))
        else:
            return
        state.advance(files, now)

    def _keep_fitting(self, model: _Model, state: VersionState, now: float) -> None:
        """A revision that would break a pipeline is refused, but only until the next pass."""
        new, old = state.built, state.live or (state.good if state.is_reusable else None)
        if new and old and new.ranks != old.ranks:
            is_routed = any(share for each, share in model.latest if each.version == new.version)
            if cause := self._why_breaking(new, is_routed):
                state.refusals[new.base_key] = Refusal(cause, math.nextafter(now, math.inf))

    def _why_breaking(self, new: Revision, is_routed: bool) -> str | None:
        """Why a pipeline that serves could not run on it, unless one that can is waiting to take over."""

        def why_not(pipeline: Revision, replaced: bool = True) -> str | None:
            versions = [
                [new]
                if replaced and stage.model == new.name and (stage.pinned == new.version if stage.pinned else is_routed)
                else _versions_for(stage, self._models.get(stage.model, _Model()).latest)
                for stage in pipeline.stages
            ]
            return why_unfit(pipeline.stages, [[each.ranks for each in own] for own in versions])

        for name, model in self._models.items():
            successor = model.versions[model.wanted[0]].target if model.wanted else None
            if successor and self.workers.all_have(successor) and not why_not(successor):
                continue
            for pipeline in (each for each, share in model.latest if share and each.stages):
                if (cause := why_not(pipeline)) and not why_not(pipeline, replaced=False):
                    return f"it would break version {pipeline.version} of the pipeline {name!r}, so it waits: {cause}"
        return None

    def _stages_of(self, stages: Sequence[PipelineStage]) -> tuple[bool, str | None]:
        """Whether a pipeline can run now and, unless it only has to wait, why not."""
        found = list[list[Revision]]()
        for number, stage in enumerate(stages, 1):
            if not (model := self._models.get(stage.model)):
                hint = did_you_mean(stage.model, self._models)
                return False, f"stage {number} names {stage.model!r}, and there is no such model{hint}"
            found.append(_versions_for(stage, model.routing.shares if model.routing else ()))
            if any(each.stages for each in found[-1]) or (not found[-1] and _has_pipelines(model)):
                return False, f"stage {number} names {stage.model!r}, which is a pipeline itself"
            if not found[-1] and not _is_busy(model):
                which = f"version {stage.pinned} of {stage.model!r}" if stage.pinned else repr(stage.model)
                is_there = not stage.pinned or stage.pinned in model.held
                return False, f"stage {number} names {which}, which {'does not serve' if is_there else 'is not there'}"
        if not all(found):
            return False, None
        unfit = why_unfit(stages, [[revision.ranks for revision in own] for own in found])
        return not unfit, unfit

    def _start_builds(self, now: float) -> None:
        """Those whose inputs have changed, or that nobody wants any more, are dropped."""
        steps = {
            (name, version): step
            for name, model in self._models.items()
            for version in model.wanted
            if version in model.versions and (step := model.versions[version].step)
        }
        self.builds = {key: own for key, own in self.builds.items() if key in steps and _goes_on(own.step, steps[key])}
        for (name, version), step in ((key, step) for key, step in steps.items() if key not in self.builds):
            model = self._models[name]
            is_urgent = bool(step.base) or _is_urgent(model, version, step)
            others = [build.started for build in self.builds.values() if not build.is_urgent]
            if is_urgent or not others or (len(others) < MOST_BUILDS and now - max(others) > PATIENCE_SECONDS):
                self.builds[name, version] = Build(name, version, step, _before(model, version), now, is_urgent)

    def why_no_room(self, build: Build) -> str | None:
        """By default the first model may outweigh the memory, as tables are mapped; no later one may crowd it out."""
        files, live = build.step.files, self._models[build.name].versions[build.version].live
        if build.step.base or files is None or (live and _has_archive(live, files)):
            return None
        loaded = {each.model_key: each for state in self._states() for each in (state.live, state.target) if each}
        held = sum(revision.weight_bytes for revision in loaded.values())
        needed, main = files.archive.size, self._models[build.name].main
        if self._settings.shards:  # most of the archive goes to them, and only an earlier version tells how much stays
            needed = main.weight_bytes if main else 0
        if (held or self._settings.max_model_bytes) and held + needed > self._room:
            return (
                f"{files.archive.key} needs {size(needed)} beside the {size(held)} that are loaded, "
                f"and there is room for {size(self._room)} in all: add memory, or raise --max-model-bytes"
            )
        return None


def _goes_on(running: Step, wanted: Step) -> bool:
    """Deltas that arrive while others are applied wait for the next step."""
    if running.base and wanted.base:
        return running.base.base_key == wanted.base.base_key
    return running.inputs == wanted.inputs


def _versions_for(stage: PipelineStage, shares: Sequence[tuple[Revision, float]]) -> list[Revision]:
    return [each for each, share in shares if (each.version == stage.pinned if stage.pinned else share)]


def _has_pipelines(model: _Model) -> bool:
    return any(files.is_pipeline for files in model.files.versions.values())


def _has_archive(revision: Revision, files: VersionFiles) -> bool:
    return revision.archive.stamp == files.archive.stamp


def _is_urgent(model: _Model, version: str, step: Step) -> bool:
    if not model.shares or not step.files:
        return False
    if live := model.versions[version].live:
        return _has_archive(live, step.files)
    is_older = by_number(version) < max(map(by_number, model.shares))
    return is_older or bool(model.policy and model.policy.names_versions)


def _before(model: _Model, version: str) -> Predecessors:
    state, main = model.versions[version], model.main
    is_unnamed = bool(model.policy and version not in model.policy.named)
    # A removal may roll back to a version that was held back, and never served.
    known = [*filter(None, [main]), *(model.served.values() if is_unnamed else ())]
    older = [each for each in known if by_number(each.version) <= by_number(version)]
    last = state.live or state.good or max(older, key=lambda each: by_number(each.version), default=None)
    if not main and model.wanted[0] != version:  # at a start, a canary is compared with the version that is built first
        main = next(iter(model.versions[model.wanted[0]].revisions), None)
    return Predecessors(last, main, is_unnamed)


def _is_busy(model: _Model) -> bool:
    files = model.files
    is_settling = not model.shares and bool(
        files.arriving - files.restless.keys() or (files.policy is None and files.versions)
    )
    return is_settling or any(model.versions[version].is_busy for version in model.wanted)


def _problems_of(model: _Model) -> Iterator[tuple[str, str]]:
    """Each with its version."""
    files, policy = model.files, model.policy
    if isinstance(files.policy, str):
        yield "", files.policy
    for version, key in files.restless.items():
        yield version, f"it waits while {key} keeps changing, since more files may follow: write that one elsewhere"
    yield from model.unfit.items()
    for version in model.wanted:
        yield from ((version, error) for error in model.versions[version].problems)
        if policy and version not in files.versions and version not in files.arriving:
            if version in policy.named:
                yield version, f"{POLICY} names it, but it is not there"
            elif not _is_busy(model):
                yield version, "its folder is gone, and it serves on until another version can"
    if policy and not model.wanted and files.versions.keys() == {policy.shadow_version}:
        yield str(policy.shadow_version), f"{POLICY} makes it a shadow, and no other version is there"
