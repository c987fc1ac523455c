"""One real server's gRPC port, as tritonclient's stubs and grpcio's own clients see it."""

import threading

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2

from serrate.errors import RequestError
from serrate.server.grpc.call import STATUS_CODES
from tests.cli.test_serve import complaint
from tests.server.grpc.calls import Stub, connect, refusal, request, rows, scores, tensor
from tests.server.http.gated import FAIL, HOLD, gated

INFERENCE = "inference.GRPCInferenceService"
INFER = f"/{INFERENCE}/ModelInfer"
X = tensor("x", "FP32", [1], fp32_contents=[1])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--grpc-port", 0, "--max-rows", 50_000, "--max-body-bytes", 2**20, "--stall-seconds", 0.5)
    with gated(tmp_path_factory.mktemp("grpc"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def channel(server):
    with connect(server) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return Stub(channel)


def test_raw_tensors_get_scores_and_are_counted_with_https(server, stub):
    before = server.metric("serrate_requests_total", model="toy", status="200")
    response, call = stub.ModelInfer.with_call(rows(1, 2, id="mine"), metadata=[("x-request-id", "r-1")])
    assert (scores(response), response.id, response.model_name, response.model_version) == ([1, 2], "mine", "toy", "1")
    assert dict(call.trailing_metadata())["x-request-id"] == "r-1"
    assert server.metric("serrate_requests_total", model="toy", status="200") == before + 1


def test_a_large_compressed_request_gets_its_scores(stub):
    assert scores(stub.ModelInfer(rows(*range(40_000)), compression=grpc.Compression.Gzip)) == list(range(40_000))


@pytest.mark.parametrize(
    ("datatype", "contents"),
    [
        ("INT8", {"int_contents": [4, 7]}),
        ("INT32", {"int_contents": [4, 7]}),
        ("INT64", {"int64_contents": [4, 7]}),
        ("UINT16", {"uint_contents": [4, 7]}),
        ("UINT64", {"uint64_contents": [4, 7]}),
        ("FP64", {"fp64_contents": [4, 7]}),
        ("BYTES", {"bytes_contents": [b"4", b"7"]}),
    ],
)
def test_typed_contents_get_scores(stub, datatype, contents):
    lengths = tensor("items_lengths", "INT64", [1], int64_contents=[2])
    message = request(X, tensor("items_values", datatype, [2], **contents), lengths, outputs=[{"name": "score"}])
    response = stub.ModelInfer(message)
    assert (scores(response), len(response.outputs)) == ([1 + 1000 * (5 + 8)], 1)


def items(datatype, **contents):
    return request(X, tensor("items", datatype, [1], **contents))


INVALID = ("INVALID_ARGUMENT", "invalid_request")
REFUSALS = [
    (rows(1, model_name="other"), "NOT_FOUND", "model_not_found", "no model 'other'"),
    (rows(1, model_version="9"), "NOT_FOUND", "model_not_found", "no version '9'"),
    (items("INT64", int64_contents=[100]), "INVALID_ARGUMENT", "id_out_of_range", "items[0]: id 100"),
    (request(tensor("é" * 9000, "FP32", [0])), "INVALID_ARGUMENT", "unknown_feature", "é"),
    (request(tensor("items", "INT64", [1], int64_contents=[1])), "INVALID_ARGUMENT", "missing_feature", "x"),
    (items("INT8", int_contents=[257]), *INVALID, "items[0]: 257 is not a value of datatype INT8"),
    (items("INT64", int_contents=[1]), *INVALID, "INT64 goes in int64_contents alone"),
    (items("INT64", int64_contents=[1, 2]), *INVALID, "the contents have 2"),
    (items("BYTES", bytes_contents=[b"\xff"]), *INVALID, "not UTF-8"),
    (request(tensor("x", "FP16", [1])), *INVALID, "use raw_input_contents"),
    (request(tensor("x", "FP32", [-1])), *INVALID, "x: a shape is"),
    (request(tensor("x", "FP32", [1]), raw_input_contents=[b"abc"]), *INVALID, "takes 4 bytes"),
    (request(X, raw_input_contents=[bytes(4)]), *INVALID, "no tensor may have contents"),
    (request(X, raw_input_contents=[b"", b""]), *INVALID, "2 entries for 1 inputs"),
    (request(X | {"parameters": {"shared_memory_region": {"string_param": "a"}}}), *INVALID, "shared memory"),
    (rows(1, outputs=[{"name": "score", "parameters": {"classification": {"int64_param": 2}}}]), *INVALID, "classif"),
    (rows(np.nan), *INVALID, "not a finite"),
    (rows(*[0] * 50_001), "RESOURCE_EXHAUSTED", "too_large", "50001"),
    (request(*[{}] * 40_000), "RESOURCE_EXHAUSTED", "too_large", "or more tensors"),
    (rows(*[0] * 2**18), "RESOURCE_EXHAUSTED", "too_large", "--max-body-bytes"),
    (rows(FAIL), "INTERNAL", "model_error", "told to fail"),
]


@pytest.mark.parametrize(("message", "status", "code", "words"), REFUSALS, ids=[case[-1] for case in REFUSALS])
def test_a_bad_request_gets_its_status_and_harms_no_other(stub, message, status, code, words):
    *found, details = refusal(stub.ModelInfer, message)
    assert found == [status, code]
    assert words in details
    assert scores(stub.ModelInfer(rows(3))) == [3]


def test_every_error_has_a_status_code():
    assert {kind.status for kind in RequestError.__subclasses__()} <= STATUS_CODES.keys()


@pytest.mark.parametrize("body", [b"\xff" * 20, b"\x0a\x03toy\x2a\x02\xff\xff"])
def test_bytes_that_are_no_message_are_malformed(channel, body):
    assert refusal(channel.unary_unary(INFER), body)[:2] == ("INVALID_ARGUMENT", "malformed_body")


def test_a_message_that_never_comes_is_given_up(channel):
    done = threading.Event()
    try:
        assert refusal(channel.stream_unary(INFER), iter(done.wait, True))[:2] == (
            "DEADLINE_EXCEEDED",
            "upload_timeout",
        )
    finally:
        done.set()


def test_a_deadline_and_a_cancellation_are_each_counted_as_what_they_are(server, stub):
    server.gate.write_text("shut")
    try:
        held = stub.ModelInfer.future(rows(HOLD))
        server.wait_for(lambda: "holding" in server.output)
        assert refusal(stub.ModelInfer, rows(1), timeout=0.3)[0] == "DEADLINE_EXCEEDED"
        server.wait_for(lambda: server.metric("serrate_requests_total", model="toy", status="504") == 1, 10)
        held.cancel()
        server.wait_for(lambda: server.metric("serrate_requests_total", model="toy", status="499") == 1, 10)
    finally:
        server.gate.write_text("open")
    assert scores(stub.ModelInfer(rows(3))) == [3]


def test_metadata_and_readiness_are_those_of_http(server, stub):
    assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
    assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
    assert stub.ModelReady(service_pb2.ModelReadyRequest(name="toy", version="1")).ready
    assert refusal(stub.ModelReady, service_pb2.ModelReadyRequest(name="other"))[0] == "NOT_FOUND"
    expected = service_pb2.ServerMetadataResponse(**server.client.get("/v2").json())
    assert stub.ServerMetadata(service_pb2.ServerMetadataRequest()) == expected
    described, found = server.client.get("/v2/models/toy").json(), stub.ModelMetadata(rows())
    del described["properties"]  # which tritonclient's message lacks
    found.DiscardUnknownFields()
    assert found == service_pb2.ModelMetadataResponse(**described)
    assert refusal(stub.ModelConfig, service_pb2.ModelConfigRequest())[0] == "UNIMPLEMENTED"


def test_the_standard_health_service_answers(channel):
    check, ask = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest
    assert check(ask()).status == check(ask(service=INFERENCE)).status == health_pb2.HealthCheckResponse.SERVING
    assert refusal(check, ask(service="other"))[0] == "NOT_FOUND"


def fields_of(message):
    """All that bears on the wire, through every message that it holds."""
    return {
        field.name: (field.number, field.type, field.is_repeated, field.message_type and fields_of(field.message_type))
        for field in message.fields
        if field.name != "properties"
    }


@pytest.mark.parametrize("theirs", [service_pb2, health_pb2, reflection_pb2], ids=["inference", "health", "reflection"])
def test_reflection_gives_the_messages_that_the_real_clients_have(channel, theirs):
    (real,) = theirs.DESCRIPTOR.services_by_name.values()
    database = ProtoReflectionDescriptorDatabase(channel)
    assert real.full_name in database.get_services()
    methods = DescriptorPool(database).FindServiceByName(real.full_name).methods
    assert methods
    for method in methods:
        other = real.methods_by_name[method.name]
        assert (method.client_streaming, method.server_streaming) == (other.client_streaming, other.server_streaming)
        assert fields_of(method.input_type) == fields_of(other.input_type)
        assert fields_of(method.output_type) == fields_of(other.output_type)
        assert database.FindFileContainingSymbol(method.full_name).package == theirs.DESCRIPTOR.package


def test_a_second_server_does_not_share_the_port(server):
    port = server.grpc_address.rpartition(":")[2]
    assert complaint("--demo", "--port", 0, "--grpc-port", port).endswith("in use; choose another --grpc-port")
