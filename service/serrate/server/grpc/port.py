"""The supervisor's hold on the gRPC port.

Every worker listens on the port itself, and the kernel deals the callers.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from serrate.core.settings import Settings
from serrate.errors import ConfigError
from serrate.server.http.server import BACKLOG, listen


@contextmanager
def reserved_port(settings: Settings) -> Iterator[int | None]:
    """The port's number, or None where gRPC is off. Another server that asks for it meanwhile is refused."""
    host, port = settings.host, settings.grpc_port
    if port is None:
        yield None
        return
    if not all(map(find_spec, ("grpc", "google", "google.protobuf"))):
        raise ConfigError("--grpc-port needs gRPC: in serrate's folder, run pip install '.[grpc]'")
    # First alone. With SO_REUSEPORT it would join any other gRPC server there, and take some of its callers.
    with listen(host, port, "--grpc-port") as alone:
        port, family = alone.getsockname()[1], alone.family
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        holder.bind((host, port))
        yield port


def shared_listener(host: str, port: int) -> socket.socket:
    """One worker's."""
    family, both = socket.AF_INET6 if ":" in host else socket.AF_INET, host == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=True, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


def address_of(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host or '0.0.0.0'}:{port}"
