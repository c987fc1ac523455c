"""The compose files, as the real `docker-compose config` reads them. That needs no Docker engine."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.programs import program

DOCKER = Path(__file__).resolve().parents[2] / "docker"


def services_of(*files):
    command = [program("docker-compose"), *(f"--file={DOCKER / file}" for file in files), "config", "--format=json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return services_of("compose.yaml")


def outside(service, path):
    """The file of this repository that the service sees at `path`."""
    (mount,) = (mount for mount in service["volumes"] if Path(path).is_relative_to(mount["target"]))
    return Path(mount["source"], Path(path).relative_to(mount["target"]))


def address(services, name):
    return f"{name}:{services[name]['ports'][0]['target']}"


def test_the_traffic_and_prometheus_reach_serrate(services):
    build = services["serrate"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    _, script, url = services["traffic"]["command"]
    assert outside(services["traffic"], script).is_file()
    assert url == f"http://{address(services, 'serrate')}"
    config = yaml.safe_load(outside(services["prometheus"], "/etc/prometheus/prometheus.yml").read_text())
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": [address(services, "serrate")]}]


def test_grafana_is_given_prometheus_and_opens_on_the_dashboard(services):
    grafana = services["grafana"]

    def provisioned(kind):
        (file,) = outside(grafana, f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(file.read_text())

    assert provisioned("datasources")["datasources"][0]["url"] == f"http://{address(services, 'prometheus')}"
    (dashboard,) = outside(grafana, provisioned("dashboards")["providers"][0]["options"]["path"]).iterdir()
    assert outside(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]) == dashboard


def test_the_grpc_port_is_published(services):
    command = services["serrate"]["command"]
    assert int(command[command.index("--grpc-port") + 1]) in [port["target"] for port in services["serrate"]["ports"]]


def test_ports_are_open_to_this_machine_alone(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_gpu_file_builds_for_cuda_and_asks_for_the_gpus():
    serrate = services_of("compose.yaml", "compose.gpu.yaml")["serrate"]
    assert serrate["build"]["args"]["DEVICE"] == "cuda"
    assert serrate["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
