"""What is known of a request once its scores have been sent, for work that must not hold them up."""

import logging
import traceback
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from serrate.core.rows import Scores
from serrate.errors import InternalError
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Stages
from serrate.wire.columns import Columns
from serrate.wire.request import Request

log = logging.getLogger(__name__)


class Answered(Struct, gc=False):
    model: Model
    revision: str
    request_id: bytes | None
    body: bytes
    """As it was sent, but decompressed."""
    request: Request
    scores: Scores
    """Of every output, whichever were asked for."""
    stages: Stages
    decode: Callable[[Model, bytes], Request]
    """Reads the body for any model, on any thread. Raises a `RequestError`."""
    columns: Callable[[Model, bytes], Columns]
    """Reads the body as it was sent, with no rule applied. On any thread."""


class Listener(Protocol):
    """It runs on the event loop while the rest of the batch waits for its answers, so it only samples and hands on."""

    def sample(self, model: Model, count: int, /) -> Sequence[int]:
        """Which of that many requests it wants."""

    def on_answer(self, answered: Answered, /) -> None: ...


def tell(listener: Listener, answered: Answered) -> None:
    try:
        listener.on_answer(answered)
    except Exception as error:
        internal_error(error)


def internal_error(error: BaseException) -> InternalError:
    """Logs it. An exception's message may quote a feature's value, so the log gets only its type and its place."""
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request met a fault in serrate: %s", type(error).__name__, extra={"fields": {"traceback": where}})
    return InternalError("the server met a fault of its own, which is in its log")
