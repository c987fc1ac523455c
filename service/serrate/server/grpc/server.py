"""One worker's gRPC server, which shares its event loop and its Gateway with HTTP."""

import asyncio
import secrets
import socket
import sys
import tempfile

import grpc

from serrate.errors import ConfigError
from serrate.server.grpc.drain_gate import DrainGate
from serrate.server.grpc.health import HEALTH, health_service
from serrate.server.grpc.inference import inference_service
from serrate.server.grpc.messages import INFERENCE
from serrate.server.grpc.port import address_of, shared_listener
from serrate.server.grpc.reflection import reflection_services
from serrate.server.grpc.relay import FRAME_BYTES, Relay
from serrate.serving.call import Gateway

INT32_MAX = 2**31 - 1
WINDOW_BYTES = 4 * 2**20  # as much as gRPC's probing starts with
NO_ROOM_SECONDS = 0.05


class GrpcServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, settings = gateway, gateway.settings
        options = {
            "grpc.per_message_decompression": 0,
            # Probing would raise the size of frames with that of the window.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.max_frame_size": FRAME_BYTES,
            "grpc.http2.lookahead_bytes": WINDOW_BYTES,
            "grpc.max_receive_message_length": min(settings.max_body_bytes, INT32_MAX),
            "grpc.server_handshake_timeout_ms": int(settings.stall_seconds * 1000),
            # Past these, gRPC cancels calls that the event loop has not taken yet. Admission should refuse them.
            "grpc.server.max_pending_requests": min(2 * settings.max_queue + 1000, INT32_MAX),
            "grpc.server.max_pending_requests_hard_limit": min(2 * settings.max_queue + 3000, INT32_MAX),
        }
        self._gate = DrainGate()
        services = [inference_service(gateway, self._gate), health_service(gateway)]
        services += reflection_services(gateway, [INFERENCE, HEALTH])
        self._server = grpc.aio.server(handlers=services, options=list(options.items()))
        self._serving: tuple[asyncio.Task[None], asyncio.Task[None]] | None = None
        self._relays: set[asyncio.Task[None]] = set()

    def listen(self) -> None:
        """Call this once the worker is ready, since the kernel deals it callers from then on. Raises `ConfigError`."""
        if self._serving:
            return
        host, port = self._gateway.settings.host, self._gateway.settings.grpc_port
        name = f"serrate-{secrets.token_hex(8)}"
        inner = f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}"  # Linux needs no file
        try:
            self._server.add_insecure_port(f"unix-abstract:{name}" if inner[0] == "\0" else f"unix:{inner}")
            listener = shared_listener(host, port or 0)
        except (OSError, RuntimeError):
            raise ConfigError(f"can't serve gRPC on {address_of(host, port)}; check that --grpc-port is free") from None
        starting = asyncio.create_task(self._server.start())
        self._serving = starting, asyncio.create_task(self._accept(listener, inner))

    async def drain(self) -> None:
        """Tells callers to connect anew, and returns once the calls in hand are answered."""
        if self._serving:
            starting, accepting = self._serving
            await starting
            await self._gate.wait()
            accepting.cancel()
            loop, seconds = asyncio.get_running_loop(), self._gateway.settings.drain_seconds
            end = loop.time() + seconds
            await self._server.stop(seconds)
            if self._relays:  # they have the last answers
                await asyncio.wait(self._relays, timeout=max(end - loop.time(), 0))

    async def _accept(self, listener: socket.socket, inner: str) -> None:
        with listener:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # out of descriptors, most likely
                    await asyncio.sleep(NO_ROOM_SECONDS)
                    continue
                self._relays.add(relay := asyncio.create_task(Relay(self._gateway).run(connection, inner)))
                relay.add_done_callback(self._relays.discard)
