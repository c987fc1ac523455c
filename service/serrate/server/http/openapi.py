"""The OpenAPI document: FastAPI's own routes with their errors, and each loaded model's with its schemas."""

import copy
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

import msgspec

from serrate.errors import (
    CallerLeft,
    MethodNotAllowed,
    ModelNotFound,
    NotReady,
    RequestError,
    RouteNotFound,
    Unauthorized,
)
from serrate.server.http.open_inference import BINARY, PREFIX
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.serving.pages import ModelPage, ModelsPage
from serrate.wire.oip.schema import example_infer_request, infer_request_schema, infer_response_schema
from serrate.wire.request import Encoding
from serrate.wire.schema import ERROR_SCHEMA, example_request, request_schema, response_schema

Json = dict[str, Any]

MILLISECONDS = r"[0-9]{1,12}(\.[0-9]{1,20})?"
HEADERS = [
    {
        "name": "X-Timeout-Ms",
        "in": "header",
        "schema": {"type": "string", "pattern": f"^{MILLISECONDS}$"},
        "description": "Give up after this many milliseconds.",
    },
    {"name": "X-Request-Id", "in": "header", "schema": {"type": "string"}, "description": "Echoed in the answer."},
]
REVISION = {"X-Model-Revision": {"schema": {"type": "string"}, "description": "The revision that scored them."}}
KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}
OPEN_ROUTES = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/metrics"})
"""They need no key."""
PAGES = {"/models": ModelsPage, "/models/{name}": ModelPage, "/models/{name}/versions/{version}": ModelPage}
STATUS = {kind.code: kind.status for kind in RequestError.__subclasses__()}
SCORING_CODES = STATUS.keys() - {CallerLeft.code, MethodNotAllowed.code, RouteNotFound.code, Unauthorized.code}


def complete(own: Json, catalogue: Catalogue, needs_key: bool) -> Json:
    """A copy of FastAPI's `own` document, which knows neither the models nor the errors."""
    references, pages = msgspec.json.schema_components(PAGES.values(), ref_template="#/components/schemas/{name}")
    schemas: Json = {"Error": ERROR_SCHEMA, **pages}
    paths: Json = {}
    for number, model in enumerate(catalogue):
        paths |= _model_paths(model, catalogue, schemas, str(number or ""))
    for path, item in copy.deepcopy(own["paths"]).items():
        _correct(path, item["get"], next(iter(catalogue), None))
        paths[path] = item
    for path, reference in zip(PAGES, references, strict=True):
        paths[path]["get"]["responses"]["200"]["content"] = {Encoding.JSON.value: {"schema": reference}}
    if needs_key:
        for path in paths.keys() - OPEN_ROUTES:
            for operation in paths[path].values():
                operation["security"] = [{name: []} for name in KEY_SCHEMES]
                operation["responses"] |= _errors([Unauthorized.code])
    components = {"schemas": schemas} | ({"securitySchemes": KEY_SCHEMES} if needs_key else {})
    return own | {"paths": paths, "components": components}


def _correct(path: str, operation: Json, model: Model | None) -> None:
    """FastAPI promises a 422 of its own, which no name can cause."""
    codes = [NotReady.code] if "/health/" in path else []
    for parameter in operation.get("parameters", ()):
        codes = [NotReady.code, ModelNotFound.code, RouteNotFound.code]
        parameter["schema"]["pattern"] = "^[^/]+$"
        if model:
            parameter["example"] = getattr(model, parameter["name"])
    operation["responses"] = {"200": operation["responses"]["200"]} | _errors(codes)


def _model_paths(model: Model, catalogue: Catalogue, schemas: Json, suffix: str) -> Json:
    """Adds what they refer to to `schemas`."""

    def content(name: str, schema: Json, *encodings: Encoding) -> Json:
        schemas[name + suffix] = schema
        return _content(name + suffix, encodings)

    signature, rules, tensors = model.signature, model.rules, model.tensors
    predict = _scoring(
        f"Score rows on {model.name}, version {model.version}",
        "predict",
        content(
            "Request",
            request_schema(signature, model.limits, rules, model.decoder.spec.ignores_unknown, bool(model.info.items)),
            *Encoding,
        ),
        example_request(signature, rules),
        content("Response", response_schema(signature), *Encoding),
    )
    infer = _scoring(
        f"Score tensors on {model.name}, version {model.version}",
        "open inference",
        content("InferRequest", infer_request_schema(tensors), Encoding.JSON),
        example_infer_request(tensors, signature, rules),
        content("InferResponse", infer_response_schema(tensors), Encoding.JSON) | {BINARY: {}},
    )
    is_default = catalogue.default == model.name or (catalogue.default is None and len(catalogue) == 1)
    paths = {"/predict": predict} if is_default else {}
    named = f"/models/{quote(model.name)}"
    for stem in (named, f"{named}/versions/{quote(model.version)}"):
        paths |= {f"{stem}/predict": predict, f"{PREFIX}{stem}/infer": infer}
    return paths


def _scoring(summary: str, tag: str, request: Json, example: Json, response: Json) -> Json:
    request[Encoding.JSON.value]["example"] = example
    operation = {
        "tags": [tag],
        "summary": summary,
        "description": "A body that fits the schema still gets 422 where its fields disagree, as in their lengths.",
        "parameters": HEADERS,
        "requestBody": {"required": True, "content": request},
        "responses": {"200": {"description": "The scores of each row.", "headers": REVISION, "content": response}}
        | _errors(SCORING_CODES),
    }
    return {"post": operation}


def _errors(codes: Collection[str]) -> Json:
    return {
        str(status): {
            "description": ", ".join(code for code in STATUS if STATUS[code] == status and code in codes),
            "content": _content("Error", list(Encoding)),
        }
        for status in sorted({STATUS[code] for code in codes})
    }


def _content(schema: str, encodings: Collection[Encoding]) -> Json:
    return {encoding.value: {"schema": {"$ref": f"#/components/schemas/{schema}"}} for encoding in encodings}
