"""The predict routes on the `/docs` page, with the schemas of the models that are loaded."""

from typing import Any
from urllib.parse import quote

from serrate.http.status import STATUS, CallerLeft, MethodNotAllowed, RouteNotFound
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.wire.request import Encoding
from serrate.wire.schema import ERROR_SCHEMA, example_request, request_schema, response_schema

Json = dict[str, Any]

HEADERS = [
    {"name": "X-Timeout-Ms", "in": "header", "schema": {"type": "number"}, "description": "Give up after this long."},
    {"name": "X-Request-Id", "in": "header", "schema": {"type": "string"}, "description": "Echoed in the answer."},
]
NEVER_ANSWERED = {CallerLeft.code, MethodNotAllowed.code, RouteNotFound.code}


def with_predict_routes(document: Json, catalogue: Catalogue) -> Json:
    """A copy of FastAPI's `document`, which knows only its own routes."""
    schemas: Json = document.get("components", {}).get("schemas", {}) | {"Error": ERROR_SCHEMA}
    paths: Json = {}
    for number, model in enumerate(catalogue):
        request, response = f"Request{number or ''}", f"Response{number or ''}"
        schemas[request] = request_schema(model.signature, model.limits, model.rules)
        schemas[response] = response_schema(model.signature)
        operation = {"post": _operation(model, request, response)}
        named = f"/models/{quote(model.name)}"
        if catalogue.default == model.name or (catalogue.default is None and len(catalogue) == 1):
            paths["/predict"] = operation
        paths[f"{named}/predict"] = paths[f"{named}/versions/{quote(model.version)}/predict"] = operation
    return document | {"paths": paths | document["paths"], "components": {"schemas": schemas}}


def _operation(model: Model, request: str, response: str) -> Json:
    responses = {"200": {"description": "An entry per row for each output.", "content": _content(response)}}
    for status in sorted({status for code, status in STATUS.items() if code not in NEVER_ANSWERED}):
        codes = ", ".join(code for code in STATUS if STATUS[code] == status and code not in NEVER_ANSWERED)
        responses[str(status)] = {"description": codes, "content": _content("Error")}
    content = _content(request)
    content[Encoding.JSON.value]["example"] = example_request(model.signature, model.rules)
    return {
        "tags": ["predict"],
        "summary": f"Score rows on {model.name}, version {model.version}",
        "parameters": HEADERS,
        "requestBody": {"required": True, "content": content},
        "responses": responses,
    }


def _content(schema: str) -> Json:
    return {encoding.value: {"schema": {"$ref": f"#/components/schemas/{schema}"}} for encoding in Encoding}
