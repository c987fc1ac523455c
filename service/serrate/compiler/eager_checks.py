"""Made-up rows that an archive stores with the eager model's scores, so that any host can check itself.

They are requests and answers as the HTTP API spells them in msgpack, so they mean the same to every release.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from serrate.core.collate import collate
from serrate.core.rows import Array, Column, Rows
from serrate.core.samples import Magnitudes
from serrate.core.signature import Signature
from serrate.engine.verifier import Check
from serrate.errors import LoadError, RequestError
from serrate.graph.pt2.archive import Archive
from serrate.graph.pt2.members import add_members, read_members
from serrate.wire.arrays import unpack
from serrate.wire.decode import Decoder
from serrate.wire.encode import packed_array, packed_column
from serrate.wire.request import Limits

FORMAT = 1
MEMBER = "checks.msgpack"


def store_checks(archive: Path, signature: Signature, checks: Sequence[Check], magnitudes: Magnitudes) -> None:
    """`magnitudes` are the example's."""
    stored = [
        {
            "request": {"inputs": _columns(rows, signature)},
            "outputs": {name: packed_column(column) for name, column in scores.items()},
            "tolerance": tolerance,
        }
        for rows, scores, tolerance, _ in checks
    ]
    add_members(
        archive, {MEMBER: msgspec.msgpack.encode({"format": FORMAT, "checks": stored, "magnitudes": magnitudes})}
    )


def stored_magnitudes(archive: Archive) -> Magnitudes:
    data = archive.own_member(MEMBER)
    return msgspec.convert(msgspec.msgpack.decode(data).get("magnitudes", {}), Magnitudes) if data else {}


def stored_checks(archive: Path, signature: Signature) -> Iterator[Check]:
    """Those whose rows the model takes as they are. Raises `LoadError`."""
    if (data := read_members(archive, MEMBER).get(MEMBER)) is None:
        return
    if (found := (stored := msgspec.msgpack.decode(data))["format"]) > FORMAT:
        raise LoadError(f"its checks are in format {found}, and this serrate reads up to {FORMAT}; upgrade serrate")
    decoder = Decoder(signature, Limits(), native=False)
    for check in stored["checks"]:
        try:
            batch = collate([decoder.decode_document(check["request"]).rows], signature)
        except RequestError:
            continue
        if not batch.padding:
            yield Check(
                batch.rows, {name: _column(each) for name, each in check["outputs"].items()}, check["tolerance"]
            )


def _columns(rows: Rows, signature: Signature) -> dict[str, Any]:
    columns = {feature.name: packed_array(array) for feature, array in zip(signature.dense, rows.dense, strict=True)}
    for feature, bags in zip(signature.sparse, rows.index.T, strict=True):
        at = rows.positions(bags)
        parts: dict[str, Array] = {"values": rows.values[at], "lengths": rows.lengths[bags]}
        if feature.weighted and rows.weights is not None:
            parts["weights"] = rows.weights[at]
        columns[feature.name] = {part: packed_array(array) for part, array in parts.items()}
    return columns


def _column(packed: dict[str, Any]) -> Column:
    if "lengths" in packed:
        return Column(unpack(packed["values"], MEMBER), np.array(packed["lengths"], np.int64))
    return Column(unpack(packed, MEMBER))
