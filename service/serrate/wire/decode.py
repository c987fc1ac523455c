"""A request body into checked `Rows`."""

import codecs
import gc
from collections.abc import Collection
from itertools import chain
from typing import Any

from serrate.core import extension
from serrate.core.rules import Rules, UnknownFeatures
from serrate.core.signature import Signature
from serrate.wire.assemble import Assembler
from serrate.wire.general import GeneralReader
from serrate.wire.native import NativeReader
from serrate.wire.parse import parse, too_deep
from serrate.wire.request import Encoding, Limits, Request
from serrate.wire.survey import SMALL_BODY, Surveyor


class Decoder:
    """Any number of threads may share one. Its methods raise only `RequestError`."""

    def __init__(
        self,
        signature: Signature,
        limits: Limits,
        rules: Rules | None = None,
        native: bool = True,
        unknown_features: UnknownFeatures = UnknownFeatures.REJECT,
        reserved: Collection[str] = (),
    ) -> None:
        """`reserved` names are none of its features, and yet the native reader never ignores them."""
        self.signature = signature
        self.limits, self.ignores_unknown = limits, unknown_features is UnknownFeatures.IGNORE
        self.assembler = assembler = Assembler(signature, limits, rules)
        self.general = GeneralReader(signature, assembler, self.ignores_unknown)
        self.surveyor = Surveyor(self.general)
        suits = native and NativeReader.suits(assembler)
        known = {*self.general.names, *reserved} if self.ignores_unknown else None
        self._native = NativeReader(signature, assembler, known) if suits else None

    @property
    def is_native(self) -> bool:
        return self._native is not None

    def decode_quickly(self, body: bytes, encoding: Encoding) -> Request | None:
        """None where `decode` would need Python for the body, or would explain what is wrong with it."""
        return self._native.read(body, encoding) if self._native else None

    def decode(self, body: bytes, encoding: Encoding) -> Request:
        if request := self.decode_quickly(body, encoding):
            return request
        if len(body) <= SMALL_BODY or not gc.isenabled():
            return self._decode(body, encoding)
        gc.disable()  # a large body is a great many lists and no cycle: collecting them would triple the time
        try:
            return self._decode(body, encoding)
        finally:
            gc.enable()

    def _decode(self, body: bytes, encoding: Encoding) -> Request:
        if encoding is Encoding.JSON:
            body = body.removeprefix(codecs.BOM_UTF8)
        self.surveyor.admit_request(body, encoding)
        document = parse(body, encoding, Any, self.limits.max_depth)
        if deeper_than(document, self.limits.max_depth):
            raise too_deep(self.limits.max_depth)
        return self.decode_document(document)

    def decode_objects(self, document: object) -> Request:
        """As `decode_document`, but by the native reader where that takes it."""
        body = extension.native.pack(document) if self.is_native else None
        return (body and self.decode_quickly(body, Encoding.MSGPACK)) or self.decode_document(document)

    def decode_document(self, document: object) -> Request:
        """A request that is already parsed. NumPy arrays may stand wherever a packed array may."""
        return self.general.read(document)


def deeper_than(document: Any, depth: int) -> bool:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(depth):
        if not level:
            break
        items = chain.from_iterable(node.values() if type(node) is dict else node for node in level)
        level = [item for item in items if type(item) is list or type(item) is dict]
    return bool(level)
