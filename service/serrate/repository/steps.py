"""Takes the steps that make a revision: for the reconciler, or all at once for a caller that loads one archive."""

import logging
import math
from pathlib import Path

from serrate.compiler.fetching import Preparer
from serrate.core.cache.cache import Cache, cache_dir_of
from serrate.core.config_files.toml import read_bytes
from serrate.core.processes.jobs import Cancelled, Killed
from serrate.core.settings import Settings
from serrate.engine.job import PrepareJob
from serrate.errors import ConfigError, LoadError, SerrateError
from serrate.repository.applying import Applier
from serrate.repository.building import Builder, Predecessors, Unwatched
from serrate.repository.layout import ModelFiles, VersionFiles, is_version, scan
from serrate.repository.pipelines import PipelineStage, parse_pipeline
from serrate.repository.policy import Policy, Status, decide
from serrate.repository.reconciler import Build
from serrate.repository.revision import Revision
from serrate.repository.sources import Changed, Source, SourceError
from serrate.repository.sources.disk import DiskSource
from serrate.repository.versions import RETRY_SECONDS, Outcome

log = logging.getLogger(__name__)

SOURCE_RETRY_SECONDS = 5.0


def take_step(build: Build, source: Source, cache: Cache, preparer: Preparer) -> Outcome:
    """Blocks. Raises `Unwatched`, `Changed` and `Cancelled`, none of which says anything about the version."""
    step, files = build.step, build.step.files
    try:
        if step.base:
            applier = Applier(source, step.base, cache, preparer)
            revision, broken, skipped = applier.finish(
                files.deltas if files else None, build.before.last, step.only_add
            )
            retry = SOURCE_RETRY_SECONDS if applier.lacked_source else RETRY_SECONDS if broken else math.inf
            return Outcome(revision, (*filter(None, [broken]), *skipped), False, retry)
        assert files
        return Outcome(Builder(source, files, cache, preparer).build(build.name, build.version, build.before))
    except (Unwatched, Changed, Cancelled):
        raise
    except SourceError as error:
        return Outcome(None, (str(error),), retry_seconds=SOURCE_RETRY_SECONDS)
    except Exception as error:  # whatever a new version does, the old ones go on serving
        cause = str(error) if isinstance(error, SerrateError) else f"can't load it: {error!r:.200}"
        return Outcome(None, (cause,), isinstance(error, Killed), RETRY_SECONDS)


def build_here(archive: Path, settings: Settings, cache: Cache, lenient: bool = False) -> Revision:
    """In the caller's thread, from the files as they are. A broken delta is an error, or with `lenient` a warning."""
    source, preparer, watched = DiskSource(archive, is_archive=True), Preparer(settings, in_process=True), set[str]()
    while True:
        name, files = _files_of(source, watched)
        try:
            base = Builder(source, files, cache, preparer).build(name, "1", Predecessors())
            break
        except Unwatched as error:
            watched |= error.args[0]
    revision, broken, skipped = Applier(source, base, cache, preparer).finish(files.deltas, None, only_add=False)
    if broken and not lenient:
        raise LoadError(broken)
    for problem in filter(None, (broken, *skipped)):
        log.warning("%s", problem)
    return revision


def job_of(archive: Path, settings: Settings) -> PrepareJob:
    """What preparing an archive takes, under its rules. Nothing is prepared."""
    source = DiskSource(archive, is_archive=True)
    cache, preparer = Cache(cache_dir_of(settings)), Preparer(settings, in_process=True)
    return Builder(source, _files_of(source, set())[1], cache, preparer).job()


def _files_of(source: Source, watched: set[str]) -> tuple[str, VersionFiles]:
    (name,) = scan(source, {})
    return name, scan(source, {(name, "1"): watched})[name].versions["1"]


def stage_archives(pipeline: Path) -> list[tuple[PipelineStage, Path]]:
    """Each stage of a pipeline's file, with the archive in its repository that a server would use most."""
    folder = pipeline.absolute().parent
    root = folder.parents[1] if is_version(folder.name) else folder.parent
    stages, found = parse_pipeline(read_bytes(pipeline), pipeline), []
    listing = scan(DiskSource(root), {})
    for number, stage in enumerate(stages, 1):
        model = listing.get(stage.model, ModelFiles())
        if not isinstance(model.policy, Policy):
            raise ConfigError(model.policy)
        shares = decide(model.policy, model.versions, lambda _: Status.READY, {}, {}).shares
        files = model.versions.get(stage.pinned or max(shares, key=shares.__getitem__, default=""))
        if files is None or files.is_pipeline:
            which = f"version {stage.pinned} of {stage.model!r}" if stage.pinned else repr(stage.model)
            raise LoadError(f"{pipeline}: stage {number} names {which}, and {root} has no archive of that")
        found.append((stage, root / files.archive.key))
    return found
