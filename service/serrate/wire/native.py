"""The fast reader, in C++. It takes the common spellings and explains nothing: the general reader gets the rest."""

import re

from serrate.core import extension
from serrate.core.bounds import ANY_ID, Bounds, Feature, dtype_range, id_range, max_length, overlap, ranges_of
from serrate.core.dense import NO_DENSE, DenseBlocks, layout_of
from serrate.core.rows import Array, Rows
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.errors import RequestError, TooLarge
from serrate.wire.assemble import NO_PATHS, Assembler
from serrate.wire.convert import plain_ids, within_limits
from serrate.wire.numbers import nowhere, to_dense
from serrate.wire.padded import takes_lists
from serrate.wire.repair import fallbacks
from serrate.wire.request import Encoding, Request
from serrate.wire.words import UNKNOWN_WORD, hash_ranges

SURROGATE = re.compile("[\ud800-\udfff]")  # a name that holds one has no UTF-8
# In the order of `words.h`.
SPELLINGS = (None, 16, 10, "sha256", "murmur3", "murmur3_unsigned", "xxh64")
POLICIES = (OutOfRange.REJECT, OutOfRange.MODULO, OutOfRange.DROP, OutOfRange.FALLBACK)


class NativeReader:
    def __init__(self, signature: Signature, assembler: Assembler, known: set[str] | None = None) -> None:
        """With `known`, features that have none of those names are ignored."""
        self._assembler, self._dense = assembler, signature.dense
        features: list[Feature] = [*signature.sparse, *signature.dense]
        self._names = [feature.name for feature in features]
        self._outputs = [output.name for output in signature.outputs]
        reader = extension.native.Reader(
            [(feature.name, feature.weighted) for feature in signature.sparse],
            [(feature.name, feature.shape, feature.dtype) for feature in signature.dense],
            self._outputs,
            assembler.most_rows,
            min(assembler.limits.max_ids, 2**62),
        )
        self._parse = reader.read
        self._layout = layout = layout_of([(feature.shape, feature.array_dtype) for feature in signature.dense])
        rules = [assembler.rules.get(name, NO_RULES) for name in self._names]
        for at, (feature, own) in enumerate(zip(features, rules, strict=True)):
            if own.takes_words or own.base:
                table = None if own.vocabulary is None else own.vocabulary.table
                reader.take_words(at, _spelling(own), POLICIES.index(own.out_of_range), table, _words(feature, own))
            if own.default and isinstance(feature, DenseFeature) and not takes_lists(feature, own):
                reader.fill_gaps(at, own.default)
        reader.count_as([_use_keys(name, own) for name, own in zip(self._names, rules, strict=True)])
        if known is not None:
            reader.ignore_all_but(known)
        rounds = any(feature.dtype == "bfloat16" for feature in signature.dense)
        if not (signature.free_widths or rounds) and all(own.min is own.max is None for own in rules):
            reader.settle_within(
                [(max(least, UNKNOWN_WORD + 1), most) for least, most in map(id_range, signature.sparse)],
                list(map(_lengths, signature.sparse, rules)),
                list(map(_columns, signature.dense)),
                [(own, layout.places[own[0]][1] is not None) for own in layout.members],
                min(assembler.most_cells, 2**62),
            )

    @staticmethod
    def suits(assembler: Assembler) -> bool:
        signature, rules = assembler.signature, assembler.rules
        names = [*signature.features, *(o.name for o in signature.outputs), *(f.kjt or "" for f in signature.sparse)]
        return not (
            extension.MISSING
            or SURROGATE.search("".join(names))
            or any(own.length_of for own in rules.values())
            or any(signature.features[name].dtype == "uint64" for name in rules)
            # A dense list of the feature's own shape needs no padding, but it may have to be cut.
            or any(rules.get(feature.name, NO_RULES).max_length for feature in signature.dense)
            # It measures no depth, so all that it takes must be within the limit.
            or assembler.limits.max_depth < max([6, *(3 + len(feature.shape) for feature in signature.dense)])
        )

    def read(self, body: bytes, encoding: Encoding) -> Request | None:
        """None where the body needs the general reader, if only for its error. Raises only `TooLarge`."""
        parsed = self._parse(body, encoding is Encoding.JSON)
        if parsed is None:
            return None
        values, weights, lengths, features, index, dense, shared, outputs, packed, unsigned, settled = parsed[:11]
        uses, had_unknown, top_k, rank_by = parsed[11:]
        rows = Rows(
            values, weights, lengths, features, index, DenseBlocks(dense, self._layout) if settled else NO_DENSE
        )
        if shared:
            rows.shared = frozenset([self._names[at] for at in shared])
        try:
            if not settled:
                flat = list(map(self._converted, self._dense, dense))
                self._assembler.assemble(rows, flat, NO_PATHS, uses, unsigned)
            elif len(values) * len(index) > self._assembler.limits.max_ids:
                self._assembler.admit_ids(rows.lookups(self._assembler.signature))
            names = self._assembler.pick_outputs([self._outputs[at] for at in outputs]) if outputs else None
            request = Request(rows, names, packed, uses, had_unknown=had_unknown)
            if top_k or rank_by is not None:
                by = None if rank_by is None else self._outputs[rank_by]
                request.ranking = self._assembler.pick_ranking(top_k or None, by, names)
        except TooLarge:
            raise
        except RequestError:
            return None
        return request

    def _converted(self, feature: DenseFeature, values: Array) -> Array:
        """Words are ids by now, and gaps are filled."""
        rules = self._assembler.rules.get(feature.name, NO_RULES)
        if rules.vocabulary is not None:
            return values  # they stay int64 until their range is checked
        if "int" in feature.dtype and not (rules.takes_words or rules.base):
            values = plain_ids(values, feature, rules, nowhere)
        values = values if feature.dtype == "float32" else to_dense(values, feature, nowhere)
        return within_limits(values, feature, rules, nowhere)


def _spelling(rules: FeatureRules) -> int:
    return SPELLINGS.index(rules.hash or rules.base)


def _use_keys(name: str, rules: FeatureRules) -> list[tuple[str, str]]:
    return [(name, rule) for rule in ("hash" if rules.hash else "vocabulary", rules.out_of_range.value, "default")]


def _words(feature: Feature, rules: FeatureRules) -> list[tuple[int, int, int, int, int, bool]]:
    if rules.hash:
        return [(0, 0, ids.min, (ids.max - ids.min + 1) % 2**64, 0, True) for ids in hash_ranges(feature)]
    own = Bounds(feature)
    columns = own.mins, own.maxs, own.floors, own.sizes, fallbacks(own, rules), own.is_id
    return list(zip(*(column.ravel().tolist() for column in columns), strict=True))


def _lengths(feature: SparseFeature, rules: FeatureRules) -> tuple[int, int]:
    return feature.min_length, min(most for most in (max_length(feature), rules.max_length, 2**62) if most is not None)


def _columns(feature: DenseFeature) -> list[IdRange]:
    held = dtype_range(feature.dtype)
    plain = ANY_ID if feature.array_dtype.kind == "f" else overlap(held, ANY_ID)
    return [overlap(overlap(ids, held), ANY_ID) if ids else plain for ids in ranges_of(feature)]
