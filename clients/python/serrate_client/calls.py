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
        self,
        budget: Budget,
        body: bytes,
        model: str | None,
        version: str | int | None,
        request_id: str | None,
        route_key: str | int | None = None,
    ) -> None:
        if request_id is not None and not REQUEST_ID.fullmatch(request_id):
            raise ValueError("request_id must be 1 to 200 printable ASCII characters, with no space at either end")
        self.budget, self.body, self.route = budget, body, _route(model, version)
        self._request_id = request_id or secrets.token_hex(8)
        self._route_key = None if route_key is None else _key_bytes(str(route_key))

    def headers(self) -> dict[bytes, bytes]:
        """For an attempt that starts now."""
        headers = {b"Content-Type": b"application/msgpack", b"X-Request-Id": self._request_id.encode()}
        if self._route_key:
            headers[b"X-Route-Key"] = self._route_key
        if (left := self.budget.seconds_left()) is not None:
            headers[b"X-Timeout-Ms"] = b"%d" % math.ceil(left * 1000)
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


def _key_bytes(key: str) -> bytes:
    if not key or not key.isprintable() or key != key.strip():
        raise ValueError("route_key must be one or more printable characters, with no space at either end")
    return key.encode()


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
