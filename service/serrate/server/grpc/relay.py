"""Passes a caller's bytes to grpcio and back, and has admission count the messages that are still arriving.

grpcio tells nothing of a message until it has all of it, and Python can't give it a quota. So the port is serrate's
own, and grpcio listens behind it. The relay reads only the heads of HTTP/2's frames and the length before each message.
"""

import asyncio
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from ssl import SSLContext
from time import perf_counter
from typing import cast
from urllib.parse import quote

from serrate.errors import RequestError, TooLarge
from serrate.server.grpc.call import STATUS_CODES
from serrate.serving.admission import UNCOUNTED_BYTES, Claim
from serrate.serving.call import Gateway
from serrate.serving.credentials import Certificate, tls_context

DATA, HEADERS, RST_STREAM = 0, 1, 3
END_STREAM, END_HEADERS, PADDED = 1, 4, 8
NO_ERROR, CANCEL = 0, 8
PREFACE_BYTES, PREFIX_BYTES = 24, 5  # before a connection's first frame, and before each message
FRAME_BYTES = 16 * 1024
"""The most that a caller's frame may hold, which is HTTP/2's default. The relay holds back one that is not whole."""
UNCOUNTED_STREAMS = 16
"""While more of a connection's calls are sending, even their small messages count until they are whole."""

_HEAD = struct.Struct(">BHBBI")


@dataclass(slots=True)
class _Upload:
    """A call whose caller may still send."""

    since: float
    prefix: bytes = b""
    received: int = -PREFIX_BYTES
    claim: Claim | None = None
    answering: bool = False


class _End(asyncio.Protocol):
    """One of a relay's two sockets."""

    def __init__(self, heard: Callable[[], None], changed: Callable[[], None]) -> None:
        self._heard, self._changed = heard, changed
        self.transport: asyncio.Transport | None = None
        self.unread, self.full, self.lost = bytearray(), False, asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.unread += data
        self._heard()

    def pause_writing(self) -> None:
        self.full = True
        self._changed()

    def resume_writing(self) -> None:
        self.full = False
        self._changed()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self.lost.set()
        self._changed()

    def frames(self, at: int = 0) -> Iterator[tuple[int, int, int, int, int]]:
        """Each whole one's kind, flags and stream, and where its payload starts and ends in `unread`."""
        while (start := at + _HEAD.size) <= len(self.unread):
            high, low, kind, flags, stream = _HEAD.unpack_from(self.unread, at)
            if (at := start + (high << 16 | low)) > len(self.unread):
                return
            yield kind, flags, stream & 0x7FFFFFFF, start, at

    def pass_on(self, size: int, to: "_End", then: bytes) -> None:
        if size or then:
            data, self.unread = self.unread, self.unread[size:]
            data[size:] = then
            if to.transport and not to.transport.is_closing():
                to.transport.write(data)

    def read_if(self, wanted: bool) -> None:
        if self.transport and not self.transport.is_closing():
            (self.transport.resume_reading if wanted else self.transport.pause_reading)()

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()


