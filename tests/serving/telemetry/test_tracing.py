"""Spans, as a collector on loopback receives them."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from serrate.serving.telemetry.metrics import Stages
from serrate.serving.telemetry.tracing import check_tracing, start_tracing, trace_id_in
from tests.server.grpc.calls import Stub, connect, rows
from tests.server.http.gated import FAIL, gated
from tests.server.http.test_predict import row

SCORED, FAILED, UNSAMPLED, PARENT = "a1" * 16, "b2" * 16, "c3" * 16, "d4" * 8
OVER_GRPC = "e5" * 16
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@contextmanager
def over_http(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(otlp.ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield {ENDPOINT: f"http://127.0.0.1:{collector.server_port}"}
        collector.shutdown()


@contextmanager
def over_grpc(received):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _):
            received.extend(request.resource_spans)
            return otlp.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield {ENDPOINT: f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    collector.stop(0).wait()


def attributes(of):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in of.attributes}


def spans_of(received, trace_id):
    spans = [span for resource in received for scope in resource.scope_spans for span in scope.spans]
    return {span.name: span for span in spans if span.trace_id.hex() == trace_id}


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "collector"), [("whole", over_grpc), ("split", over_http)])
def test_a_request_and_its_stages_join_the_callers_trace(tmp_path, layout, collector):
    received, flags = [], ("--layout", layout, "--grpc-port", 0, "--access-log", "--log-format", "json")
    requests = [(2, f"00-{SCORED}-{PARENT}-01"), (FAIL, f"00-{FAILED}-{PARENT}-01"), (2, f"00-{UNSAMPLED}-{PARENT}-00")]
    # With so long a delay, spans leave only because the server stops.
    with collector(received) as env, gated(tmp_path, *flags, env=env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}) as server:
        with connect(server) as channel:
            Stub(channel).ModelInfer(rows(2), metadata=[("traceparent", f"00-{OVER_GRPC}-{PARENT}-01")])
        for x, parent in [*requests, (2, "nonsense")]:
            server.client.post("/predict", json=row(x), headers={"traceparent": parent, "tracestate": "shop=7"})
        lines = [json.loads(line) for line in server.output.splitlines()]

    *callers, fresh = [line["trace_id"] for line in lines if line["message"] == "predict"]
    assert callers == [OVER_GRPC, SCORED, FAILED, UNSAMPLED]
    assert spans_of(received, OVER_GRPC).keys() == {"predict", *Stages._fields}
    assert attributes(received[0].resource)["service.name"] == "serrate"
    spans = spans_of(received, SCORED)
    request, stages = spans["predict"], [spans[name] for name in Stages._fields]
    assert (request.parent_span_id.hex(), request.trace_state, request.kind) == (
        PARENT,
        "shop=7",
        Span.SPAN_KIND_SERVER,
    )
    assert {"serrate.model": "toy", "serrate.status": 200}.items() <= attributes(request).items()
    assert {stage.parent_span_id for stage in stages} == {request.span_id}
    times = [time for stage in stages for time in (stage.start_time_unix_nano, stage.end_time_unix_nano)]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    assert spans["run"].end_time_unix_nano > spans["run"].start_time_unix_nano
    assert spans_of(received, FAILED)["predict"].status == Status(code=Status.STATUS_CODE_ERROR, message="model_error")
    assert not spans_of(received, UNSAMPLED)
    assert spans_of(received, fresh)["predict"].parent_span_id == b""


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_no_request_and_no_shutdown(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {ENDPOINT: f"http://127.0.0.1:{silent.getsockname()[1]}", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        env |= {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4"}
        with gated(tmp_path, "--drain-seconds", 600, env=env) as server:
            assert [server.predict(row(x))["score"] for x in range(50)] == [[x] for x in range(50)]
            assert server.output.count("Queue full") == 1
            server.process.terminate()
            assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({}, None),
        ({ENDPOINT: " ", "OTEL_SERVICE_NAME": "ranker"}, None),
        ({ENDPOINT: "unused", "OTEL_SDK_DISABLED": "True"}, None),
        ({ENDPOINT: "unused", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "there is no default"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp, console or none"),
        ({ENDPOINT: "unused", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "must be http/protobuf or grpc"),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
    ],
)
def test_tracing_is_off_unless_it_is_properly_asked_for(monkeypatch, caplog, env, complaint):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    check_tracing()
    assert start_tracing() is None
    assert [complaint in message for message in caplog.messages] == [True] * bool(complaint)


def test_without_the_extra_the_log_says_how_to_get_it(monkeypatch, caplog):
    monkeypatch.setenv(ENDPOINT, "unused")
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    check_tracing()
    assert start_tracing() is None
    assert "pip install '.[otel]'" in caplog.text


@pytest.mark.slow
def test_when_it_is_off_opentelemetry_is_not_imported():
    code = "import sys, serrate.server.processes.main as main; main.start_tracing(); print(*sys.modules)"
    assert "opentelemetry.sdk" not in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("header", "expected"),
    [(f"00-{SCORED}-{PARENT}-00", SCORED), (f"00-{'0' * 32}-{PARENT}-01", None), (f"00-{SCORED}", None), ("", None)],
)
def test_the_log_gets_a_valid_trace_id_even_without_tracing(header, expected):
    assert trace_id_in({b"traceparent": header.encode()}) == expected
