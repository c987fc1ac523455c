"""What is known of a request once its scores have been sent, for work that must not hold them up."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from serrate.rows import Scores
from serrate.serving.model import Model
from serrate.telemetry.metrics import Stages
from serrate.wire.request import Request

Dialect = Literal["predict", "infer", "grpc"]
"""serrate's own route, or the Open Inference Protocol over HTTP or over gRPC."""


class Answered(Struct, gc=False):
    model: Model
    request_id: bytes | None
    dialect: Dialect
    headers: dict[bytes, bytes]
    """By their names in lower case. They give the body's encoding."""
    body: bytes
    """As it was sent, but decompressed."""
    request: Request
    scores: Scores
    """Of every output, whichever were asked for."""
    stages: Stages
    decode: Callable[[Model, bytes], Request]
    """Reads the body for any model, on any thread. Raises a `RequestError`."""


Listener = Callable[[Answered], None]
"""Runs on the event loop while the rest of the batch waits for its answers, so it only samples and hands on."""
