"""The largest requests that an archive is known to score as its model does, which the exporter stores in it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from serrate.core.signature import RequestLimit, Signature
from serrate.errors import LoadError
from serrate.graph.pt2.archive import Archive
from serrate.graph.pt2.members import add_members

MEMBER = "limits.json"


def store_limits(archive: Path, limits: Sequence[RequestLimit]) -> None:
    if limits:
        add_members(archive, {MEMBER: msgspec.json.encode(limits)})


def with_limits(signature: Signature, archive: Archive) -> Signature:
    limits = msgspec.json.decode(archive.own_member(MEMBER) or b"[]", type=tuple[RequestLimit, ...])
    if not {name for limit in limits for name in limit.features} <= {feature.name for feature in signature.sparse}:
        raise LoadError("it limits the ids of a feature that it does not have: export it again")
    return replace(signature, shapes=replace(signature.shapes, request_limits=limits))
