"""Calls to the toy model, with tritonclient's own generated classes."""

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]  # each channel is a new connection
Stub = service_pb2_grpc.GRPCInferenceServiceStub


def connect(server):
    return grpc.insecure_channel(server.grpc_address, OPTIONS)


def tensor(name, datatype, shape, **contents):
    return {"name": name, "datatype": datatype, "shape": shape} | ({"contents": contents} if contents else {})


def request(*inputs, **fields):
    return service_pb2.ModelInferRequest(**{"model_name": "toy", "inputs": inputs} | fields)


def rows(*x, **fields):
    return request(tensor("x", "FP32", [len(x)]), raw_input_contents=[np.float32(x).tobytes()], **fields)


def scores(response):
    position = [output.name for output in response.outputs].index("score")
    return np.frombuffer(response.raw_output_contents[position], np.float32).tolist()


def refusal(method, message, **options):
    """Its status, serrate's code for it, and its message."""
    with pytest.raises(grpc.RpcError) as caught:
        method(message, **options)
    error = caught.value
    return error.code().name, dict(error.trailing_metadata() or ()).get("serrate-code"), error.details()
