"""The Open Inference Protocol's routes for health and metadata. `predict.py` has the one that scores."""

from typing import Any

from fastapi import FastAPI

from serrate.errors import NotReady
from serrate.serving.catalogue import Catalogue
from serrate.serving.metadata import SERVER, metadata_of
from serrate.serving.model import Model

PREFIX = "/v2"
BINARY = "application/octet-stream"


def add_open_inference(api: FastAPI, catalogue: Catalogue) -> None:
    """Health and metadata."""

    def get(path: str, **options: Any) -> Any:
        return api.get(PREFIX + path, tags=["open inference"], **options)

    async def server_live() -> dict[str, bool]:
        if catalogue.not_live:
            raise NotReady(catalogue.not_live)
        return {"live": True}

    async def server_ready() -> dict[str, bool]:
        _require_ready(catalogue)
        return {"ready": True}

    async def server_metadata() -> dict[str, Any]:
        return SERVER

    async def model_metadata(name: str) -> dict[str, Any]:
        """The model's tensors, and the versions that serve."""
        return metadata_of(catalogue, name)

    async def version_metadata(name: str, version: str) -> dict[str, Any]:
        return metadata_of(catalogue, name, version)

    async def model_ready(name: str) -> dict[str, Any]:
        return _readiness(catalogue, catalogue.resolve(name))

    async def version_ready(name: str, version: str) -> dict[str, Any]:
        return _readiness(catalogue, catalogue.resolve(name, version))

    get("/health/live")(server_live)
    get("/health/ready")(server_ready)
    get("")(server_metadata)
    get("/", include_in_schema=False)(server_metadata)  # the specification's spelling; tritonclient has the other
    get("/models/{name}")(model_metadata)
    get("/models/{name}/ready")(model_ready)
    get("/models/{name}/versions/{version}")(version_metadata)
    get("/models/{name}/versions/{version}/ready")(version_ready)


def _require_ready(catalogue: Catalogue) -> None:
    if reason := catalogue.leaving or catalogue.not_ready:
        raise NotReady(reason)


def _readiness(catalogue: Catalogue, model: Model) -> dict[str, Any]:
    _require_ready(catalogue)
    model.require_ready()
    return {"name": model.name, "ready": True}
