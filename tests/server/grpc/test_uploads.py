"""Messages that are still arriving, or being inflated, against the budget for bodies."""

import gzip
import socket
from contextlib import ExitStack, closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from serrate.server.grpc.relay import UNCOUNTED_STREAMS
from tests.server.grpc.calls import Stub, connect, refusal, rows, scores
from tests.server.http.gated import gated

LIMIT = 200_000
ROOM = 3
"""So many messages of the largest size may be arriving."""
INFER = "/inference.GRPCInferenceService/ModelInfer"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
METHODS = [INFER, "/inference.GRPCInferenceService/ModelMetadata", CHECK, WATCH, REFLECT]
DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
OVERLOADED = ("RESOURCE_EXHAUSTED", "overloaded")


class Uploader:
    """A caller that writes HTTP/2 itself, and so can stop anywhere."""

    def __init__(self, server):
        host, _, port = server.grpc_address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), 60)
        self._file, self._next = self._socket.makefile("rb"), 1
        self.endings = {}
        """The last headers of each stream that the server has ended."""
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS, 0)
        self._read_until(lambda kind, _: kind == SETTINGS)
        self.send(SETTINGS, 0, flags=1)

    def close(self):
        self._file.close()
        self._socket.close()

    def send(self, kind, stream, payload=b"", flags=0):
        self._socket.sendall(len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload)

    def write(self, stream, data):
        for at in range(0, len(data), 16384):
            self.send(DATA, stream, data[at : at + 16384])

    def call(self, method, size, sent=None, compressed=False):
        """Announces a message of that size, and by default sends all but its last byte."""
        stream, self._next = self._next, self._next + 2
        fields = [(":method", "POST"), (":scheme", "http"), (":path", method), (":authority", "test")]
        fields += [("te", "trailers"), ("content-type", "application/grpc"), ("grpc-encoding", "gzip")]
        self.send(HEADERS, stream, "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in fields).encode(), flags=4)
        prefix = bytes([compressed]) + size.to_bytes(4)
        self.write(stream, prefix[:2])  # a frame may end anywhere
        self.write(stream, prefix[2:] + (bytes(size - 1) if sent is None else sent))
        return stream

    def refused(self):
        """How many streams have been refused as overloaded, once the server has read all that was sent."""
        self.send(PING, 0, bytes(8))
        self._read_until(lambda kind, flags: kind == PING and flags)
        return sum(b"overloaded" in headers for headers in self.endings.values())

    def ending(self, stream):
        if stream not in self.endings:
            self._read_until(lambda *_: stream in self.endings)
        return self.endings[stream]

    def _read_until(self, found):
        while True:
            head = self._file.read(9)
            kind, flags, payload = head[3], head[4], self._file.read(int.from_bytes(head[:3]))
            if kind == HEADERS and flags & 1:
                self.endings[int.from_bytes(head[5:])] = payload
            if found(kind, flags):
                return


def limited(folder, stall_seconds):
    limits = ("--max-body-bytes", LIMIT, "--max-bodies-bytes", 2 * ROOM * LIMIT, "--stall-seconds", stall_seconds)
    return gated(folder, "--grpc-port", 0, *limits, "--target-ms", 600_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with limited(tmp_path_factory.mktemp("uploads"), 600) as server:
        yield server


@pytest.fixture
def channel(server):
    with connect(server) as channel:
        yield channel


@pytest.fixture
def dial(server):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Uploader(server)))
    server.wait_for(lambda: has_room(server))  # those who leave give theirs back


def largest():
    message = rows(7, id="x" * 100_000)
    message.id += "x" * (LIMIT - message.ByteSize())
    assert message.ByteSize() == LIMIT
    return message


def has_room(server):
    """Whether the whole budget is free."""
    with closing(Uploader(server)) as uploader:
        streams = [uploader.call(INFER, LIMIT) for _ in range(ROOM)]
        for stream in streams:
            uploader.send(RST_STREAM, stream, (8).to_bytes(4))
        return not uploader.refused()


def fill(uploader, method=INFER):
    streams = [uploader.call(method, LIMIT) for _ in range(ROOM)]
    assert not uploader.refused()
    return streams


@pytest.mark.parametrize("method", METHODS)
def test_the_streams_of_one_connection_share_the_budget(dial, method):
    uploader = dial()
    fill(uploader, method)
    for _ in range(5):
        uploader.call(method, LIMIT, compressed=True)
    assert uploader.refused() == 5


