"""The two clients. They only move bytes and sleep: `Call` decides everything."""

import asyncio
import os
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import httpx

from serrate_client.answers import Prediction
from serrate_client.bodies import Inputs, encode_body
from serrate_client.calls import Call
from serrate_client.deadlines import within
from serrate_client.errors import ConnectionFailed, SerrateError, UnexpectedResponse
from serrate_client.retries import Budget


class Client:
    """A pool of connections to one server. Threads may share it.

    `timeout` is the seconds that a call may take with all its retries; `math.inf` sets no deadline.
    `tls` is for a private authority or a client certificate.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        tls: ssl.SSLContext | None = None,
        timeout: float = 10.0,
        retries: int = 3,
        max_connections: int = 64,
    ) -> None:
        self._timeout, self._retries = timeout, retries
        self._options = _pool_options(url, api_key, tls, max_connections)
        self._http, self._pid = httpx.Client(**self._options), os.getpid()

    def predict(
        self,
        inputs: Inputs | None = None,
        *,
        shared: Mapping[str, Any] | None = None,
        rows: int | None = None,
        outputs: Sequence[str] | None = None,
        top_k: int | None = None,
        rank_by: str | Mapping[str, float] | None = None,
        items: Literal["all"] | None = None,
        filter: Mapping[str, Any] | None = None,
        exclude: Any = None,
        explain: bool = False,
        model: str | None = None,
        version: str | int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        route_key: str | int | None = None,
    ) -> Prediction:
        """Scores a list of rows, a dict of columns, a DataFrame or an Arrow table, or raises a `SerrateError`.

        `shared` holds one value per feature, for all rows. `rows` is needed only if `inputs` has no column.
        With `top_k`, "indices" says which rows came back and, where they are stored items, "items" has their keys.
        A retrieval (`items="all"`) and a request to a pipeline have no `inputs`, and get only "items".
        With `explain`, "model_inputs" has each feature as the model got it.
        Calls with the same `route_key`, such as a user's id, get the same version of a canary.
        """
        budget = Budget(self._timeout if timeout is None else timeout, self._retries)
        ranking = {"top_k": top_k, "rank_by": rank_by, "items": items, "filter": filter, "exclude": exclude}
        body = encode_body(inputs, shared, rows, outputs, **ranking, explain=explain or None)
        call = Call(budget, body, model, version, request_id, route_key)
        while True:
            try:
                return self._attempt(call)
            except SerrateError as error:
                time.sleep(call.pause_after(error))

    def _attempt(self, call: Call) -> Prediction:
        if self._pid != os.getpid():  # on its parent's connections, a forked process could read the parent's answers
            self._http, self._pid = httpx.Client(**self._options), os.getpid()
        request = self._http.build_request("POST", call.route, content=call.body, headers=call.headers())
        with _own_errors(call, request.url), within(call.budget, request):
            response = self._http.send(request)
        return call.read(response.status_code, response.headers, response.content)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. The tasks of one event loop may share it."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        tls: ssl.SSLContext | None = None,
        timeout: float = 10.0,
        retries: int = 3,
        max_connections: int = 64,
    ) -> None:
        self._timeout, self._retries = timeout, retries
        self._http = httpx.AsyncClient(**_pool_options(url, api_key, tls, max_connections))

    async def predict(
        self,
        inputs: Inputs | None = None,
        *,
        shared: Mapping[str, Any] | None = None,
        rows: int | None = None,
        outputs: Sequence[str] | None = None,
        top_k: int | None = None,
        rank_by: str | Mapping[str, float] | None = None,
        items: Literal["all"] | None = None,
        filter: Mapping[str, Any] | None = None,
        exclude: Any = None,
        explain: bool = False,
        model: str | None = None,
        version: str | int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        route_key: str | int | None = None,
    ) -> Prediction:
        """As `Client.predict`."""
        budget = Budget(self._timeout if timeout is None else timeout, self._retries)
        ranking = {"top_k": top_k, "rank_by": rank_by, "items": items, "filter": filter, "exclude": exclude}
        body = encode_body(inputs, shared, rows, outputs, **ranking, explain=explain or None)
        call = Call(budget, body, model, version, request_id, route_key)
        while True:
            try:
                return await self._attempt(call)
            except SerrateError as error:
                await asyncio.sleep(call.pause_after(error))

    async def _attempt(self, call: Call) -> Prediction:
        request = self._http.build_request("POST", call.route, content=call.body, headers=call.headers())
        with _own_errors(call, request.url):
            async with asyncio.timeout(call.budget.seconds_left()):
                response = await self._http.send(request)
        return call.read(response.status_code, response.headers, response.content)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _pool_options(url: str, api_key: str | None, tls: ssl.SSLContext | None, max_connections: int) -> dict[str, Any]:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ValueError(f"url is malformed: {error}") from None
    if address.scheme not in ("http", "https") or not address.host or address.query:
        raise ValueError("url must look like http://host:8000 or https://host/prefix")
    if tls is not None and address.scheme != "https":
        raise ValueError("tls needs a url that starts with https://")
    if max_connections < 1:
        raise ValueError("max_connections must be at least 1")
    headers = {}
    if api_key is not None:
        key = api_key.strip()
        if not key or not key.isprintable():  # httpx's own complaint would quote the key
            raise ValueError("api_key is empty, or holds a control character")
        headers[b"Authorization"] = f"Bearer {key}".encode()
    limits = httpx.Limits(max_connections=max_connections, max_keepalive_connections=max_connections)
    return {"base_url": address, "headers": headers, "verify": tls or True, "limits": limits, "timeout": None}


@contextmanager
def _own_errors(call: Call, url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise call.budget.exceeded() from error
    except httpx.DecodingError as error:
        raise UnexpectedResponse(f"the answer's compression is broken: {error}") from error
    except (httpx.TransportError, ssl.SSLError) as error:
        call.budget.seconds_left()  # past the deadline, that is the cause
        cause = str(error) or "the connection was lost"
        raise ConnectionFailed(f"no answer from {url.netloc.decode()}: {cause}") from error
