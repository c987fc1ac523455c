"""The manifests, as the real `kustomize` builds them, against Kubernetes' schemas and a running server."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from serrate.cli.main import DEMO
from serrate.core.settings import Settings, variable_of
from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.slow

DOCKER = Path(__file__).resolve().parents[2] / "docker"
KSERVE_PORT = 8080  # for a container that lists none
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"\b(SERRATE_\w+|XDG_CACHE_HOME)=(\S+)", DOCKERFILE))
(ADAPTER_RULE,) = yaml.safe_load((DOCKER / "k8s/autoscaling/adapter-values.yaml").read_text())["rules"]["custom"]
QUEUE_QUERY = (
    ADAPTER_RULE["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'namespace="ads"')
)


@cache
def built(overlay):
    """Its resources, by kind."""
    text = subprocess.run([program("kustomize"), "build", DOCKER / "k8s" / overlay], check=True, stdout=subprocess.PIPE)
    return {resource["kind"]: resource for resource in yaml.safe_load_all(text.stdout)}


def pod_of(overlay):
    if overlay == "kserve":
        return {key: built(overlay)["ServingRuntime"]["spec"][key] for key in ("containers", "volumes")}
    return built(overlay)["Deployment"]["spec"]["template"]["spec"]


def variables_of(container):
    return IMAGE_VARIABLES | {variable["name"]: variable["value"] for variable in container["env"]}


def probes_of(container):
    return [probe["httpGet"] for name, probe in container.items() if name.endswith("Probe")]


def validate(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def validate_pod(spec):
    validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "serrate"}, "spec": spec})


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_an_overlay_fits_the_kubernetes_schemas(overlay):
    for kind in ("Deployment", "Service", "PodDisruptionBudget", "HorizontalPodAutoscaler"):
        validate(built(overlay)[kind])


def test_the_runtimes_pod_fits_them_and_a_misspelt_field_would_not():
    pod = pod_of("kserve")
    validate_pod(pod)
    with pytest.raises(kubernetes_validate.ValidationError, match="redinessProbe"):
        validate_pod(pod | {"containers": [pod["containers"][0] | {"redinessProbe": {}}]})


@pytest.mark.parametrize("overlay", ["cpu", "gpu", "kserve"])
def test_a_pod_fits_the_image_and_its_settings(overlay):
    pod = pod_of(overlay)
    (container,) = pod["containers"]
    variables = variables_of(container)
    known = {variable_of(field.name) for field in fields(Settings)} | {"SERRATE_MODEL"}
    assert {name for name in variables if name.startswith("SERRATE_")} <= known
    assert re.fullmatch(r"serrate:\w+", container["image"])

    port, *others = container.get("ports", [{"containerPort": KSERVE_PORT}])
    assert overlay == "kserve" or others == [{"name": "grpc", "containerPort": int(variables["SERRATE_GRPC_PORT"])}]
    assert port["containerPort"] == int(variables.get("SERRATE_PORT", Settings.port))
    assert {probe["port"] for probe in probes_of(container)} <= {port.get("name"), port["containerPort"]}
    assert pod.get("enableServiceLinks") is False or "SERRATE_PORT" in variables

    stopping = float(variables["SERRATE_LAME_DUCK_SECONDS"]) + float(variables["SERRATE_DRAIN_SECONDS"])
    assert stopping + 3 <= pod.get("terminationGracePeriodSeconds", 30)

    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    assert {mount["name"] for mount in mounts.values()} == {volume["name"] for volume in pod["volumes"]}
    assert variables["SERRATE_MODEL"] in mounts
    assert not any(mounts[path].get("readOnly") for path in (variables["XDG_CACHE_HOME"], "/tmp"))


def test_the_gpu_overlay_asks_for_a_gpu_and_insists_on_it():
    (container,) = pod_of("gpu")["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert variables_of(container)["SERRATE_DEVICE"] == "cuda"


def test_the_resources_find_each_other():
    resources = built("cpu")
    deployment, service = resources["Deployment"], resources["Service"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] == deployment["spec"]["selector"]["matchLabels"] == labels
    assert resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    port, _ = ports = service["spec"]["ports"]
    assert [each["targetPort"] for each in ports] == [each["name"] for each in pod_of("cpu")["containers"][0]["ports"]]
    monitor = resources["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == port["name"]
    autoscaler = resources["HorizontalPodAutoscaler"]["spec"]
    assert autoscaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert autoscaler["metrics"][0]["pods"]["metric"]["name"] == ADAPTER_RULE["name"]["as"]


def test_the_autoscalers_query_gives_the_mean_wait_and_zero_for_an_idle_pod(tmp_path):
    def series(name, pod, step, stage="", model="ranker", device=""):
        labels = f'namespace="ads",pod="{pod}",stage="{stage}",model="{model}",device="{device}"'
        return {"series": f"{name}{{{labels}}}", "values": f"0+{step}x8"}

    inputs = [series("serrate_ready", pod, 0) for pod in ("busy", "idle", "new")]
    for pod, stage, seconds, count in [("busy", "queue", 15, 60), ("busy", "run", 90, 60), ("idle", "queue", 0, 0)]:
        inputs.append(series("serrate_stage_duration_seconds_sum", pod, seconds, stage))
        inputs.append(series("serrate_stage_duration_seconds_count", pod, count, stage))
    inputs += [series("serrate_model_info", "busy", 0, "", *own) for own in [("ranker", "cpu"), ("feed", "none")]]
    inputs.append(series("serrate_stage_duration_seconds_sum", "busy", 45, "queue", "feed"))
    inputs.append(series("serrate_stage_duration_seconds_count", "busy", 60, "queue", "feed"))
    expected = [{"labels": f'{{pod="{pod}"}}', "value": ms} for pod, ms in {"busy": 250, "idle": 0, "new": 0}.items()]
    query = {"expr": QUEUE_QUERY, "eval_time": "2m", "exp_samples": expected}
    test = {"interval": "15s", "input_series": inputs, "promql_expr_test": [query]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)


@contextmanager
def running(container, *arguments, variables, **how):
    """With the pod's variables, but on loopback and with the tests' cache."""
    outside = {
        "SERRATE_HOST": "127.0.0.1",
        "SERRATE_LOG_FORMAT": "text",
        "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
    }
    assert "SERRATE_GRPC_PORT" in variables_of(container)
    how = {"command": (sys.executable, "-m", "serrate")} | how  # this environment has gRPC, as the image has
    with serving(*arguments, "--grpc-port", 0, env=variables_of(container) | outside | variables, **how) as server:
        for probe in probes_of(container):
            assert server.status(probe["path"]) == 200
        yield server
        server.process.terminate()
        server.wait_for(lambda: server.status(container["readinessProbe"]["httpGet"]["path"]) == 503)
        server.predict(server.client.get("/models").json()["models"][0]["example"])  # it is a lame duck
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def test_a_server_with_the_pods_settings_answers_its_probes_and_has_the_autoscalers_metrics():
    with running(pod_of("cpu")["containers"][0], variables={"SERRATE_MODEL": str(DEMO)}) as server:
        server.predict(server.client.get("/models/demo/example").json())
        scraped = server.client.get(built("cpu")["ServiceMonitor"]["spec"]["endpoints"][0]["path"]).text
        names = set(re.findall(r"serrate_\w+", QUEUE_QUERY + ADAPTER_RULE["seriesQuery"]))
        assert names <= set(re.findall(r"(?m)^serrate_\w+", scraped))
        (stage,) = set(re.findall(r'stage="(\w+)"', QUEUE_QUERY))
        assert server.metric("serrate_stage_duration_seconds_count", stage=stage) == 1


def test_the_kserve_runtime_serves_the_mounted_model_under_the_services_name(tmp_path):
    (container,) = pod_of("kserve")["containers"]
    for folder in ("mnt/models", "models"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "mnt/models/model.pt2").write_bytes(DEMO.read_bytes())
    shell, option, script, zero = container["command"][container["command"].index("--") + 1 :]
    script = re.sub(r"(/mnt)?/models", rf"{tmp_path}\g<0>", script).replace(
        "exec serrate", f"exec {sys.executable} -m serrate"
    )
    name = variables_of(container)["MODEL_NAME"].replace("{{.Name}}", "ad-ranker")
    command = [shell, option, f"shift; {script}", zero]  # `serving` adds the word serve, which the script has
    with running(container, variables={"MODEL_NAME": name}, command=command) as server:
        assert server.status("/v2/models/ad-ranker/ready") == 200
        assert server.client.get("/v2/models/ad-ranker").json()["name"] == "ad-ranker"
        annotations = built("kserve")["ServingRuntime"]["spec"]["annotations"]
        assert server.status(annotations["prometheus.kserve.io/path"]) == 200
        assert int(annotations["prometheus.kserve.io/port"]) == KSERVE_PORT
