"""Joins a Ray cluster, or starts one that keeps to this machine."""

import logging
import os
import site
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from serrate.core.host import usable_cpus
from serrate.errors import ConfigError

LOCAL = "local"
OBJECT_STORE_BYTES = 512 * 2**20  # it holds only large bodies and batches in transit; Ray would take 30% of the memory
SERVE_OPTIONS = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
"""Each spares a request two hops between threads. Serve's other options for throughput open more ports, or limit a
message to 4 MB."""


def require_ray() -> None:
    if find_spec("ray") is None:
        raise ConfigError("--ray and --shards need Ray: in serrate's folder, run pip install '.[ray]'")


@contextmanager
def connect(address: str) -> Iterator[None]:
    """A cluster that `local` starts ends with the block. One that is joined goes on."""
    require_ray()
    with ExitStack() as stack:
        if address == LOCAL:
            stack.enter_context(confined())
            import_module("ray.serve")  # before the options are set, since this process has no event loop for a router
            stack.enter_context(_environment({name: os.getenv(name, value) for name, value in SERVE_OPTIONS.items()}))
        import ray

        stack.callback(ray.shutdown)
        own: dict[str, Any] = {
            "num_cpus": usable_cpus(),
            "include_dashboard": False,
            "object_store_memory": OBJECT_STORE_BYTES,
        }
        try:
            ray.init(address, logging_level=logging.ERROR, **(own if address == LOCAL else {}))
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise ConfigError(f"can't use the Ray cluster {address!r}: {error}") from None
        yield


@contextmanager
def confined() -> Iterator[None]:
    """Ray processes that start in this block bind to loopback, contact nothing, and write to a scratch folder."""
    with TemporaryDirectory(prefix="serrate", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray queries cloud metadata addresses
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # some clusters would still report that reporting is off
            "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call just after the shutdown would start an unconfined cluster
            "RAY_worker_niceness": "0",  # Ray's 15 is for batch jobs
            # What would otherwise move with HOME.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        with _environment(variables):
            from ray._private import ray_constants

            # Ray read that variable when it was imported, which may have been earlier.
            before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
            try:
                yield
            finally:
                ray_constants.ENABLE_RAY_CLUSTER = before


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor, after which Serve opens a gRPC port that takes pickles on every interface.

    Serve has no setting for that. On a node that is itself on loopback, this keeps the port there too.
    """
    import ray

    node = ray.util.get_node_ip_address()
    if node == "127.0.0.1":
        private = vars(import_module("ray.serve._private.replica"))
        add_port = private["add_port_to_grpc_server"]
        private["add_port_to_grpc_server"] = lambda server, _: add_port(server, f"{node}:0")


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
