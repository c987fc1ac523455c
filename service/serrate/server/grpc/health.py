"""gRPC's standard health service, which gives the server's readiness."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from serrate.server.grpc.call import Context
from serrate.server.grpc.messages import INFERENCE
from serrate.server.grpc.protos import declare
from serrate.serving.catalogue import Catalogue

HEALTH = "grpc.health.v1.Health"
WATCH_SECONDS = 0.2

_MESSAGES = declare(
    HEALTH,
    {"Check": "HealthCheckRequest -> HealthCheckResponse", "Watch": "HealthCheckRequest -> stream HealthCheckResponse"},
    {
        "HealthCheckRequest": "string service",
        "HealthCheckResponse": "ServingStatus status",
        "HealthCheckResponse.ServingStatus": "enum UNKNOWN SERVING NOT_SERVING SERVICE_UNKNOWN",
    },
)


def is_ready(catalogue: Catalogue) -> bool:
    return not (catalogue.leaving or catalogue.not_ready)


def health_service(catalogue: Catalogue) -> grpc.GenericRpcHandler:
    request_type, response_type = _MESSAGES["HealthCheckRequest"], _MESSAGES["HealthCheckResponse"]

    def status_of(service: str) -> str:
        if service not in ("", INFERENCE):
            return "SERVICE_UNKNOWN"
        return "SERVING" if is_ready(catalogue) else "NOT_SERVING"

    async def check(request: Any, context: Context) -> Any:
        if (status := status_of(request.service)) == "SERVICE_UNKNOWN":
            await context.abort(grpc.StatusCode.NOT_FOUND, f"ask about {INFERENCE}, or leave the service empty")
        return response_type(status=status)

    async def watch(request: Any, _: Context) -> AsyncIterator[Any]:
        """Ends with the drain, which it would otherwise hold up."""
        told = None
        while (status := status_of(request.service)) != told or not catalogue.draining:
            if status != told:
                yield response_type(status=(told := status))
            await asyncio.sleep(WATCH_SECONDS)

    codec = request_type.FromString, response_type.SerializeToString
    methods = {
        "Check": grpc.unary_unary_rpc_method_handler(check, *codec),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *codec),
    }
    return grpc.method_handlers_generic_handler(HEALTH, methods)
