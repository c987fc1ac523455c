"""Some rows of a file, whatever its format, as the decoder takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from serrate.core.rows import Ints, Rows
from serrate.errors import RequestError
from serrate.wire.columns import Fault
from serrate.wire.decode import Decoder
from serrate.wire.encode import encodable


class Failure(NamedTuple):
    """Why a row has no scores."""

    message: str
    code: str
    place: str | None
    """In the row, as in `history[3]`."""

    @classmethod
    def of(cls, error: RequestError, place: str | None = None) -> Self:
        place = place or error.path
        return cls(encodable(str(error)), error.code, place and encodable(place))

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class FileRows(Protocol):
    """`chosen` are positions among these rows, in order."""

    def decode(self, chosen: Ints) -> Rows:
        """Raises a `RequestError`."""

    def failures(self, chosen: Ints) -> dict[int, Failure]:
        """All the bad ones, in one pass. Raises a `RequestError` that is no one row's, such as a limit's."""


def find_failures(decoder: Decoder, chosen: Ints, document_of: Callable[[Ints], Any]) -> dict[int, Failure]:
    """Python reads only the rows that the extension suspects."""
    document = document_of(chosen)
    if decoder.native and (suspects := decoder.native.suspects(document)) is not None:
        if not len(suspects):
            return {}
        document = document_of(chosen := chosen[suspects])
    faults = decoder.faults_in(document)
    positions = chosen[list(faults)].tolist()
    return {at: _failure(fault, document) for at, fault in zip(positions, faults.values(), strict=True)}


def _failure(fault: Fault, document: dict[str, Any]) -> Failure:
    """To the decoder a bare value is a list of one, but the file has no `[0]` to point to."""
    if fault.item == 0:
        if "instances" in document:
            cell = document["instances"][fault.row].get(fault.feature)
        else:
            column = document["inputs"].get(fault.feature)
            cell = column[fault.row] if isinstance(column, list | np.ndarray) else None
        if np.isscalar(cell):
            fault = fault._replace(item=None)
    return Failure.of(fault.cause, fault.place)
