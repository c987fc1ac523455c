"""The routes of the Open Inference Protocol. `PredictRoutes` admits and counts an inference as it does any other."""

import re
from functools import partial
from typing import Any

from fastapi import FastAPI

from serrate import __version__
from serrate.errors import NotReady
from serrate.http.status import CONTENT_TYPE, Reply, server_timing
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.wire.oip.request import decode_request
from serrate.wire.oip.response import encode_response
from serrate.wire.request import Encoding

PREFIX = "/v2"
INFER_ROUTE = re.compile(rf"{PREFIX}/models/([^/]+)(?:/versions/([^/]+))?/infer")
JSON_SIZE = b"inference-header-content-length"
BINARY = "application/octet-stream"


async def infer(model: Model, headers: dict[bytes, bytes], body: bytes, deadline: float) -> Reply:
    """Content-Type is not read: clients send binary tensors under any, or under none."""
    decode = partial(decode_request, model.tensors, model.decoder, headers.get(JSON_SIZE))
    answer, stages = await model.respond(body, decode, partial(encode_response, model.tensors), deadline)
    if answer.json_size is None:
        described = [CONTENT_TYPE[Encoding.JSON]]
    else:
        described = [(b"content-type", BINARY.encode()), (JSON_SIZE, b"%d" % answer.json_size)]
    return Reply(200, [*described, server_timing(stages)], answer.body)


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
        return {"name": "serrate", "version": __version__, "extensions": ["binary_tensor_data"]}

    async def model_metadata(name: str) -> dict[str, Any]:
        """The model's tensors, and the versions that serve."""
        return _metadata(catalogue.resolve(name), [model.version for model in catalogue if model.name == name])

    async def version_metadata(name: str, version: str) -> dict[str, Any]:
        return _metadata(catalogue.resolve(name, version), [version])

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
    return {"name": model.name, "ready": True}


def _metadata(model: Model, versions: list[str]) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": versions,
        "platform": "pytorch_export",
        "inputs": model.tensors.listed_inputs(),
        "outputs": model.tensors.listed_outputs(),
        "properties": model.tensors.spellings(),
    }
