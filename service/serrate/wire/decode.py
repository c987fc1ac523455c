"""A request body into checked `Rows`."""

import codecs
import gc
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from serrate.errors import InvalidRequest, MalformedBody, TooLarge
from serrate.rules import NO_RULES, Rules
from serrate.signature import Signature
from serrate.wire.assemble import Assembler
from serrate.wire.general import GeneralReader
from serrate.wire.native import NativeReader
from serrate.wire.request import Encoding, Limits, Request
from serrate.wire.strict import StrictReader

SMALL_BODY = 2**16  # too few bytes to hold a harmful number of rows


class Skipped(msgspec.Struct, gc=False):
    """A row that is counted but not read."""


class Outline(msgspec.Struct):
    instances: list[Skipped] | None = None


class Decoder:
    """Any number of threads may share one. Its methods raise only `RequestError`."""

    def __init__(self, signature: Signature, limits: Limits, rules: Rules | None = None, native: bool = True) -> None:
        self.limits = limits
        self._assembler = Assembler(signature, limits, rules)
        self._general = GeneralReader(signature, self._assembler)
        self._strict: StrictReader | None = None
        self._native: NativeReader | None = None
        # These two measure no depth, so they serve only where all that they take is within the limit.
        within_depth = limits.max_depth >= max([5, *(3 + len(feature.shape) for feature in signature.dense)])
        # A dense list of the feature's own shape needs no padding, but it may have to be cut or counted.
        own = self._assembler.rules
        cuts = any(own.get(feature.name, NO_RULES).max_length for feature in signature.dense)
        if within_depth and not cuts and not any(found.takes_words or found.length_of for found in own.values()):
            with suppress(ValueError):  # a feature's name that msgspec can't match
                self._strict = StrictReader(signature, self._assembler)
            if native and self._strict and NativeReader.suits(signature):
                self._native = NativeReader(signature, self._assembler)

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
        may_be_valid = len(body) <= SMALL_BODY or self._survey(body, encoding)
        if may_be_valid and self._strict is not None and (request := self._strict.read(body, encoding)) is not None:
            return request
        document = self._parse(body, encoding, Any)
        if deeper_than(document, self.limits.max_depth):
            raise self._too_deep()
        return self._general.read(document)

    def decode_document(self, document: object) -> Request:
        """A request that is already parsed. NumPy arrays may stand wherever a packed array may."""
        return self._general.read(document)

    def _survey(self, body: bytes, encoding: Encoding) -> bool:
        """Skim a large body before building anything from it. False where it is sure to be refused.

        An empty row is a byte or three and takes hundreds in memory. And msgspec allocates what a msgpack
        header claims before it finds that the items are not there.
        """
        if encoding is Encoding.JSON and body.count(b"{") <= self._assembler.most_rows:
            return True
        try:
            self._assembler.admit_rows(len(self._parse(body, encoding, Outline).instances or ()))
        except InvalidRequest:
            self._parse(body, encoding, msgspec.Raw)
            return False
        return True

    def _parse(self, body: bytes, encoding: Encoding, kind: Any) -> Any:
        name, codec = ("JSON", msgspec.json) if encoding is Encoding.JSON else ("msgpack", msgspec.msgpack)
        try:
            return codec.decode(body, type=kind)
        except RecursionError:
            raise self._too_deep() from None
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"the body holds a value that can't be read: {error}") from None
        except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
            raise MalformedBody(f"the body is not valid {name}: {error}" if body else "the body is empty") from None

    def _too_deep(self) -> TooLarge:
        return TooLarge(f"the body is nested too deeply; the limit is {self.limits.max_depth} levels")


def deeper_than(document: Any, depth: int) -> bool:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(depth):
        if not level:
            break
        items = chain.from_iterable(node.values() if type(node) is dict else node for node in level)
        level = [item for item in items if type(item) is list or type(item) is dict]
    return bool(level)