def test_connections_share_the_budget_and_each_refusal_is_counted_once(server, dial):
    def counts():
        return [server.metric("serrate_requests_total", status=status) for status in ("429", "400", "499")]

    before, refused = counts(), []
    for _ in range(ROOM + 2):
        (uploader := dial()).call(INFER, LIMIT)
        refused.append(uploader.refused())
    assert refused == [0] * ROOM + [1, 1]
    server.wait_for(lambda: counts() == [before[0] + 2, *before[1:]])


def test_while_the_budget_is_full_only_large_messages_are_refused(server, dial, channel):
    stub, uploader = Stub(channel), dial()
    streams = fill(uploader)
    for compression in grpc.Compression:
        assert refusal(stub.ModelInfer, largest(), compression=compression)[:2] == OVERLOADED
        calls = [stub.ModelInfer.future(rows(x), compression=compression) for x in range(256)]
        assert [scores(call.result()) for call in calls] == [[x] for x in range(256)]
        check = health_pb2_grpc.HealthStub(channel).Check
        assert check(health_pb2.HealthCheckRequest(service=""), compression=compression).status == 1
    for size in (0, LIMIT):
        assert server.client.post("/predict", content=b'{"inputs": {"x": [1]}}'.ljust(size)).status_code == 200

    uploader.send(RST_STREAM, streams[0], (8).to_bytes(4))
    assert not uploader.refused()
    for compression in grpc.Compression:
        assert scores(stub.ModelInfer(largest(), compression=compression)) == [7]


def test_a_message_that_was_let_in_can_finish(dial):
    uploader, message = dial(), largest().SerializeToString()
    streams = [uploader.call(INFER, LIMIT, message[:-1]) for _ in range(ROOM + 1)]
    assert uploader.refused() == 1
    for stream in streams[:ROOM]:
        uploader.send(DATA, stream, message[-1:], flags=1)
    uploader.send(WINDOW_UPDATE, 0, (2**20).to_bytes(4))  # windows for the answers, which echo the id
    for stream in streams[:ROOM]:
        uploader.send(WINDOW_UPDATE, stream, (2**20).to_bytes(4))
        assert b"serrate-code" not in uploader.ending(stream)


def test_announcing_a_message_holds_no_room(server, dial):
    uploader = dial()
    for _ in range(ROOM):
        uploader.call(INFER, LIMIT, b"")
    uploader.refused()
    server.wait_for(lambda: has_room(server))


def test_a_crowd_of_small_unfinished_messages_counts_too(dial):
    fill(dial())
    uploader = dial()
    for _ in range(UNCOUNTED_STREAMS + 5):
        uploader.call(INFER, 10_000)
    assert uploader.refused() == 5


def test_what_is_too_large_is_refused_before_it_is_whole(dial):
    uploader, bomb = dial(), gzip.compress(bytes(50 * LIMIT))
    assert b"too_large" in uploader.ending(uploader.call(INFER, 2**32 - 1, b""))
    for method in METHODS:
        assert b"too_large" in uploader.ending(uploader.call(method, len(bomb), bomb, compressed=True))
    assert b"too_large" in uploader.ending(uploader.call(WATCH, 0, bytes(20_000)))  # 4,000 messages that nobody reads


@pytest.mark.parametrize("method", [CHECK, WATCH, REFLECT])
def test_a_method_that_keeps_its_request_takes_only_a_small_one(channel, method):
    message = health_pb2.HealthCheckRequest(service="x" * 20_000).SerializeToString()
    assert refusal(channel.unary_unary(method), message)[:2] == ("RESOURCE_EXHAUSTED", "too_large")


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data + b"more", lambda data: data[:2] * 9])
def test_a_damaged_compressed_message_is_malformed(dial, damage):
    uploader, data = dial(), damage(gzip.compress(largest().SerializeToString()))
    assert b"malformed_body" in uploader.ending(uploader.call(INFER, len(data), data, compressed=True))


@pytest.mark.parametrize(("kind", "stream", "size"), [(DATA, 1, 2**20), (HEADERS, 1, 0), (HEADERS, 100, 0)])
def test_too_large_a_frame_or_a_wrong_stream_number_closes_the_connection(dial, kind, stream, size):
    uploader = dial()
    fill(uploader)
    with pytest.raises((IndexError, ConnectionError)):  # noqa: PT012
        uploader.send(kind, stream, bytes(size), flags=4 * (kind == HEADERS))
        uploader.refused()


def test_a_message_that_stalls_gives_its_room_back(tmp_path):
    with limited(tmp_path, 1) as server, closing(Uploader(server)) as uploader:
        for methods in (METHODS[:ROOM], METHODS[-ROOM:]):
            for stream in [uploader.call(method, LIMIT) for method in methods]:
                assert b"upload_timeout" in uploader.ending(stream)
            assert has_room(server)
        assert "Traceback" not in server.output
