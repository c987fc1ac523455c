"""The OpenAPI document: FastAPI's own routes with their errors, and each loaded model's with its schemas."""

import copy
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple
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
from serrate.serving.description import example_feed, stage_versions
from serrate.serving.model import Model
from serrate.serving.pages import ModelPage, ModelsPage
from serrate.serving.pipelines import PipelineModel
from serrate.wire.feed_schema import FeedSchema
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
    {
        "name": "X-Route-Key",
        "in": "header",
        "schema": {"type": "string"},
        "description": "Requests with the same key, such as a user's id, get the same version of a canary.",
    },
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


class Bodies(NamedTuple):
    """Of one route that scores."""

    request: Json
    example: Json
    response: Json


def complete(own: Json, catalogue: Catalogue, needs_key: bool) -> Json:
    """A copy of FastAPI's `own` document, which knows neither the models nor the errors."""
    references, pages = msgspec.json.schema_components(PAGES.values(), ref_template="#/components/schemas/{name}")
    schemas: Json = {"Error": ERROR_SCHEMA, **pages}
    paths: Json = {}
    for number, model in enumerate(catalogue):
        with suppress(NotReady):  # a pipeline has no schemas while a stage of it does not serve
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

    plain, tensors = _pipeline_bodies(model) if isinstance(model, PipelineModel) else _model_bodies(model)
    predict = _scoring(
        f"{'Get a feed from' if model.info.stages else 'Score rows on'} {model.name}, version {model.version}",
        "predict",
        content("Request", plain.request, *Encoding),
        plain.example,
        content("Response", plain.response, *Encoding),
    )
    infer = _scoring(
        f"Score tensors on {model.name}, version {model.version}",
        "open inference",
        content("InferRequest", tensors.request, Encoding.JSON),
        tensors.example,
        content("InferResponse", tensors.response, Encoding.JSON) | {BINARY: {}},
    )
    is_default = catalogue.default == model.name or (catalogue.default is None and len(catalogue) == 1)
    paths = {"/predict": predict} if is_default else {}
    named = f"/models/{quote(model.name)}"
    for stem in (named, f"{named}/versions/{quote(model.version)}"):
        paths |= {f"{stem}/predict": predict, f"{PREFIX}{stem}/infer": infer}
    return paths


def _model_bodies(model: Model) -> tuple[Bodies, Bodies]:
    """Those of `predict`, and those of `infer`."""
    signature, rules, tensors, items = model.signature, model.rules, model.tensors, model.info.items
    request = request_schema(signature, model.limits, rules, model.decoder.spec.ignores_unknown, items)
    return Bodies(request, example_request(signature, rules), response_schema(signature, items)), Bodies(
        infer_request_schema(tensors, rules, items),
        example_infer_request(tensors, signature, rules),
        infer_response_schema(tensors, bool(items)),
    )


def _pipeline_bodies(pipeline: PipelineModel) -> tuple[Bodies, Bodies]:
    """Likewise. Raises `NotReady`."""
    stages = stage_versions(pipeline)
    feed, example = FeedSchema(stages), example_feed([versions[0] for versions in stages], pipeline.info)
    parameters = {name: value for name, value in example.items() if name != "shared"}
    return (
        Bodies(feed.request(needs_top_k=pipeline.info.stages[-1].top_k is None), example, feed.response()),
        Bodies(
            feed.infer_request(), {"inputs": feed.example_inputs(), "parameters": parameters}, feed.infer_response()
        ),
    )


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
