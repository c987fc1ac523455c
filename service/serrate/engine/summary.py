"""What can be read of a prepared model without torch."""

import msgspec

from serrate.core.cache.entries import Entry
from serrate.core.report import Report
from serrate.core.signature import Signature
from serrate.graph.tables.overlay import TablePlace


class Summary(msgspec.Struct):
    """The first fields of a `Document`."""

    signature: Signature
    report: Report
    places: list[TablePlace]
    padding: dict[str, int]
    """By feature, the `padding_idx` of the embedding table that its ids index."""


def summary_of(prepared: Entry) -> Summary:
    return msgspec.json.decode(prepared.document, type=Summary)
