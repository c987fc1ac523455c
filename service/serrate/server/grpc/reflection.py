"""gRPC's reflection service, by which tools such as grpcurl learn the messages.

grpcio-reflection lacks version 1, and each release of it needs one major version of protobuf.
"""

from collections.abc import Sequence
from typing import Any

import grpc

from serrate.errors import RequestError
from serrate.server.grpc.call import Context, NoMessage, inflated, parsed, read, refusal
from serrate.server.grpc.protos import POOL, declare
from serrate.serving.call import Gateway

NOT_FOUND = 5  # the status code

_METHODS = {"ServerReflectionInfo": "stream ServerReflectionRequest -> stream ServerReflectionResponse"}
_TYPES = {
    "ServerReflectionRequest": """string host, reserved, oneof string file_by_filename,
        oneof string file_containing_symbol, oneof ExtensionRequest file_containing_extension,
        oneof string all_extension_numbers_of_type, oneof string list_services""",
    "ExtensionRequest": "string containing_type, int32 extension_number",
    "ServerReflectionResponse": """string valid_host, ServerReflectionRequest original_request, reserved,
        oneof FileDescriptorResponse file_descriptor_response,
        oneof ExtensionNumberResponse all_extension_numbers_response,
        oneof ListServiceResponse list_services_response, oneof ErrorResponse error_response""",
    "FileDescriptorResponse": "repeated bytes file_descriptor_proto",
    "ExtensionNumberResponse": "string base_type_name, repeated int32 extension_number",
    "ListServiceResponse": "repeated ServiceResponse service",
    "ServiceResponse": "string name",
    "ErrorResponse": "int32 error_code, string error_message",
}
_VERSIONS = {
    name: declare(name, _METHODS, _TYPES)
    for name in ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
}


def reflection_services(gateway: Gateway, others: Sequence[str]) -> list[grpc.GenericRpcHandler]:
    return [_service(gateway, name, [*others, *_VERSIONS]) for name in _VERSIONS]


def _service(gateway: Gateway, name: str, listed: list[str]) -> grpc.GenericRpcHandler:
    request_type, response_type = (_VERSIONS[name][f"ServerReflection{kind}"] for kind in ("Request", "Response"))

    async def info(_: object, context: Context) -> None:
        """Only the first message has a time limit. The relay keeps the others small."""
        try:
            request = parsed(request_type, await read(context, gateway))
            while True:
                response = response_type(valid_host=request.host, original_request=request, **_answer(request, listed))
                await context.write(response.SerializeToString())
                if not isinstance(body := await context.read(), bytes):
                    return
                request = parsed(request_type, await inflated(body, gateway.admission))
        except NoMessage:
            return
        except RequestError as error:
            refusal(context, error)

    handler: Any = grpc.stream_stream_rpc_method_handler(info)
    return grpc.method_handlers_generic_handler(name, dict.fromkeys(_METHODS, handler))


def _answer(request: Any, services: list[str]) -> dict[str, Any]:
    try:
        match request.WhichOneof("choice"):
            case "list_services":
                return {"list_services_response": {"service": [{"name": name} for name in services]}}
            case "all_extension_numbers_of_type":
                extended = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
                return {"all_extension_numbers_response": {"base_type_name": extended.full_name}}
            case "file_by_filename":
                file = POOL.FindFileByName(request.file_by_filename)
            case _:
                owner = request.file_containing_symbol.rpartition(".")[0]  # the pool finds no method by its name
                file = POOL.FindFileContainingSymbol(owner if owner in services else request.file_containing_symbol)
    except KeyError:
        return {"error_response": {"error_code": NOT_FOUND, "error_message": "there is no such file or symbol"}}
    return {"file_descriptor_response": {"file_descriptor_proto": [file.serialized_pb]}}
