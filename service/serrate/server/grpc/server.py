"""One worker's gRPC server, which shares its event loop and its Gateway with HTTP."""

import asyncio
from typing import Any

import grpc

from serrate.errors import ConfigError
from serrate.server.grpc.drain_gate import DrainGate
from serrate.server.grpc.health import HEALTH, health_service
from serrate.server.grpc.inference import inference_service
from serrate.server.grpc.messages import INFERENCE
from serrate.server.grpc.port import address_of
from serrate.server.grpc.reflection import reflection_services
from serrate.serving.call import Gateway

INT32_MAX = 2**31 - 1


class GrpcServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, settings = gateway, gateway.settings
        options = {
            "grpc.so_reuseport": 1,
            "grpc.max_receive_message_length": min(settings.max_body_bytes, INT32_MAX),
            "grpc.server_handshake_timeout_ms": int(settings.stall_seconds * 1000),
            # Past these, gRPC cancels calls that the event loop has not taken yet. Admission should refuse them.
            "grpc.server.max_pending_requests": min(2 * settings.max_queue + 1000, INT32_MAX),
            "grpc.server.max_pending_requests_hard_limit": min(2 * settings.max_queue + 3000, INT32_MAX),
        }
        self._gate = DrainGate()
        services = [inference_service(gateway, self._gate), health_service(gateway.catalogue)]
        services += reflection_services([INFERENCE, HEALTH])
        self._server = grpc.aio.server(handlers=services, options=list(options.items()))
        self._starting: asyncio.Task[None] | None = None

    def listen(self) -> None:
        """Call this once the worker is ready, since the kernel deals it callers from then on. Raises `ConfigError`."""
        if self._starting:
            return
        settings = self._gateway.settings
        address = address_of(settings.host, settings.grpc_port)
        try:
            if self._gateway.certificate:
                self._server.add_secure_port(address, _credentials(self._gateway))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            tls = f", and that {settings.tls_cert} has an RSA or ECDSA key" if settings.tls_cert else ""
            raise ConfigError(f"can't serve gRPC on {address}; check that --grpc-port is free{tls}") from None
        self._starting = asyncio.create_task(self._server.start())

    async def drain(self) -> None:
        """Tells callers to connect anew, and returns once the calls in hand are answered."""
        if self._starting:
            await self._starting
            await self._gate.wait()
            await self._server.stop(self._gateway.settings.drain_seconds)


def _credentials(gateway: Gateway) -> grpc.ServerCredentials:
    """gRPC asks before each handshake whether the certificate has changed, and takes None for no."""
    known = None

    def changed() -> Any:
        nonlocal known
        if not (found := gateway.certificate) or found is known:
            return None
        known = found
        return grpc.ssl_server_certificate_configuration([(found.private_key, found.chain)])

    return grpc.dynamic_ssl_server_credentials(changed(), changed)
