"""The FastAPI app, which has every route but those that score."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from serrate import __version__
from serrate.errors import MethodNotAllowed, RequestError, RouteNotFound
from serrate.server.http.open_inference import PREFIX, add_open_inference
from serrate.server.http.openapi import OPEN_ROUTES, complete
from serrate.server.http.replies import error_reply, to_pairs
from serrate.serving.call import Gateway
from serrate.serving.catalogue import Catalogue
from serrate.serving.description import describe, describe_all, example_for
from serrate.serving.telemetry.prometheus import MEDIA_TYPE

Metrics = Callable[[], Awaitable[bytes]]
"""Fetches the whole server's Prometheus text."""


def create_app(gateway: Gateway, metrics: Metrics) -> ASGIApp:
    catalogue = gateway.catalogue

    async def authorize(request: Request) -> None:
        if request.scope["path"] not in OPEN_ROUTES:
            gateway.keys.require(dict(request.headers.raw))

    api = FastAPI(
        title="serrate", version=__version__, redoc_url=None, openapi_url=None, dependencies=[Depends(authorize)]
    )
    _add_models(api, catalogue)
    _add_operations(api, catalogue, metrics)
    add_open_inference(api, catalogue)
    _add_errors(api)
    _add_docs(api, catalogue, bool(gateway.keys))

    async def with_head(scope: Scope, receive: Receive, send: Send) -> None:
        """HEAD is GET, and whoever writes the answer leaves its body out."""
        await api(dict(scope, method="GET") if scope.get("method") == "HEAD" else scope, receive, send)

    return with_head


# Every route is `async`, so that it reads the catalogue and the metrics on the loop that writes them.


def _add_models(api: FastAPI, catalogue: Catalogue) -> None:
    @api.get("/models", tags=["models"])
    async def list_models() -> dict[str, Any]:
        """Every version that serves, described in full, and why any other does not."""
        return describe_all(catalogue)

    @api.get("/models/{name}", tags=["models"])
    async def describe_model(name: str) -> dict[str, Any]:
        """Features, id ranges, outputs, batch limits and a request that works."""
        return describe(catalogue.resolve(name))

    @api.get("/models/{name}/versions/{version}", tags=["models"])
    async def describe_version(name: str, version: str) -> dict[str, Any]:
        return describe(catalogue.resolve(name, version))

    @api.get("/models/{name}/example", tags=["models"])
    async def example(name: str) -> dict[str, Any]:
        """A request that works, ready to send."""
        return example_for(catalogue.resolve(name))


def _add_operations(api: FastAPI, catalogue: Catalogue, fetch: Metrics) -> None:
    @api.get("/health/live", tags=["operations"])
    async def live() -> dict[str, str]:
        """200 even while it loads; 503 once restarting its own processes has not helped."""
        catalogue.require_live()
        return {"status": "live"}

    @api.get("/health/ready", tags=["operations"])
    async def ready() -> dict[str, str]:
        """200 once the model is loaded and warm; 503 before that, while draining, and if the device is lost."""
        catalogue.require_ready()
        return {"status": "ready"}

    @api.get("/metrics", tags=["operations"], response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus text."""
        return Response(await fetch(), media_type=MEDIA_TYPE)


def _add_docs(api: FastAPI, catalogue: Catalogue, needs_key: bool) -> None:
    """FastAPI's own routes for these would need no key, and would not know the models."""

    @api.get("/openapi.json", include_in_schema=False)
    async def document() -> dict[str, Any]:
        return complete(api.openapi(), catalogue, needs_key)

    @api.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="serrate")


def _add_errors(api: FastAPI) -> None:
    @api.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        accept = None if request.scope["path"].startswith(PREFIX) else dict(request.headers.raw).get(b"accept")
        status, headers, body = error_reply(error, accept)
        return Response(body, status, {name.decode(): value.decode() for name, value in to_pairs(headers)})

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        kind = MethodNotAllowed if error.status_code == 405 else RouteNotFound
        message = f"there is no route {request.method} {request.scope['path']!r:.80}; /docs lists the routes"
        response: Response = await refuse(request, kind(message))
        response.headers.update(error.headers or {})
        return response
