"""A request into checked `Rows`: by the extension where it is valid, and otherwise by the Python that explains it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from serrate.core.items.stored import Items, Kept
from serrate.core.rows import WholeItems
from serrate.core.rules import Rules, UnknownFeatures
from serrate.core.signature import Signature
from serrate.errors import RequestError
from serrate.wire.bind import Binder, Bound
from serrate.wire.columns import Columns, Fault
from serrate.wire.document import read_document
from serrate.wire.native import Found, NativeReader
from serrate.wire.options import Options
from serrate.wire.parse import parse_request
from serrate.wire.request import Encoding, JoinLimits, Limits, Request
from serrate.wire.spec import InputSpec

R = TypeVar("R", bound=Request)
Joined: TypeAlias = list[tuple[list[int], Request]]
"""Several requests as one, each time with their positions among a group's bodies."""
Alone: TypeAlias = list[tuple[int, Found | None]]
"""The other bodies' positions, with what the extension has read of each."""


class Decoder:
    """Any number of threads may share one. Its methods raise only `RequestError`."""

    def __init__(
        self,
        signature: Signature,
        limits: Limits,
        rules: Rules | None = None,
        native: bool = True,
        unknown_features: UnknownFeatures = UnknownFeatures.REJECT,
        items: Items | None = None,
        searches: bool = False,
    ) -> None:
        self.signature, self.limits = signature, limits
        self.spec = InputSpec(signature, limits, rules or {}, unknown_features is UnknownFeatures.IGNORE, items)
        self.binder = Binder(self.spec)
        self.native = NativeReader(self.binder) if native and NativeReader.suits(self.spec) else None
        self._options = Options(self.spec, items, self.binder.join, searches)

    def without_items(self) -> "Decoder":
        """For rows that are whole as they are."""
        unknown = UnknownFeatures.IGNORE if self.spec.ignores_unknown else UnknownFeatures.REJECT
        return Decoder(self.signature, self.limits, self.spec.rules, bool(self.native), unknown)

    def decode(self, body: bytes, encoding: Encoding) -> Request:
        return self.decode_quickly(body, encoding) or self.decode_document(parse_request(body, encoding, self.spec))

    def decode_quickly(self, body: bytes, encoding: Encoding) -> Request | None:
        """None where only Python can say what is wrong with the body."""
        found = self.native and self.native.read(body, encoding)
        return self.finish(Request, *found) if found else None

    def decode_group(self, bodies: Sequence[bytes], encoding: Encoding, limits: JoinLimits) -> tuple[Joined, Alone]:
        """As `NativeReader.read_group`. The bodies that it could not join are left to `finish`, or to `decode`."""
        if not self.native or not limits.own_rows:
            return [], [(at, None) for at in range(len(bodies))]
        joined, (parts, alone) = [], self.native.read_group(bodies, encoding, limits)
        for positions, found in parts:
            try:
                joined.append((positions, self.finish(Request, *found)))
            except RequestError:  # in their options, or the limit on ids, which each may be under
                alone += [(at, None) for at in positions]
        return joined, alone

    def decode_objects(self, document: Any) -> Request:
        """A request that is already parsed. NumPy arrays may stand wherever a packed array may."""
        return self.finish(Request, self.bind_objects(document), document)

    def bind_objects(self, document: Any) -> Bound:
        bound = self.native and self.native.read_objects(document)
        return bound or self.binder.bind(read_document(document, self.spec))

    def decode_document(self, document: Any) -> Request:
        """`decode_objects`, by Python alone."""
        return self.finish(Request, self.binder.bind(read_document(document, self.spec)), document)

    def columns(self, body: bytes, encoding: Encoding) -> Columns:
        return read_document(parse_request(body, encoding, self.spec), self.spec)

    def faults_in(self, document: Any) -> dict[int, Fault]:
        """All the bad rows of a table that is spelled as `inputs` or as `instances`, in order."""
        columns = read_document(document, self.spec, collects_faults=True)
        suspects = self.native.suspects(document) if self.native else None
        rows = np.arange(columns.rows) if suspects is None else suspects
        self.binder.bind(part := columns.take(rows))
        found = {int(rows[at]): fault._replace(row=int(rows[at])) for at, fault in part.faults().items()}
        return dict(sorted((found | columns.faults()).items()))

    def finish(self, kind: type[R], bound: Bound, options: Mapping[str, Any] | None, among: Kept | None = None) -> R:
        """A retrieval may be `among` some items only."""
        rows, uses, had_unknown, retrieves, found = bound
        request = kind(rows, rule_uses=uses, had_unknown=had_unknown)
        if found and self.spec.items:
            request.stored = self.spec.items, found.positions
            if found.are_whole and not retrieves:
                rows.items = WholeItems(self.spec.items.names, found.positions)
        if options or retrieves:
            self._options.apply(request, options or {}, bound, among)
        rows = request.rows
        if len(rows.values) * len(rows.index) > self.limits.max_ids or self.signature.free_widths:
            self.spec.admit_ids(rows.lookups(self.signature))
        return request
