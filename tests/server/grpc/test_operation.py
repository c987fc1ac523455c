"""Keys, TLS, several processes and the drain, on the gRPC port."""

import asyncio
import json
import shutil
import subprocess
from contextlib import suppress

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2

from tests.server.grpc.calls import OPTIONS, Stub, connect, refusal, rows, scores
from tests.server.http.gated import HOLD, gated

pytestmark = pytest.mark.slow

KEY = [("x-api-key", "secret")]


def certify(folder):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=serrate"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return grpc.ssl_channel_credentials((folder / "cert").read_bytes())


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_keys_and_a_certificate_that_is_renewed(tmp_path):
    def is_trusted(trust):
        with grpc.secure_channel(server.grpc_address, trust, OPTIONS) as channel, suppress(grpc.RpcError):
            return scores(Stub(channel).ModelInfer(rows(2), metadata=KEY)) == [2]

    first = certify(tmp_path)
    flags = ("--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key", "--api-key", "secret")
    with gated(tmp_path, "--grpc-port", 0, *flags, "--access-log", "--log-format", "json") as server:
        with grpc.secure_channel(server.grpc_address, first, OPTIONS) as channel:
            stub = Stub(channel)
            assert scores(stub.ModelInfer(rows(2), metadata=[("authorization", "Bearer secret")])) == [2]
            for method in (stub.ModelInfer, stub.ModelMetadata, stub.ModelReady, stub.ServerMetadata):
                for metadata in ([], [("x-api-key", "secre")]):
                    assert refusal(method, rows(2), metadata=metadata)[:2] == ("UNAUTHENTICATED", "unauthorized")
            assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        with connect(server) as plain:
            assert refusal(Stub(plain).ModelInfer, rows(2), metadata=KEY)[0] == "UNAVAILABLE"
        logged = [json.loads(line).get("status") for line in server.output.splitlines()]
        assert list(filter(None, logged)) == [200, 401, 401]

        second = certify(tmp_path)
        server.wait_for(lambda: is_trusted(second), 20)
        assert not is_trusted(first)


@pytest.mark.parametrize("layout", ["whole", "split"])
def test_every_worker_serves_and_a_drain_answers_what_is_in_hand(tmp_path, layout):
    def worker_of_a_new_caller():
        with connect(server) as channel:
            before = connections()
            assert scores(Stub(channel).ModelInfer(rows(2))) == [2]
            return {name for name, _ in connections() - before}

    def connections():
        port, children = int(server.grpc_address.rpartition(":")[2]), server.children().items()
        held = [(name, each) for name, child in children for each in child.net_connections("tcp")]
        return {(n, c.raddr) for n, c in held if c.laddr.port == port and c.status == psutil.CONN_ESTABLISHED}

    def listening():
        with connect(server) as channel, suppress(grpc.RpcError):
            return Stub(channel).ServerLive(service_pb2.ServerLiveRequest()).live

    flags = ("--grpc-port", 0, "--workers", 2, "--layout", layout, "--lame-duck-seconds", 1, "--drain-seconds", 60)
    with gated(tmp_path, *flags) as server, connect(server) as channel:
        workers = set()
        server.wait_for(lambda: workers.update(worker_of_a_new_caller()) or len(workers) == 2, 30)

        stub, status = Stub(channel), health_pb2.HealthCheckResponse
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == status.SERVING
        server.gate.write_text("shut")
        held = stub.ModelInfer.future(rows(HOLD))
        server.wait_for(lambda: "holding" in server.output)
        server.process.terminate()
        assert [each.status for each in watch] == [status.NOT_SERVING]  # it ends as the drain begins
        server.wait_for(lambda: not listening(), 20)
        server.gate.write_text("open")
        assert scores(held.result()) == [HOLD]
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.output


def test_a_drain_under_load_cancels_no_call(tmp_path):
    async def call_until_refused(stub):
        while True:
            try:
                assert scores(await stub.ModelInfer(rows(2))) == [2]
            except grpc.RpcError as error:
                return error.code().name

    async def crowd():
        async with grpc.aio.insecure_channel(server.grpc_address, OPTIONS) as channel:
            asyncio.get_running_loop().call_later(0.5, server.process.terminate)
            return await asyncio.gather(*(call_until_refused(Stub(channel)) for _ in range(32)))

    with gated(tmp_path, "--grpc-port", 0) as server:
        assert set(asyncio.run(crowd())) == {"UNAVAILABLE"}
