"""The Ray Serve application, and what its replicas need."""

from dataclasses import replace
from pathlib import Path

import ray
from ray import serve

from serrate.core.settings import Settings, flag_of
from serrate.errors import ConfigError
from serrate.server.ray.replica import Replica
from serrate.serving.credentials import read_credentials

REQUESTS_FOR_EACH_REPLICA = 32  # Serve's default of 2 would add a replica where a fuller batch would do
QUIET = {"log_level": "WARNING", "enable_access_log": False}

_NOT_ON_RAY = {
    "tls_cert": "Ray's proxy holds the port; end TLS in front of it",
    "grpc_port": "Ray's proxy holds the connections",
    "stall_seconds": "Ray's proxy holds the connections",
    "lame_duck_seconds": "Ray's proxy decides when it takes requests",
    "workers": "use --min-replicas and --max-replicas",
    "profile_dir": "replicas record no traffic",
    "prediction_log": "replicas record no traffic",
    "feature_metrics": "replicas record no traffic",
    "layout": "each replica runs the models itself",
}


def application(source: Path | str, settings: Settings) -> serve.Application:
    """Every node must find the model at `source`. A string is a URL."""
    require_supported(settings)
    source = source.absolute() if isinstance(source, Path) else source
    credentials = read_credentials(settings)  # here, since other nodes may lack the file
    settings = replace(settings, threads=settings.threads or 1)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="serrate",
        ray_actor_options={f"num_{kind.lower()}s": count for kind, count in _needs(settings).items()},
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": settings.max_replicas or max(settings.min_replicas, room_for_replicas(settings)),
            "target_ongoing_requests": REQUESTS_FOR_EACH_REPLICA,
        },
        max_ongoing_requests=4 * settings.max_queue,  # more than a model admits: serrate queues and refuses, not Serve
        health_check_period_s=2,
        health_check_timeout_s=settings.hang_seconds,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        max_constructor_retry_count=1,  # for the first replica only: a bad archive would be loaded twenty times
        logging_config=QUIET,
    )
    bound: serve.Application = deployment.bind(source, settings, credentials)
    return bound


def require_supported(settings: Settings) -> None:
    for name, reason in _NOT_ON_RAY.items():
        if getattr(settings, name) != getattr(Settings, name):
            raise ConfigError(f"{flag_of(name)} does not work on Ray: {reason}")
    if settings.device not in ("auto", "cpu", "cuda"):
        raise ConfigError(f"on Ray, which deals out the GPUs, --device is auto, cpu or cuda, not {settings.device!r}")


def room_for_replicas(settings: Settings) -> int:
    """How many the cluster could hold as it is now."""
    return min(int(_resources().get(kind, 0) // count) for kind, count in _needs(settings).items())


def _needs(settings: Settings) -> dict[str, int]:
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and _resources().get("GPU"))
    return {"CPU": settings.threads or 1} | ({"GPU": 1} if on_gpu else {})


def _resources() -> dict[str, float]:
    """Asking would start a cluster where there is none yet, as under `serve build`."""
    return ray.cluster_resources() if ray.is_initialized() else {}
