"""A model's optional config file. It is read before the slow load, and fitted to the model after."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import msgspec

from serrate.core.config_files.entries import PLACEHOLDER, FeatureEntry, Misfit, check_together, keys_by_feature
from serrate.core.config_files.fitting import (
    F,
    check_length,
    differs_by_place,
    fit,
    id_counts,
    in_step,
    narrowed,
    within_fields,
)
from serrate.core.config_files.source import ConfigSource
from serrate.core.config_files.toml import did_you_mean, mistake, parse_toml
from serrate.core.config_files.vocabularies import read_vocabulary
from serrate.core.ranking import column_counts
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules, UnknownFeatures
from serrate.core.settings import Batching, Precision, Settings, TableDtype
from serrate.core.signature import DenseFeature, Signature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import ConfigError

Vocabularies: TypeAlias = dict[tuple[str, int | None], Vocabulary | ConfigError]
"""By file and base. A file that a pattern matches may be no feature's, so its mistake waits until it is used."""


class ItemsEntry(msgspec.Struct, frozen=True):
    key: str
    file: str | None = None
    """It counts from the archive's folder, and is never stored in the archive."""
    output: str | None = None
    """Of a next-item model: its column n is the item with id n."""
    attributes: tuple[str, ...] = ()
    """The file's columns that are there for filters."""


NO_ITEMS = ItemsEntry("")


class File(msgspec.Struct):
    batching: Batching = Batching.AUTO
    table_dtype: TableDtype | None = None
    precision: Precision | None = None
    unknown_features: UnknownFeatures | None = None
    features: dict[str, FeatureEntry] = {}
    items: ItemsEntry = NO_ITEMS
    drops: tuple[str, ...] = ()
    """What the version is meant to lack, although the one before it has it."""


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    batching: Batching = Batching.AUTO
    entries: dict[str, FeatureEntry] = field(default_factory=dict)
    vocabularies: Vocabularies = field(default_factory=dict)
    table_dtype: TableDtype | None = None
    precision: Precision | None = None
    unknown_features: UnknownFeatures | None = None
    items: ItemsEntry | None = None

    def over(self, settings: Settings) -> Settings:
        """The server's settings, with those that the file gives for this model."""
        if settings.shards and self.table_dtype not in (None, TableDtype.EXACT):
            raise mistake(self.path, ("table_dtype",), "shards hold tables as exported: leave it out, or --shards")
        table_dtype, precision = self.table_dtype or settings.table_dtype, self.precision or settings.precision
        unknown = self.unknown_features or settings.unknown_features
        return replace(settings, table_dtype=table_dtype, precision=precision, unknown_features=unknown)

    def entries_for(self, signature: Signature) -> dict[str, FeatureEntry]:
        """By feature name, with patterns matched and each vocabulary's file named in full."""
        entries = {name: self.entries[key] for name, key in keys_by_feature(self.entries, signature, self.path).items()}
        for name, entry in entries.items():
            if entry.vocabulary is not None:
                entries[name] = msgspec.structs.replace(entry, vocabulary=entry.vocabulary.replace(PLACEHOLDER, name))
        return entries

    def item_key(self, signature: Signature) -> str | None:
        """The name of the feature that stored items are found by."""
        if self.items is None:
            return None
        if (key := signature.stored_as(self.items.key)) is None:
            raise mistake(
                self.path, ("items", "key"), f"no such feature{did_you_mean(self.items.key, signature.features)}"
            )
        if (output := self.items.output) is not None:
            if output not in (columns := column_counts(signature)):
                has = ", ".join(map(repr, columns)) or "none"
                raise mistake(
                    self.path, ("items", "output"), f"name an output of shape (rows, items); the model has {has}"
                )
            if "int" not in key.dtype:
                raise mistake(self.path, ("items", "key"), f"{key.name!r} must be a feature of integer ids")
            if self.items.file is None and self.entries_for(signature).get(key.name, FeatureEntry()).hash:
                raise mistake(self.path, ("items", "file"), f"{key.name!r} is hashed, so only a file can list its keys")
        elif "int" not in key.dtype or (isinstance(key, DenseFeature) and (key.shape not in ((), (1,)) or key.width)):
            hint = "; if an output has a column for each item, name it as `output`" if column_counts(signature) else ""
            raise mistake(
                self.path, ("items", "key"), f"{key.name!r} must be a feature with one integer id in a row{hint}"
            )
        return key.name

    def apply(self, signature: Signature, out_of_range: OutOfRange = OutOfRange.REJECT) -> tuple[Signature, Rules]:
        """The signature as `ids` rules and shared tables' fields narrow it, and the rules, which fit that one.

        `out_of_range` goes to each feature that can follow it and has no policy of its own.
        """
        keys, entries = keys_by_feature(self.entries, signature, self.path), self.entries_for(signature)
        rules: dict[str, FeatureRules] = {}
        self.item_key(signature)

        def vocabulary(name: str | None, base: int | None) -> Vocabulary | None:
            absent = ConfigError(f"can't read {self.path.parent / (name or '')}: there is no such file")
            if isinstance(found := None if name is None else self.vocabularies.get((name, base), absent), ConfigError):
                raise Misfit("vocabulary", str(found))
            return found

        @contextmanager
        def blaming(name: str) -> Iterator[None]:
            try:
                yield
            except Misfit as error:
                key = keys.get(name, name)
                which = "" if signature.stored_as(key) else f"for {name!r}: "
                raise mistake(self.path, ("features", key, error.args[0]), which + error.args[1]) from None

        def fitted(feature: F) -> F:
            name, entry = feature.name, entries.get(feature.name, FeatureEntry())
            with blaming(name):
                counts = None if entry.ids is None else id_counts(entry.ids, feature)
                if counts is not None:
                    feature = narrowed(feature, counts)
                elif (entry.out_of_range or out_of_range) is OutOfRange.REJECT and not entry.maps_ids:
                    feature = within_fields(feature)  # they are inferred, so they may refuse an id but never change one
                words = vocabulary(entry.vocabulary, entry.base)
                rules[name] = replace(fit(entry, words, feature, out_of_range), ids=counts)
                if entry.length_of is not None:
                    check_length(entry.length_of, feature, signature, entries)
            return feature

        sparse, dense = tuple(fitted(f) for f in signature.sparse), tuple(fitted(f) for f in signature.dense)
        for feature in dense:
            with blaming(feature.name):
                rules[feature.name] = in_step(feature, rules, signature, entries)
        # A rule for each place in the example's list holds the feature to that width, and those that are tied to it.
        held = {f.width.symbol for f in dense if f.width and differs_by_place(f, rules[f.name], f.period)}
        dense = tuple(replace(f, width=None) if f.width and f.width.symbol in held else f for f in dense)
        return replace(signature, sparse=sparse, dense=dense), {n: own for n, own in rules.items() if own != NO_RULES}


