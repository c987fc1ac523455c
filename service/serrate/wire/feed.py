"""A request to a pipeline: one user, whom each stage reads by its own features and rules."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from serrate.core.items.stored import Kept
from serrate.core.rows import with_lengths
from serrate.core.signature import Signature
from serrate.errors import InvalidRequest, RequestError, UnknownFeature
from serrate.wire.bind import Bound
from serrate.wire.columns import Columns
from serrate.wire.decode import Decoder
from serrate.wire.document import FIELDS, read_document
from serrate.wire.request import Request
from serrate.wire.tensors import Tensors
from serrate.wire.wording import below, nearest, require_known_fields, shown

NO_ROWS = with_lengths(Signature(), np.zeros((0, 0), np.int64))


class Reader(Protocol):
    """A stage's model."""

    @property
    def decoder(self) -> Decoder: ...
    @property
    def tensors(self) -> Tensors: ...


class Feed(Protocol):
    """Its methods raise only `RequestError`."""

    options: Mapping[str, Any]
    timeout: float

    def require_known(self, stages: Sequence[Reader]) -> None:
        """That each feature is some stage's."""

    def user(self, stage: Reader) -> Bound: ...
    def columns(self, stage: Reader) -> Columns: ...

    def request(
        self, stage: Reader, user: Bound, options: Mapping[str, Any], among: Kept | None, is_last: bool
    ) -> Request:
        """The last stage's is of the kind that its protocol encodes."""


@dataclass(slots=True)
class FeedRequest(Request):
    feed: Feed = field(kw_only=True)
    body: bytes = b""
    route_key: bytes | None = None
    request_id: bytes | None = None
    last: tuple[Reader, Request] | None = None
    """Once it is scored, the last stage and its request, from which the answer is made."""


class DocumentFeed:
    """In serrate's own spelling."""

    timeout = math.inf

    def __init__(self, document: object) -> None:
        if not isinstance(document, dict):
            raise InvalidRequest(f"a request to a pipeline is an object with 'shared', not {shown(document)}")
        given = {name: value for name, value in document.items() if value is not None}
        for name in (name for name in ("instances", "inputs", "rows") if name in given):
            raise InvalidRequest(
                f"a pipeline finds its own rows: send the user in 'shared', and leave {name!r} out", name
            )
        require_known_fields(document, FIELDS, "")
        self._shared, self._items = given.get("shared", {}), given.get("items", "all")
        if not isinstance(self._shared, dict):
            raise InvalidRequest(
                f"'shared' must be an object with a value per feature, not {shown(self._shared)}", "shared"
            )
        self.options: Mapping[str, Any] = given

    def require_known(self, stages: Sequence[Reader]) -> None:
        known = {name for stage in stages for name in stage.decoder.spec.features}
        for name in (name for name in self._shared if name not in known):
            raise unknown_to_all(name, known, below("shared", name))

    def user(self, stage: Reader) -> Bound:
        return stage.decoder.bind_objects(self._document(stage))

    def columns(self, stage: Reader) -> Columns:
        return read_document(self._document(stage), stage.decoder.spec)

    def request(
        self, stage: Reader, user: Bound, options: Mapping[str, Any], among: Kept | None, is_last: bool
    ) -> Request:
        return stage.decoder.finish(Request, user, options, among)

    def _document(self, stage: Reader) -> dict[str, Any]:
        features = stage.decoder.spec.features
        return {"shared": {name: cell for name, cell in self._shared.items() if name in features}, "items": self._items}


def unknown_to_all(name: object, known: Collection[str], path: str) -> RequestError:
    return UnknownFeature(f"no stage of the pipeline has a feature {shown(name)}{nearest(name, known)}", path)
