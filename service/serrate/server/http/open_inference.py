"""The Open Inference Protocol's routes for health and metadata. `predict.py` has the one that scores."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from serrate.serving.catalogue import Catalogue
from serrate.serving.metadata import SERVER, metadata_of
from serrate.serving.model import Model

PREFIX = "/v2"
BINARY = "application/octet-stream"


def add_open_inference(api: FastAPI, catalogue: Catalogue) -> None:
    """Health and metadata."""

    def get(path: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
        return api.get(PREFIX + path, tags=["open inference"], **options)

    @get("/health/live")
    async def server_live() -> dict[str, bool]:
        catalogue.require_live()
        return {"live": True}

    @get("/health/ready")
    async def server_ready() -> dict[str, bool]:
        catalogue.require_ready()
        return {"ready": True}

    @get("/", include_in_schema=False)  # the specification's spelling; tritonclient has the other
    @get("")
    async def server_metadata() -> dict[str, Any]:
        return SERVER

    @get("/models/{name}")
    async def model_metadata(name: str) -> dict[str, Any]:
        """The model's tensors, and the versions that serve."""
        return metadata_of(catalogue, name)

    @get("/models/{name}/versions/{version}")
    async def version_metadata(name: str, version: str) -> dict[str, Any]:
        return metadata_of(catalogue, name, version)

    @get("/models/{name}/ready")
    async def model_ready(name: str) -> dict[str, Any]:
        return _readiness(catalogue, catalogue.resolve(name))

    @get("/models/{name}/versions/{version}/ready")
    async def version_ready(name: str, version: str) -> dict[str, Any]:
        return _readiness(catalogue, catalogue.resolve(name, version))


def _readiness(catalogue: Catalogue, model: Model) -> dict[str, Any]:
    catalogue.require_ready()
    model.require_ready()
    return {"name": model.name, "ready": True}