class Relay:
    """One connection. Only whole frames pass, so that a refusal can go between any two."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._admission = gateway, gateway.admission
        self._caller, self._grpc = _End(self._from_caller, self._steer), _End(self._from_grpc, self._steer)
        self._uploads: dict[int, _Upload] = {}
        self._newest, self._preface = 0, PREFACE_BYTES
        self._refusals, self._greeted = b"", False  # grpcio's settings must be the first that a caller gets
        self._patience: asyncio.TimerHandle | None = None

    async def run(self, connection: socket.socket, grpc_address: str) -> None:
        """Returns once the caller's connection is closed."""
        loop, certificate = asyncio.get_running_loop(), self._gateway.certificate
        try:
            with ExitStack() as ours:  # until the event loop has them
                ours.enter_context(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                inner = ours.enter_context(socket.socket(socket.AF_UNIX))
                inner.setblocking(False)
                inner.connect(grpc_address)  # at once or not at all; uvloop's own way knows no abstract names
                await loop.create_unix_connection(lambda: self._grpc, sock=inner)
                ours.pop_all()
            await loop.connect_accepted_socket(
                lambda: self._caller,
                connection,
                ssl=_tls_context(certificate) if certificate else None,
                ssl_handshake_timeout=self._gateway.settings.stall_seconds if certificate else None,
            )
            self._from_grpc()
            self._steer()
            await self._caller.lost.wait()
        except OSError:
            pass  # the caller left or failed the handshake, or there is no descriptor for it
        finally:
            self._caller.abort()
            self._grpc.abort()
            for stream in list(self._uploads):
                self._forget(stream)

    def _from_caller(self) -> None:
        caller, end, resets = self._caller, self._preface, b""
        if len(caller.unread) < end:
            return
        for kind, flags, stream, start, end in caller.frames(self._preface):
            if kind == HEADERS and not flags & END_STREAM:
                if stream <= self._newest or not stream % 2:  # grpcio would ignore it, and so never end it
                    caller.abort()
                    return
                self._newest, self._uploads[stream] = stream, _Upload(perf_counter())
            elif kind == DATA and start < end and (upload := self._uploads.get(stream)):
                try:
                    self._count(upload, *((start + 1, end - caller.unread[start]) if flags & PADDED else (start, end)))
                except RequestError as error:
                    self._refuse(stream, upload, error)
                    resets += _frame(RST_STREAM, 0, stream, CANCEL.to_bytes(4))
            if kind == RST_STREAM or (kind <= HEADERS and flags & END_STREAM):
                self._forget(stream)
        self._preface = 0
        caller.pass_on(end, self._grpc, resets)
        if len(caller.unread) > _HEAD.size + FRAME_BYTES:
            caller.abort()
        elif resets:
            self._from_grpc()

    def _from_grpc(self) -> None:
        if not self._caller.transport:
            return
        whole = 0
        for kind, flags, stream, _, end in self._grpc.frames():
            self._greeted, whole = True, end
            if kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
                self._forget(stream)
            elif kind == HEADERS and (upload := self._uploads.get(stream)):
                upload.answering = True
        if self._greeted:
            refusals, self._refusals = self._refusals, b""
            self._grpc.pass_on(whole, self._caller, refusals)

    def _count(self, upload: _Upload, start: int, end: int) -> None:
        """Those bytes have come for it. Once its message is whole, the method that reads it answers for it."""
        if start >= end:
            return
        before = upload.received
        upload.received += end - start
        if before < 0:
            upload.prefix += self._caller.unread[start : min(start - before, end)]
            if upload.received < 0:
                return
        size = int.from_bytes(upload.prefix[1:])
        if upload.received > size + UNCOUNTED_BYTES:  # only reflection reads on, so grpcio would keep them
            raise TooLarge(f"a call's messages after its first may take {UNCOUNTED_BYTES} bytes in all")
        if upload.received >= size:
            self._release(upload)
        elif upload.claim:
            self._admission.grow(upload.claim.model, upload.claim, upload.received, upload.since)
        elif size > UNCOUNTED_BYTES or len(self._uploads) > UNCOUNTED_STREAMS:
            upload.claim = self._admission.reserve(size, upload.received, perf_counter())

    def _refuse(self, stream: int, upload: _Upload, error: RequestError) -> None:
        self._forget(stream)
        self._gateway.catalogue.unrouted.record_request(error.status, perf_counter() - upload.since, error.code)
        fields = {} if upload.answering else {":status": "200", "content-type": "application/grpc"}
        fields["grpc-status"] = str(STATUS_CODES[error.status].value[0])
        fields |= {"grpc-message": quote(str(error), " ;,'"), "serrate-code": error.code}
        # Literals that are not indexed leave alone the table of headers that grpcio and the caller keep in step.
        block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in fields.items())
        self._refusals += _frame(HEADERS, END_STREAM | END_HEADERS, stream, block)
        self._refusals += _frame(RST_STREAM, 0, stream, NO_ERROR.to_bytes(4))

    def _forget(self, stream: int) -> None:
        if upload := self._uploads.pop(stream, None):
            self._release(upload)

    def _release(self, upload: _Upload) -> None:
        if upload.claim:
            self._admission.release(upload.claim)
            upload.claim = None

    def _steer(self) -> None:
        """Reads no faster than it can write. A caller has `--stall-seconds` to take what waits for it."""
        caller, grpc = self._caller, self._grpc
        caller.read_if(not (grpc.full or caller.full))
        grpc.read_if(not caller.full)
        if caller.transport and (caller.full or grpc.lost.is_set()):
            seconds = self._gateway.settings.stall_seconds
            self._patience = self._patience or asyncio.get_running_loop().call_later(seconds, caller.abort)
            if grpc.lost.is_set() and not caller.transport.is_closing():
                caller.transport.close()
        elif self._patience:
            self._patience.cancel()
            self._patience = None


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _HEAD.pack(0, len(payload), kind, flags, stream) + payload


def _literal(text: str) -> bytes:
    data = text.encode()[:126]  # the most whose length takes one byte
    return bytes([len(data)]) + data


@lru_cache(maxsize=1)
def _tls_context(certificate: Certificate) -> SSLContext:
    """Not the HTTP port's own, which must not offer HTTP/2."""
    context = tls_context.__wrapped__(certificate)
    context.set_alpn_protocols(["h2"])
    return context
