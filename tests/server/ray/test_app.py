"""What is settled before there is a cluster."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from serrate.errors import ConfigError, LoadError, NotReady
from serrate.ray.app import build
from serrate.server.ray.replica import Replica


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"tls_cert": "cert.pem"}, "--tls-cert does not work on Ray"),
        ({"workers": 2}, "use --min-replicas"),
        ({"device": "cuda:1"}, "auto, cpu or cuda"),
        ({"port": 9000}, "unknown field `port`"),
        ({"max_rows": "many"}, "max_rows"),
        ({"min_replicas": 3, "max_replicas": 2}, "at least --min-replicas"),
    ],
)
def test_args_that_cant_be_honoured_are_refused(args, complaint):
    with pytest.raises(ConfigError, match=complaint):
        build({"model": "model.pt2"} | args)


def test_a_replica_asks_for_its_threads_and_a_gpu():
    args = {"model": "model.pt2", "device": "cuda", "threads": 3, "import": ["json"], "max_replicas": 5}
    deployment = build(args)._bound_deployment
    assert deployment.ray_actor_options == {"num_cpus": 3, "num_gpus": 1}
    assert deployment._deployment_config.autoscaling_config.max_replicas == 5


def test_a_lost_engine_or_a_dead_follower_fails_the_health_check():
    async def check():
        replica = SimpleNamespace(_following=[asyncio.Future()], _catalogue=SimpleNamespace(fault=None))
        Replica.check_health(replica)
        replica._catalogue.fault = "the engine is lost"
        with pytest.raises(NotReady, match="the engine is lost"):
            Replica.check_health(replica)
        replica._following[0].set_exception(LoadError("it is gone"))
        with pytest.raises(LoadError):
            Replica.check_health(replica)

    asyncio.run(check())


def test_without_ray_the_command_says_what_to_install():
    flags = ["--shards", "2"]  # which implies --ray local
    script = "import sys; sys.modules['ray'] = None; from serrate.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "serve", "--demo", *flags], capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install '.[ray]'" in result.stderr