def parse_rules(source: ConfigSource) -> File:
    file = parse_toml(source.toml, source.path, File)
    for name, entry in file.features.items():
        try:
            check_together(entry)
        except Misfit as error:
            raise mistake(source.path, ("features", name, error.args[0]), error.args[1]) from None
    if file.items is not NO_ITEMS and file.items.file is None and (file.items.output is None or file.items.attributes):
        cause = "attributes are columns of a file" if file.items.attributes else "this key is required without `output`"
        raise mistake(source.path, ("items", "file"), cause)
    for name in file.drops:
        if not re.fullmatch(r"rules|items|last_items|old_deltas|(features|items)\..+", name):
            expected = '"rules", "items", "last_items", "old_deltas", "features.NAME" or "items.COLUMN"'
            raise mistake(source.path, ("drops",), f"expected {expected}; found {name!r:.80}")
    return file


def parse_model_config(source: ConfigSource, vocabularies: Vocabularies | None = None) -> ModelConfig:
    """Unless it is given the vocabularies, it reads them too."""
    file = parse_rules(source)
    vocabularies = read_vocabularies(source, file) if vocabularies is None else vocabularies
    model_wide = file.table_dtype, file.precision, file.unknown_features, None if file.items is NO_ITEMS else file.items
    return ModelConfig(source.path, file.batching, file.features, vocabularies, *model_wide)


def read_vocabularies(source: ConfigSource, file: File) -> Vocabularies:
    vocabularies: Vocabularies = {}
    for spelled, base in {(entry.vocabulary, entry.base) for entry in file.features.values()}:
        if spelled is None:
            continue
        for name in source.matching(as_glob(spelled)) if PLACEHOLDER in spelled else [spelled]:
            try:
                vocabularies[name, base] = read_vocabulary(source, name, base)
            except ConfigError as error:
                vocabularies[name, base] = ConfigError(str(error))
    return vocabularies


def as_glob(name: str) -> str:
    """Of a file's name as the rules spell it."""
    return "*".join(map(glob.escape, name.split(PLACEHOLDER)))
