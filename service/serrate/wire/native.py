"""The fastest reader, in C++. Like the strict one, it takes the common spellings and explains nothing."""

from serrate import extension
from serrate.errors import RequestError
from serrate.rows import Array, Rows
from serrate.rules import RuleUses
from serrate.signature import DenseFeature, Signature
from serrate.wire.assemble import NO_PATHS, Assembler
from serrate.wire.convert import Converter
from serrate.wire.numbers import nowhere
from serrate.wire.request import Encoding, Request


class NativeReader:
    def __init__(self, signature: Signature, assembler: Assembler) -> None:
        self._assembler, self._dense = assembler, signature.dense
        self._names = [feature.name for feature in signature.sparse] + [feature.name for feature in signature.dense]
        self._outputs = [output.name for output in signature.outputs]
        self._as_read = {f.name for f in signature.dense if f.dtype == "float32" and f.name not in assembler.rules}
        # Words and gaps never get this far, so this converter counts nothing and threads may share it.
        self._converter = Converter(assembler.rules, assembler.admit_defaults)
        self._parse = extension.native.Reader(
            [(feature.name, feature.weighted) for feature in signature.sparse],
            [(feature.name, feature.shape, feature.dtype) for feature in signature.dense],
            self._outputs,
            assembler.most_rows,
        ).read

    @staticmethod
    def suits(signature: Signature) -> bool:
        return not extension.MISSING and all(feature.dtype != "bool" for feature in signature.dense)

    def read(self, body: bytes, encoding: Encoding) -> Request | None:
        """None where the body needs another reader, if only for its error."""
        parsed = self._parse(body, encoding is Encoding.JSON)
        if parsed is None:
            return None
        values, weights, lengths, features, index, dense, shared, outputs, packed, unsigned = parsed
        rows = Rows(values, weights, lengths, features, index, dense)
        if shared:
            rows.shared = frozenset([self._names[at] for at in shared])
        uses: RuleUses = {}
        try:
            if len(self._as_read) < len(dense):
                rows.dense = tuple(map(self._converted, self._dense, dense))
            self._assembler.assemble(rows, NO_PATHS, uses, values < 0 if unsigned else None)
        except RequestError:
            return None
        names = self._assembler.pick_outputs([self._outputs[at] for at in outputs]) if outputs else None
        return Request(rows, names, packed, uses)

    def _converted(self, feature: DenseFeature, values: Array) -> Array:
        return values if feature.name in self._as_read else self._converter.dense(values, feature, nowhere)
