"""What a request's headers say about its body, and about the answer that it wants."""

import codecs
import zlib

from serrate.errors import MalformedBody, TooLarge, UnsupportedMediaType
from serrate.wire.request import Encoding
from serrate.wire.wording import shown

MEDIA_TYPES = {
    b"application/json": Encoding.JSON,
    b"application/msgpack": Encoding.MSGPACK,
    b"application/x-msgpack": Encoding.MSGPACK,
    b"application/vnd.msgpack": Encoding.MSGPACK,
}
UNSPECIFIC_TYPES = (b"", b"text/plain", b"application/x-www-form-urlencoded")
WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # they tell zlib which wrapping to expect
INFLATE_STEP = 2**14  # zlib copies whatever input follows a member, so feeding it all at once would be quadratic


def request_encoding(content_type: bytes | None, body: bytes) -> Encoding:
    """`body` is already decompressed."""
    if content_type in MEDIA_TYPES:
        return MEDIA_TYPES[content_type]
    media_type = (content_type or b"").partition(b";")[0].strip().lower()
    if media_type in MEDIA_TYPES:
        return MEDIA_TYPES[media_type]
    if media_type not in UNSPECIFIC_TYPES:
        found = shown(media_type.decode("latin-1"))
        raise UnsupportedMediaType(f"Content-Type is {found}; send application/json or application/msgpack")
    # JSON starts with ASCII or a byte-order mark, and a msgpack map never does.
    is_text = body[:1].isascii() or body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return Encoding.JSON if is_text else Encoding.MSGPACK


def response_encoding(accept: bytes | None, default: Encoding) -> Encoding:
    """`default`, unless `accept` names the other encoding and prefers it."""
    if accept is None or accept == b"*/*":
        return default
    qualities: dict[Encoding, float] = {}
    for choice in accept.lower().split(b","):
        media_type, *parameters = (part.strip() for part in choice.split(b";"))
        if media_type in MEDIA_TYPES:
            qualities[MEDIA_TYPES[media_type]] = quality(parameters)
    other = Encoding.MSGPACK if default is Encoding.JSON else Encoding.JSON
    return other if qualities.get(other, 0) > qualities.get(default, 0) else default


def quality(parameters: list[bytes]) -> float:
    try:
        return next((float(parameter[2:]) for parameter in parameters if parameter.startswith(b"q=")), 1.0)
    except ValueError:
        return 1.0


def decompress(body: bytes, content_encoding: bytes | None, max_bytes: int) -> bytes:
    """Never holds more than `max_bytes` of output, whatever the body would grow to."""
    coding = (content_encoding or b"").strip().lower().decode("latin-1")
    if coding in WINDOW_BITS:
        return inflate(body, coding, max_bytes)
    if coding not in ("", "identity"):
        raise UnsupportedMediaType(f"Content-Encoding is {shown(coding)}; send gzip, deflate or none")
    return body


def inflate(body: bytes, coding: str, max_bytes: int) -> bytes:
    pieces, room = [], max_bytes
    member = zlib.decompressobj(WINDOW_BITS[coding])
    for start in range(0, len(body), INFLATE_STEP):
        pending = body[start : start + INFLATE_STEP]
        while pending:
            if member.eof:
                member = zlib.decompressobj(WINDOW_BITS[coding])
            try:
                pieces.append(member.decompress(pending, room + 1))
            except zlib.error as error:
                raise MalformedBody(f"the body is not valid {coding}: {error}") from None
            room -= len(pieces[-1])
            if room < 0:
                raise TooLarge(f"the body is more than {max_bytes} bytes once decompressed; split the request")
            pending = member.unused_data
    if not member.eof:
        raise MalformedBody(f"the {coding} body is cut short")
    return b"".join(pieces)
