"""gRPC's standard health service, which gives the server's readiness."""

import asyncio
from typing import Any

import grpc

from serrate.errors import RequestError
from serrate.server.grpc.call import Context, parsed, read, refusal
from serrate.server.grpc.messages import INFERENCE
from serrate.server.grpc.protos import declare
from serrate.serving.call import Gateway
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


def health_service(gateway: Gateway) -> grpc.GenericRpcHandler:
    catalogue = gateway.catalogue
    request_type, response_type = _MESSAGES["HealthCheckRequest"], _MESSAGES["HealthCheckResponse"]

    def status_of(service: str) -> str:
        if service not in ("", INFERENCE):
            return "SERVICE_UNKNOWN"
        return "SERVING" if is_ready(catalogue) else "NOT_SERVING"

    async def check(_: object, context: Context) -> bytes:
        try:
            status = status_of(parsed(request_type, await read(context, gateway)).service)
        except RequestError as error:
            return refusal(context, error)
        if status == "SERVICE_UNKNOWN":
            await context.abort(grpc.StatusCode.NOT_FOUND, f"ask about {INFERENCE}, or leave the service empty")
        return bytes(response_type(status=status).SerializeToString())

    async def watch(_: object, context: Context) -> None:
        """Ends with the drain, which it would otherwise hold up."""
        try:
            service, told = parsed(request_type, await read(context, gateway)).service, None
        except RequestError as error:
            refusal(context, error)
            return
        while (status := status_of(service)) != told or not catalogue.draining:
            if status != told:
                await context.write(response_type(status=(told := status)).SerializeToString())
            await asyncio.sleep(WATCH_SECONDS)

    methods: Any = {
        "Check": grpc.stream_unary_rpc_method_handler(check),
        "Watch": grpc.stream_stream_rpc_method_handler(watch),
    }
    return grpc.method_handlers_generic_handler(HEALTH, methods)
