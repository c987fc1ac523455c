"""The Open Inference Protocol's service."""

from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from serrate.errors import NotReady, RequestError
from serrate.server.grpc.call import Context, GrpcCall, headers_of, read, refusal
from serrate.server.grpc.codec import target_of
from serrate.server.grpc.drain_gate import DrainGate
from serrate.server.grpc.health import is_ready
from serrate.server.grpc.messages import INFERENCE, MESSAGES
from serrate.serving.call import Gateway
from serrate.serving.catalogue import Catalogue
from serrate.serving.metadata import SERVER, metadata_of

OPEN_METHODS = ("ServerLive", "ServerReady")

Answer = Callable[[bytes], dict[str, Any]]
"""From a request to the fields of its response."""


def inference_service(gateway: Gateway, gate: DrainGate) -> grpc.GenericRpcHandler:
    catalogue = gateway.catalogue

    async def infer(_: object, context: Context) -> bytes:
        if catalogue.draining:
            await gate.hold()
        return await GrpcCall(gateway, context).run()

    async def describe(method: str, answer: Answer, _: object, context: Context) -> bytes:
        try:
            if method not in OPEN_METHODS:
                gateway.keys.require(headers_of(context))
            fields = answer(await read(context, gateway))
        except RequestError as error:
            return refusal(context, error)
        return bytes(MESSAGES[f"{method}Response"](**fields).SerializeToString())

    answers: dict[str, Answer] = {
        "ServerLive": lambda _: {"live": not catalogue.not_live},
        "ServerReady": lambda _: {"ready": is_ready(catalogue)},
        "ServerMetadata": lambda _: SERVER,
        "ModelReady": lambda body: {"ready": _model_is_ready(catalogue, body)},
        "ModelMetadata": lambda body: metadata_of(catalogue, *target_of(body)),
    }
    methods = {method: partial(describe, method, answer) for method, answer in answers.items()} | {"ModelInfer": infer}
    # On the wire, one message is a stream of one. Taken as that, a call is heard of before its message is read.
    handlers: Any = {name: grpc.stream_unary_rpc_method_handler(method) for name, method in methods.items()}
    return grpc.method_handlers_generic_handler(INFERENCE, handlers)


def _model_is_ready(catalogue: Catalogue, body: bytes) -> bool:
    try:
        catalogue.resolve(*target_of(body)).require_ready()
    except NotReady:
        return False
    return is_ready(catalogue)
