"""One call to `predict`, with no I/O: what each attempt sends, and what follows from each outcome."""

import math
import re
import secrets
import ssl
from collections.abc import Mapping
from urllib.parse import quote

from serrate_client.answers import Prediction, read_answer
from serrate_client.errors import ConnectionFailed, SerrateError
from serrate_client.retries import Budget

REQUEST_ID = re.compile(r"[!-~]([ -~]{0,198}[!-~])?")
PASSING_STATUSES = (429, 503)


class Call:
    def __init__(
        self, budget: Budget, body: bytes, model: str | None, version: str | int | None, request_id: str | None
    ) -> None:
        if request_id is not None and not REQUEST_ID.fullmatch(request_id):
            raise ValueError("request_id must be 1 to 200 printable ASCII characters, with no space at either end")
        self.budget, self.body, self.route = budget, body, _route(model, version)
        self._request_id = request_id or secrets.token_hex(8)

    def headers(self) -> dict[str, str]:
        """For an attempt that starts now."""
        headers = {"Content-Type": "application/msgpack", "X-Request-Id": self._request_id}
        if (left := self.budget.seconds_left()) is not None:
            headers["X-Timeout-Ms"] = str(math.ceil(left * 1000))
        return headers

    def read(self, status: int, headers: Mapping[str, str], body: bytes) -> Prediction:
        return read_answer(status, headers, body, self._request_id)

    def pause_after(self, error: SerrateError) -> float:
        """The seconds to wait before the next attempt. Raises `error` if there is to be none."""
        error.request_id = self._request_id
        lost = isinstance(error, ConnectionFailed) and not _is_distrust(error)
        pause = self.budget.take_pause(error.retry_after) if lost or error.status in PASSING_STATUSES else None
        if pause is None:
            raise error
        return pause


def _route(model: str | None, version: str | int | None) -> str:
    if model is None:
        if version is not None:
            raise ValueError("a version needs a model")
        return "predict"
    versioned = "" if version is None else f"/versions/{_segment(str(version))}"
    return f"models/{_segment(model)}{versioned}/predict"


def _segment(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:  # the path would lead to some other model
        raise ValueError(f"no model or version can be called {name!r}")
    return quote(name, safe="")


def _is_distrust(error: BaseException | None) -> bool:
    """Whether the server's certificate was refused, which waiting does not mend."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
