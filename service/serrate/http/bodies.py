"""Reads request bodies, within a limit on each and a budget for all that are in flight."""

from collections import Counter

from starlette.types import Receive

from serrate.config import Settings
from serrate.errors import Overloaded, TooLarge
from serrate.http.status import CallerLeft
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.wire.media import decompress

INLINE_GZIP_BYTES = 2048  # gzip grows a thousandfold at most
UNCOUNTED_BYTES = 16 * 1024  # the limit on waiting requests bounds these


def declared_size(headers: dict[bytes, bytes]) -> int:
    """The HTTP parser has checked it, but allows more leading zeros than `int` does."""
    return int(headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)


class Bodies:
    """Half of the budget is for whoever comes first. The other is kept in equal parts for each model."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._limit = catalogue, settings.max_body_bytes
        self._half = max(settings.max_bodies_bytes // (settings.workers or 1) // 2, settings.max_body_bytes)
        self._held: Counter[str] = Counter()  # by model

    async def read(self, model: Model, headers: dict[bytes, bytes], receive: Receive, charges: list[int]) -> bytes:
        """The whole body, gunzipped. Whatever happens, the caller hands `charges` to `release` in the end.

        Bytes count as they arrive, so a caller can't reserve memory by announcing a body that it never sends.
        """
        limit, chunks, size, more = self._limit, [], 0, True
        declared = declared_size(headers)
        while more and max(size, declared) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise CallerLeft("the caller left before sending the whole body")
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            more = message.get("more_body", False)
            if size <= limit:
                self._charge(model, size, charges)
        if max(size, declared) > limit:
            raise TooLarge(f"the body is over the limit of {limit} bytes; send fewer rows or raise --max-body-bytes")
        body, compression = b"".join(chunks), headers.get(b"content-encoding")
        if compression is None:
            return body
        if size <= INLINE_GZIP_BYTES:
            body = decompress(body, compression, limit)
        else:
            body = await model.off_loop(decompress, body, compression, limit)
        self._charge(model, len(body), charges)
        return body

    def release(self, model: Model, charges: list[int]) -> None:
        self._held[model.name] -= charges.pop()

    def _charge(self, model: Model, size: int, charges: list[int]) -> None:
        """Bring a request's one charge up to `size`."""
        if size <= UNCOUNTED_BYTES:
            return
        if charges:
            self.release(model, charges)
        own = self._held[model.name] + size
        if self._held.total() + size > self._half and own * len(self._catalogue) > self._half:
            raise Overloaded("the bodies in flight fill the server's memory for them; try again shortly")
        self._held[model.name] = own
        charges.append(size)
