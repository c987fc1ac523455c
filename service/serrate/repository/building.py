"""Builds a version's revision from its files, but for the deltas. Whatever is heavy runs under the preparing limits."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from serrate.compiler.fetching import Preparer, fetch
from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import Entry, write_entry
from serrate.core.config_files.model import ModelConfig, parse_model_config, parse_rules
from serrate.core.config_files.source import MEMBERS, SMALL_MEMBERS, ConfigSource, stored_source
from serrate.core.digests import code_digest, digest, file_digest
from serrate.core.host import usable_cpus
from serrate.core.profile import parse_profile
from serrate.core.rules import UnknownFeatures
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.engine.job import PrepareJob, explaining
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError, LoadError, SerrateError
from serrate.graph.pt2.container import content_digest, identify, open_zip, weights_digest
from serrate.graph.pt2.members import format_of, members_of
from serrate.repository import losses
from serrate.repository.changes import Interface, changes
from serrate.repository.item_sets import items_of, ranking_facts
from serrate.repository.layout import VersionFiles
from serrate.repository.mapping import map_config, map_items
from serrate.repository.pipelines import PipelineStage, parse_pipeline
from serrate.repository.revision import ArchiveFacts, ItemsFacts, Revision, RulesFacts
from serrate.repository.rules import (
    MOST_STRAY_BYTES,
    ArchivedRules,
    ChosenRules,
    ListedRules,
    choose_rules,
    refuse_stray,
)
from serrate.repository.sources import File, LocalFile, Source
from serrate.wire.arrow import require_arrow

MOST_PROFILE_BYTES = 64 << 20
_WRITE_RULES, _RULES_DIFFER = "serrate.repository.rules:write_rules", "serrate.repository.rules:differ"
_WRITE_ITEMS = "serrate.repository.items.files:write_items"


class Unwatched(SerrateError):
    """The rules name files that the listing does not cover. Its argument is all their names."""


class Predecessors(NamedTuple):
    """What a new revision is held to."""

    last: Revision | None = None
    """It may lose nothing that this has: the version's own last revision, or an older version's that has served."""
    main: Revision | None = None
    """Its changes are listed from this one, which has most of the traffic."""
    is_unnamed: bool = False
    """The policy does not ask for it, so with no `last` the version before it in the source stands in."""


def made_for(settings: Settings) -> str:
    facts = settings.table_dtype, settings.out_of_range, settings.unknown_features, bool(settings.shards)
    return digest(code_digest(settings.import_), settings.import_, *facts)


def prepare_job(archive: ArchiveFacts, config: ModelConfig, settings: Settings, code: str = "") -> PrepareJob:
    """`code` is needed only to prepare it."""
    threads = settings.threads or max(1, usable_cpus() - 1)  # the event loop needs a core too
    own = replace(config.over(settings), threads=threads)
    stores_features = bool(config.items and config.items.output is None)
    return PrepareJob(Path(archive.path), own, config.batching, archive.identity, code, stores_features, archive.size)


class Builder:
    """For one version, once. It blocks, and raises a `SerrateError`."""

    def __init__(
        self, source: Source, files: VersionFiles, cache: Cache, preparer: Preparer, is_stand_in: bool = False
    ) -> None:
        """A stand-in is only compared with, and never serves."""
        self._source, self._files, self._cache, self._preparer = source, files, cache, preparer
        self._settings, self._code = preparer.settings, code_digest(preparer.settings.import_)
        self._label, self._is_stand_in = source.label(files.archive.key), is_stand_in
        self._rules_place = source.place(str(PurePosixPath(files.archive.key).with_suffix(".toml")))

    def job(self) -> PrepareJob:
        """What preparing its archive takes, for a caller that wants only that."""
        archive, chosen = self._read_archive()
        config = parse_model_config(chosen.source, {}) if chosen.source else map_config(None)
        return self._job(archive, config)

    def build(self, name: str, version: str, before: Predecessors) -> Revision:
        last, earlier = before.last, None if before.last or not before.is_unnamed else self._files.earlier
        if self._files.is_pipeline:
            return self._pipeline(name, version, last.stages if last else self._stages_in(earlier))
        archive, rules = self._read_archive()
        earlier_rules = self._rules_in(earlier)
        if not (names := rules.named | (earlier_rules.named if earlier_rules else set())) <= self._files.named.keys():
            raise Unwatched(names)
        self._hold_to(last, rules, losses.declared_in(rules.file), None)  # before the slow part

        entry = self._write_rules(rules)
        job = self._job(archive, map_config(entry))
        summary = summary_of(prepared := self._prepare(job))
        facts = name, version, archive, prepared.ref, made_for(self._settings), summary.report.weight_bytes
        interface, unfused = Interface.of(version, Signature(), {}), summary.report.unfused_bytes
        bare = Revision(*facts, interface, profile=self._profile(), unfused_bytes=unfused)
        revision, signature = self._fitted(bare, rules, entry, job.settings)

        if earlier and earlier_rules:
            last = self._stand_in(revision, earlier, earlier_rules, job.settings)
        cut = losses.cut_vocabularies(last, revision, summary.signature) if last else ()
        self._hold_to(last, rules, revision.has.difference(cut), signature)
        if last:
            losses.require_whole_items(last, revision, rules.file, self._rules_place, has_served=not earlier)
        return replace(
            revision, changes=tuple(changes(before.main.interface, revision.interface) if before.main else ())
        )

    def _fitted(
        self, model: Revision, rules: ChosenRules, entry: RulesFacts | None, settings: Settings
    ) -> tuple[Revision, Signature]:
        """That prepared model, with this version's rules and items."""
        config, summary = map_config(entry), summary_of(self._cache.open(model.prepared))
        signature, fitted = config.apply(summary.signature, settings.out_of_range)
        file = config.items and config.items.file
        items = self._items(file, model, entry, settings) if entry and file else None
        ranked = items_of(config, signature, fitted, summary.padding, [items.entry] if items else [])
        has = losses.declared_in(rules.file) | losses.mapped_features(config.entries_for(signature))
        revision = replace(
            model,
            interface=Interface.of(model.version, signature, fitted),
            has=frozenset(has | {f"items.{column}" for column in (ranked.features if ranked else ())}),
            filled=losses.filled_tables(signature, fitted),
            drops=rules.file.drops,
            rules=entry,
            items=items,
            ranks=ranking_facts(ranked, signature, fitted),
        )
        return revision, signature

    def _rules_in(self, earlier: VersionFiles | None) -> ChosenRules | None:
        """Those that it stores count only on a disk, since they are not worth the download of an archive."""
        if earlier and not earlier.is_pipeline:
            builder = self._builder_of(earlier)
            with suppress(ConfigError, LoadError):
                return builder._read_archive()[1] if self._source.is_local else choose_rules(builder._beside(), None)
        return None

    def _stand_in(self, new: Revision, earlier: VersionFiles, rules: ChosenRules, settings: Settings) -> Revision:
        """For a server that does not know what has served: the earlier version's files, fitted to the new model."""
        builder, version = self._builder_of(earlier), PurePosixPath(earlier.archive.key).parent.name
        lenient = replace(settings, unknown_features=UnknownFeatures.IGNORE)
        with suppress(ConfigError, LoadError):
            return builder._fitted(replace(new, version=version), rules, builder._write_rules(rules), lenient)[0]
        has = losses.declared_in(rules.file) | losses.mapped_features(rules.file.features)
        return replace(new, version=version, has=frozenset(has))

    def _builder_of(self, earlier: VersionFiles) -> "Builder":
        return Builder(self._source, earlier, self._cache, self._preparer, is_stand_in=True)

    def _pipeline(self, name: str, version: str, earlier: Sequence[PipelineStage]) -> Revision:
        file = self._files.archive
        if error := self._files.error or (file.error and f"can't read {self._source.place(file.key)}: {file.error}"):
            raise LoadError(error)
        stages = parse_pipeline(data := self._fetch(file).read(), self._label, earlier)
        key = f"pipeline-{(content := digest(data))}"
        entry = self._cache.get(key, lambda folder: write_entry(folder, key, b"{}", [data]))
        facts = ArchiveFacts("", file.stamp, content, content, content, 1, file.size)
        interface = Interface.of(version, Signature(), {})
        return Revision(name, version, facts, entry.ref, made_for(self._settings), 0, interface, stages=stages)

    def _stages_in(self, earlier: VersionFiles | None) -> Sequence[PipelineStage]:
        with suppress(ConfigError, LoadError):
            if earlier and earlier.is_pipeline:
                return parse_pipeline(self._fetch(earlier.archive).read(), self._label)
        return ()

    def _job(self, archive: ArchiveFacts, config: ModelConfig) -> PrepareJob:
        job = prepare_job(archive, config, self._settings, self._code)
        with suppress(ConfigError):  # the warm-up says what is wrong with it
            if shipped := self._profile():
                return replace(job, magnitudes=parse_profile(*shipped).magnitudes or None)
        return job

    def _fetch(self, file: File) -> LocalFile:
        return self._source.fetch(file, self._preparer.cancelled)

    def _beside(self) -> ConfigSource | None:
        file = self._files.rules
        return ConfigSource(self._source.label(file.key), self._fetch(file).read()) if file else None

    def _read_archive(self) -> tuple[ArchiveFacts, ChosenRules]:
        files, source = self._files, self._source
        if files.error or files.archive.error:
            raise LoadError(files.error or f"can't load {source.place(files.archive.key)}: {files.archive.error}")
        choose_rules(beside := self._beside(), None)  # a mistake in it needs no download
        local, size = self._fetch(files.archive), files.archive.size
        with local.open(), explaining(local.place), open_zip(local.path) as (file, zipped):
            identity, format_ = identify(file, zipped).identity, format_of(zipped)
            toml = stored_source(self._label, members_of(zipped, SMALL_MEMBERS), with_files=False)
            content = content_digest(zipped, f"serrate/{MEMBERS}")
            digests = content_digest(zipped), weights_digest(zipped)
        for stray in (stray for stray in files.strays if stray.size <= MOST_STRAY_BYTES):
            refuse_stray(self._fetch(stray), self._rules_place, toml)
        archive = ArchiveFacts(str(local.path), files.archive.stamp, identity, *digests, format_, size)
        return archive, choose_rules(beside, ArchivedRules(toml, local.path, identity, content, size) if toml else None)

    def _write_rules(self, chosen: ChosenRules) -> RulesFacts | None:
        source, stored, overrides = chosen.source, chosen.stored, False
        rules: ListedRules | ArchivedRules
        if source and chosen.is_beside:
            named = {name: file for each in chosen.vocabularies for name, file in self._files.named[each]}
            fetched = {name: self._try_to_fetch(file) for name, file in sorted(named.items())}
            content = digest(source.toml, [(name, _digest_of(found)) for name, found in fetched.items()])
            rules, size = ListedRules(source.path, source.toml, files=fetched), sum(f.size for f in named.values())
            origin = f"from {source.path}"
            if stored and not self._is_stand_in:
                is_other = source.toml != stored.source.toml
                overrides = is_other or self._preparer.run(_RULES_DIFFER, rules, stored, size=size)
                relation = "in place of the different ones" if overrides else "the same as those"
                origin += f", {relation} stored in the archive"
        elif source and stored:
            rules, content, origin, size = stored, stored.content, "stored in the archive", stored.archive_size
        else:
            return None
        key = f"rules-{digest(content, self._code)}"
        entry = self._cache.get(key, lambda to: self._preparer.run(_WRITE_RULES, to, key, rules, size=size))
        return RulesFacts(entry.ref, content, str(source.path), origin, overrides)

    def _try_to_fetch(self, file: File) -> LocalFile | ConfigError:
        """A file that a pattern matches may be no feature's, so its fault waits until it is used."""
        try:
            with (local := self._fetch(file)).open():
                return local
        except ConfigError as error:
            return error

    def _prepare(self, job: PrepareJob) -> Entry:
        with (local := self._fetch(self._files.archive)).open():
            return fetch(job, self._cache, self._preparer, local.place)

    def _items(self, name: str, model: Revision, rules: RulesFacts, settings: Settings) -> ItemsFacts:
        require_arrow("[items]")
        if not (found := self._files.named[name]):
            raise ConfigError(f"can't read {self._label.parent / name}: there is no such file")
        content = _digest_of(local := self._fetch(file := found[0][1]))
        if model.items and model.items.content == content:  # a stand-in with the very same file
            return model.items
        # Another export with the same features lays its items out in the same way.
        features = summary_of(self._cache.open(model.prepared)).signature
        reading = settings.out_of_range, settings.unknown_features, self._is_stand_in
        key = f"items-{digest(content, features, rules.entry.key, *reading)}"
        arguments = key, local, (model.prepared, rules, replace(settings, api_key=())), self._is_stand_in
        entry = self._cache.get(key, lambda to: self._preparer.run(_WRITE_ITEMS, to, *arguments, size=file.size))
        return ItemsFacts(entry.ref, content, map_items(entry.ref).header.count)

    def _hold_to(
        self, last: Revision | None, rules: ChosenRules, has: Collection[str], signature: Signature | None
    ) -> None:
        """Without the signature, only the loss of all its rules or of all its items shows."""
        earlier: dict[str, Collection[str]] = {f"version {last.version} has had": last.has} if last else {}
        if rules.stored and rules.is_beside:
            with suppress(ConfigError):  # the file beside it may be there to mend them
                entries = parse_model_config(rules.stored.source, {}).entries_for(signature) if signature else {}
                had = losses.declared_in(parse_rules(rules.stored.source)) | losses.mapped_features(entries)
                earlier["the archive stores, and the rules file beside it replaces"] = had
        for since, parts in earlier.items():
            features = signature.features if signature else ()
            losses.require_no_loss(parts, has, features, rules.file.drops, since, self._rules_place)

    def _profile(self) -> tuple[str, bytes] | None:
        """It only helps the checks and the warm-up, so nothing that is wrong with it holds the version up."""
        if (file := self._files.profile) and file.size <= MOST_PROFILE_BYTES:
            with suppress(ConfigError, LoadError):
                return self._source.place(file.key), self._fetch(file).read()
        return None


def _digest_of(found: LocalFile | ConfigError) -> str:
    if isinstance(found, ConfigError):
        return str(found)
    with found.open() as file:
        return file_digest(file)
