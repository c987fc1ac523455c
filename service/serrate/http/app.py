"""The whole ASGI app: the predict routes in front, and FastAPI for all the others."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from serrate import __version__
from serrate.config import Settings
from serrate.errors import RequestError
from serrate.http.openapi import with_predict_routes
from serrate.http.predict import PredictRoutes
from serrate.http.status import MethodNotAllowed, RouteNotFound, error_reply
from serrate.serving.catalogue import Catalogue
from serrate.serving.description import describe
from serrate.telemetry.prometheus import MEDIA_TYPE, Exposition
from serrate.wire.schema import example_request


def create_app(catalogue: Catalogue, settings: Settings) -> ASGIApp:
    api = FastAPI(title="serrate", version=__version__, redoc_url=None)
    _add_models(api, catalogue)
    _add_operations(api, catalogue)
    _add_errors(api)
    without_predict = api.openapi
    api.openapi = lambda: with_predict_routes(without_predict(), catalogue)  # type: ignore[method-assign]
    return PredictRoutes(catalogue, settings.max_body_bytes, api)


# Every route is `async`, so that it reads the catalogue and the metrics on the loop that writes them.


def _add_models(api: FastAPI, catalogue: Catalogue) -> None:
    @api.get("/models", tags=["models"])
    async def list_models() -> dict[str, Any]:
        """Every loaded model, described in full."""
        return {"models": [describe(model) for model in catalogue]}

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
        return example_request(catalogue.resolve(name).signature)


def _add_operations(api: FastAPI, catalogue: Catalogue) -> None:
    exposition = Exposition(catalogue.snapshot)

    @api.get("/health/live", tags=["operations"])
    async def live() -> dict[str, str]:
        """200 while the process answers, even while it loads."""
        return {"status": "live"}

    @api.get("/health/ready", tags=["operations"])
    async def ready() -> dict[str, str]:
        """200 once the model is loaded and warm; 503 before that, while draining, and if the device is lost."""
        catalogue.require_ready()
        return {"status": "ready"}

    @api.get("/metrics", tags=["operations"], response_class=Response)
    async def metrics() -> Response:
        """Prometheus text."""
        return Response(exposition.text(), media_type=MEDIA_TYPE)


def _add_errors(api: FastAPI) -> None:
    @api.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        status, headers, body = error_reply(error, dict(request.headers.raw).get(b"accept"))
        return Response(body, status, {name.decode(): value.decode() for name, value in headers})

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        kind = MethodNotAllowed if error.status_code == 405 else RouteNotFound
        message = f"there is no route {request.method} {request.scope['path']!r:.80}; /docs lists the routes"
        response: Response = await refuse(request, kind(message))
        response.headers.update(error.headers or {})
        return response
