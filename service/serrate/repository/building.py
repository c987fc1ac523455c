"""Builds a version's revision from its files, but for the deltas. Whatever is heavy runs under the preparing limits."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from serrate.compiler.fetching import Preparer, fetch
from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import Entry, write_entry
from serrate.core.config_files.model import NO_ITEMS, ModelConfig, parse_model_config, parse_rules
from serrate.core.config_files.source import MEMBERS, SMALL_MEMBERS, ConfigSource, stored_source
from serrate.core.digests import code_digest, digest, file_digest
from serrate.core.host import usable_cpus
from serrate.core.profile import parse_profile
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
from serrate.repository.pipelines import parse_pipeline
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

    def __init__(self, source: Source, files: VersionFiles, cache: Cache, preparer: Preparer) -> None:
        self._source, self._files, self._cache, self._preparer = source, files, cache, preparer
        self._settings, self._code = preparer.settings, code_digest(preparer.settings.import_)
        self._label = source.label(files.archive.key)
        self._rules_key = str(PurePosixPath(files.archive.key).with_suffix(".toml"))

    def job(self) -> PrepareJob:
        """What preparing its archive takes, for a caller that wants only that."""
        archive, _, chosen = self._read_archive()
        config = parse_model_config(chosen.source, {}) if chosen.source else map_config(None)
        return self._job(archive, config)

    def build(self, name: str, version: str, before: Predecessors) -> Revision:
        if self._files.is_pipeline:
            return self._pipeline(name, version)
        archive, stored, chosen = self._read_archive()
        names = {entry.vocabulary for entry in chosen.file.features.values() if chosen.is_beside}
        names = {*names, None if chosen.file.items is NO_ITEMS else chosen.file.items.file} - {None}
        if not names <= self._files.named.keys():
            raise Unwatched(names)
        self._hold_to(before, stored, chosen, losses.declared_in(chosen.file), None)  # before the slow part

        rules = self._rules(archive, stored, chosen)
        config = map_config(rules)
        job = self._job(archive, config)
        prepared = self._prepare(job)
        summary = summary_of(prepared)
        signature, fitted = config.apply(summary.signature, job.settings.out_of_range)
        file = config.items and config.items.file
        items = self._items(file, prepared, rules, job) if rules and file else None
        ranked = items_of(config, signature, fitted, summary.padding, [items.entry] if items else [])

        has = losses.declared_in(chosen.file) | losses.mapped_features(config.entries_for(signature))
        has |= {f"items.{column}" for column in ranked.features} if ranked else set()
        cut = losses.cut_vocabularies(before.last, config, summary.signature) if before.last else ()
        self._hold_to(before, stored, chosen, has.difference(cut), signature)
        if before.last and items and ranked:
            losses.require_same_kinds(before.last, ranked, chosen.file, self._source.place(self._rules_key))

        interface = Interface.of(version, signature, fitted)
        return Revision(
            *(name, version, archive, prepared.ref, made_for(self._settings), summary.report.weight_bytes, interface),
            has=frozenset(has),
            drops=chosen.file.drops,
            rules=rules,
            items=items,
            changes=tuple(changes(before.main.interface, interface)) if before.main else (),
            profile=self._profile(),
            ranks=ranking_facts(ranked, signature, fitted),
        )

    def _pipeline(self, name: str, version: str) -> Revision:
        file = self._files.archive
        if error := self._files.error or (file.error and f"can't read {self._source.place(file.key)}: {file.error}"):
            raise LoadError(error)
        stages = parse_pipeline(data := self._fetch(file).read(), self._label)
        key = f"pipeline-{(content := digest(data))}"
        entry = self._cache.get(key, lambda folder: write_entry(folder, key, b"{}", [data]))
        facts, interface = (
            ArchiveFacts("", file.stamp, content, content, content, 1, file.size),
            Interface.of(version, Signature(), {}),
        )
        return Revision(name, version, facts, entry.ref, made_for(self._settings), 0, interface, stages=stages)

    def _job(self, archive: ArchiveFacts, config: ModelConfig) -> PrepareJob:
        job = prepare_job(archive, config, self._settings, self._code)
        with suppress(ConfigError):  # the warm-up says what is wrong with it
            if shipped := self._profile():
                return replace(job, magnitudes=parse_profile(*shipped).magnitudes or None)
        return job

    def _fetch(self, file: File) -> LocalFile:
        return self._source.fetch(file, self._preparer.cancelled)

    def _read_archive(self) -> tuple[ArchiveFacts, ConfigSource | None, ChosenRules]:
        """With the rules that are stored in it, and those that count."""
        files, source = self._files, self._source
        if files.error or files.archive.error:
            raise LoadError(files.error or f"can't load {source.place(files.archive.key)}: {files.archive.error}")
        beside = files.rules and ConfigSource(source.label(files.rules.key), self._fetch(files.rules).read())
        choose_rules(beside, None)  # a mistake in it needs no download
        local = self._fetch(files.archive)
        with local.open(), explaining(local.place), open_zip(local.path) as (file, zipped):
            identity, format_ = identify(file, zipped).identity, format_of(zipped)
            stored = stored_source(self._label, members_of(zipped, SMALL_MEMBERS), with_files=False)
            self._stored_rules = content_digest(zipped, f"serrate/{MEMBERS}")
            digests = content_digest(zipped), weights_digest(zipped)
        for stray in (stray for stray in files.strays if stray.size <= MOST_STRAY_BYTES):
            refuse_stray(self._fetch(stray), source.place(self._rules_key), stored)
        archive = ArchiveFacts(str(local.path), files.archive.stamp, identity, *digests, format_, files.archive.size)
        return archive, stored, choose_rules(beside, stored)

    def _rules(self, archive: ArchiveFacts, stored: ConfigSource | None, chosen: ChosenRules) -> RulesFacts | None:
        if (source := chosen.source) is None:
            return None
        rules: ListedRules | ArchivedRules = ArchivedRules(Path(archive.path), archive.identity, self._label)
        content, origin, overrides, size = self._stored_rules, "stored in the archive", False, archive.size
        if chosen.is_beside:
            spelled = {entry.vocabulary for entry in chosen.file.features.values()}
            named = {name: file for each in spelled if each is not None for name, file in self._files.named[each]}
            fetched = {name: self._try_to_fetch(file) for name, file in sorted(named.items())}
            content = digest(source.toml, [(name, _digest_of(found)) for name, found in fetched.items()])
            listed, size = ListedRules(source.path, source.toml, files=fetched), sum(f.size for f in named.values())
            origin = f"from {source.path}"
            if stored:
                overrides = source.toml != stored.toml or self._preparer.run(_RULES_DIFFER, listed, rules, size=size)
                relation = "in place of the different ones" if overrides else "the same as those"
                origin += f", {relation} stored in the archive"
            rules = listed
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

    def _items(self, name: str, prepared: Entry, rules: RulesFacts, job: PrepareJob) -> ItemsFacts:
        require_arrow("[items]")
        if not (found := self._files.named[name]):
            raise ConfigError(f"can't read {self._label.parent / name}: there is no such file")
        local, settings = self._fetch(file := found[0][1]), replace(job.settings, api_key=())
        content = _digest_of(local)
        # Another export with the same features lays its items out in the same way.
        features = summary_of(prepared).signature
        key = f"items-{digest(content, features, rules.entry.key, settings.out_of_range, settings.unknown_features)}"
        arguments = key, local, prepared.ref, rules, settings
        entry = self._cache.get(key, lambda to: self._preparer.run(_WRITE_ITEMS, to, *arguments, size=file.size))
        return ItemsFacts(entry.ref, content, map_items(entry.ref).header.count, file.modified)

    def _hold_to(
        self,
        before: Predecessors,
        stored: ConfigSource | None,
        chosen: ChosenRules,
        has: Collection[str],
        signature: Signature | None,
    ) -> None:
        """Without the signature, only the loss of all its rules or of all its items shows."""
        earlier: dict[str, Collection[str]] = {}
        if last := before.last:
            earlier[f"version {last.version} has had"] = last.has
        elif before.is_unnamed and not chosen.source and (file := self._files.earlier_rules):
            with suppress(ConfigError):
                rules = parse_rules(ConfigSource(Path(file.key), self._fetch(file).read()))
                earlier[f"{self._source.place(file.key)} has"] = losses.declared_in(rules)
        if stored and chosen.is_beside:
            with suppress(ConfigError):  # the file beside it may be there to mend them
                entries = parse_model_config(stored, {}).entries_for(signature) if signature else {}
                had = losses.declared_in(parse_rules(stored)) | losses.mapped_features(entries)
                earlier["the archive stores, and the rules file beside it replaces"] = had
        for since, parts in earlier.items():
            features, path = signature.features if signature else (), self._source.place(self._rules_key)
            losses.require_no_loss(parts, has, features, chosen.file.drops, since, path)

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
