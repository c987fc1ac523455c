"""ModelInfer, which is gRPC's kind of `Call`, and how any method reads its request and is refused."""

import asyncio
import math
import zlib
from time import perf_counter
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from serrate.core.rows import Scores
from serrate.errors import CallerLeft, DeadlineExceeded, MalformedBody, RequestError, TooLarge, UploadTimeout
from serrate.server.grpc.codec import decode_message, encode_message, read_head, read_message, target_of
from serrate.serving.admission import UNCOUNTED_BYTES, Admission
from serrate.serving.call import Call, Gateway
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Stages
from serrate.wire.columns import Columns
from serrate.wire.feed import Feed
from serrate.wire.oip.feed import TensorFeed
from serrate.wire.oip.request import InferRequest
from serrate.wire.tensors import Tensors

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

STATUS_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    405: StatusCode.UNIMPLEMENTED,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    415: StatusCode.INVALID_ARGUMENT,
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
"""By `RequestError.status`."""
DETAILS_BYTES = 2000  # each may be escaped as three, and clients take 8 kB of metadata
COMPRESSED = (b"\x1f\x8b", b"\x78")
"""How gzip and deflate start. No request does: the first is not protobuf, and the second would be a field 15."""
STEP_BYTES = 128 * 1024  # to inflate in one turn of the event loop


class NoMessage(MalformedBody):
    """The caller left or sent none, or the relay refused it and has counted that. grpcio does not say which."""


class GrpcCall(Call[InferRequest, bytes]):
    def __init__(self, gateway: Gateway, context: Context) -> None:
        super().__init__(gateway, headers_of(context))
        self._context, self._seconds = context, _time_left(context)
        self._outcome: asyncio.Future[bytes | RequestError] = asyncio.get_running_loop().create_future()

    async def run(self) -> bytes:
        """The model's name is in the message, so only the key can be checked before all of that has come."""
        body = None
        try:
            self._gateway.keys.require(self.headers)
            body = await read(self._context, self._gateway)
            self.begin(*target_of(body), len(body))
            self.submit(body)
            await self._outcome
        except asyncio.CancelledError:
            # A client cancels at its deadline, which it rounded up to tell the server.
            late = self._seconds < math.inf and _time_left(self._context) < 0.01 + 0.02 * self._seconds
            if late or body is not None:  # as for NoMessage
                self.fail(DeadlineExceeded("the deadline has passed") if late else CallerLeft("the caller cancelled"))
            raise
        except NoMessage as error:
            self.refuse(error)
        except Exception as error:
            self.fail(error)
        outcome = self._outcome.result()
        echoed = [("x-request-id", self.request_id.decode())] if self.request_id else []
        if isinstance(outcome, RequestError):
            return refusal(self._context, outcome, *echoed)
        self._context.set_trailing_metadata([("x-model-revision", self.revision), *echoed])
        return outcome

    def timeout(self) -> float:
        return self._seconds

    def decode(self, model: Model, body: bytes) -> InferRequest:
        return decode_message(model, body)

    def columns(self, model: Model, body: bytes) -> Columns:
        return read_message(model, body)[1]

    def feed(self, model: Model, body: bytes) -> Feed:
        return TensorFeed(*read_head(body), model.decoder.spec)

    def encode(self, model: Model, tensors: Tensors, scores: Scores, request: InferRequest) -> bytes:
        return encode_message(model, tensors, scores, request)

    def answer(self, encoded: bytes, stages: Stages) -> None:
        if not self._outcome.cancelled():
            self._outcome.set_result(encoded)

    def refuse(self, error: RequestError) -> None:
        if not self._outcome.cancelled():
            self._outcome.set_result(error)


def headers_of(context: Context) -> dict[bytes, bytes]:
    metadata: Any = context.invocation_metadata() or ()
    return {name.encode(): value.encode(errors="replace") for name, value in metadata if isinstance(value, str)}


async def read(context: Context, gateway: Gateway) -> bytes:
    """The call's first message."""
    seconds = gateway.settings.stall_seconds
    try:
        async with asyncio.timeout(seconds):
            body = await context.read()
    except TimeoutError:
        raise UploadTimeout(f"the message did not arrive within {seconds:g} seconds; see --stall-seconds") from None
    if not isinstance(body, bytes):
        raise NoMessage("the call has no message, or one that is too large")
    return await inflated(body, gateway.admission)


async def inflated(body: bytes, admission: Admission) -> bytes:
    """Counts it as it grows. grpcio would inflate any number of messages at once, before Python heard of them."""
    if not body.startswith(COMPRESSED):
        return body
    inflater, parts, size, at, claim = zlib.decompressobj(32 + zlib.MAX_WBITS), [], 0, 0, None
    try:
        while True:
            if not (data := inflater.unconsumed_tail):
                data, at = body[at : at + STEP_BYTES], at + STEP_BYTES
            parts.append(inflater.decompress(data, STEP_BYTES if claim else UNCOUNTED_BYTES + 1))
            size += len(parts[-1])
            held = max(size, len(body))
            if claim:
                admission.grow(claim.model, claim, held, claim.since)
            elif held > min(UNCOUNTED_BYTES, admission.max_body_bytes):
                claim = admission.reserve(held, held, perf_counter())
            if inflater.eof and not inflater.unused_data and at >= len(body):
                return b"".join(parts)
            if inflater.eof or not (data or parts[-1]):
                raise zlib.error("it is cut short, or more follows it")
            await asyncio.sleep(0)
    except zlib.error:
        raise MalformedBody("the message can't be decompressed") from None
    finally:
        parts.clear()  # or an error's traceback would keep them
        if claim:
            admission.release(claim)


def parsed(message_type: Any, body: bytes) -> Any:
    """The request of a method that may keep it or send it back, and so takes only small ones."""
    if len(body) > UNCOUNTED_BYTES:
        raise TooLarge(f"this method takes messages of up to {UNCOUNTED_BYTES} bytes")
    try:
        return message_type.FromString(body)
    except DecodeError:
        raise MalformedBody(f"the message is not a {message_type.__name__}") from None


def refusal(context: Context, error: RequestError, *metadata: tuple[str, str]) -> bytes:
    """Sets the call's status. Gives a message for the method to return, which gRPC then leaves out."""
    context.set_code(STATUS_CODES[error.status])
    context.set_details(str(error).encode(errors="replace")[:DETAILS_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata([("serrate-code", error.code), *metadata])
    return b""


def _time_left(context: Context) -> float:
    seconds: float | None = context.time_remaining()
    return math.inf if seconds is None else seconds
