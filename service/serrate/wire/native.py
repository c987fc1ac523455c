"""The fast reader, in C++. It takes the common spellings and explains nothing: the general reader gets the rest."""

import re

from serrate import extension
from serrate.dense import NO_DENSE, DenseBlocks, layout_of
from serrate.errors import RequestError, TooLarge
from serrate.rows import Array, Rows
from serrate.rules import NO_RULES, FeatureRules, RuleUses
from serrate.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.wire.assemble import NO_PATHS, Assembler
from serrate.wire.bounds import ANY_ID, dtype_range, id_range, max_length, overlap, ranges_of
from serrate.wire.convert import UNKNOWN_WORD, Converter
from serrate.wire.numbers import nowhere
from serrate.wire.request import Encoding, Request

SURROGATE = re.compile("[\ud800-\udfff]")  # a name that holds one has no UTF-8


class NativeReader:
    def __init__(self, signature: Signature, assembler: Assembler) -> None:
        self._assembler, self._dense = assembler, signature.dense
        self._names = [feature.name for feature in signature.sparse] + [feature.name for feature in signature.dense]
        self._outputs = [output.name for output in signature.outputs]
        self._as_read = {f.name for f in signature.dense if f.dtype == "float32" and f.name not in assembler.rules}
        # Words and gaps never get this far, so this converter counts nothing and threads may share it.
        self._converter = Converter(assembler.rules, assembler.admit_defaults)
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
        names = [*signature.features, *(output.name for output in signature.outputs)]
        return not (
            extension.MISSING
            or SURROGATE.search("".join(names))
            or any(own.takes_words or own.length_of for own in rules.values())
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
        values, weights, lengths, features, index, dense, shared, outputs, packed, unsigned, settled = parsed
        rows = Rows(
            values, weights, lengths, features, index, DenseBlocks(dense, self._layout) if settled else NO_DENSE
        )
        if shared:
            rows.shared = frozenset([self._names[at] for at in shared])
        uses: RuleUses = {}
        try:
            if not settled:
                flat = list(map(self._converted, self._dense, dense))
                self._assembler.assemble(rows, flat, NO_PATHS, uses, unsigned)
            elif len(values) * len(index) > self._assembler.limits.max_ids:
                self._assembler.admit_ids(rows.lookups(self._assembler.signature))
        except TooLarge:
            raise
        except RequestError:
            return None
        names = self._assembler.pick_outputs([self._outputs[at] for at in outputs]) if outputs else None
        return Request(rows, names, packed, uses)

    def _converted(self, feature: DenseFeature, values: Array) -> Array:
        return values if feature.name in self._as_read else self._converter.dense(values, feature, nowhere)


def _lengths(feature: SparseFeature, rules: FeatureRules) -> tuple[int, int]:
    return feature.min_length, min(most for most in (max_length(feature), rules.max_length, 2**62) if most is not None)


def _columns(feature: DenseFeature) -> list[IdRange]:
    held = dtype_range(feature.dtype)
    plain = ANY_ID if feature.array_dtype.kind == "f" else overlap(held, ANY_ID)
    return [overlap(overlap(ids, held), ANY_ID) if ids else plain for ids in ranges_of(feature)]
