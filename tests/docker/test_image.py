"""The CPU image, built by buildah on a fresh Debian root, and run as a container engine would run it."""

import ast
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

from tests.programs import program
from tests.servers import Server
from tests.shared import shared_export

pytestmark = pytest.mark.image

ROOT = Path(__file__).resolve().parents[2]


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def pip_mounts(folder):
    """Lends the build this machine's pip settings, and the local files that they name."""
    lines = sorted(output(sys.executable, "-m", "pip", "config", "list").splitlines(), key=lambda line: line[0] == ":")
    pairs = (line.split("=", 1) for line in lines)  # the environment's come last, and win
    settings = {key.rpartition(".")[2]: ast.literal_eval(value) for key, value in pairs}
    lent = {key: settings[key] for key in ("index-url", "find-links", "cert") if key in settings}
    config = folder / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{key} = {' '.join(value.split())}\n" for key, value in lent.items()))
    mounts = [f"--volume={config}:/etc/pip.conf:ro"]
    for key, value in lent.items():
        for url in map(urlsplit, value.split()):
            if url.scheme in ("", "file"):
                # Under another name, since installing ca-certificates rewrites the usual bundle.
                inside = f"/run/pip-{key}-{len(mounts)}"
                config.write_text(config.read_text().replace(url.geturl(), inside))
                mounts.append(f"--volume={url.path}:{inside}:ro")
    return mounts


class Image:
    def __init__(self, buildah):
        self._buildah = buildah
        self.config = json.loads(output(*buildah, "inspect", "--type=image", "serrate"))["Docker"]["config"]
        self._container = output(*buildah, "from", "--pull-never", "serrate")

    def command(self, *words, mounts=()):
        """buildah applies the image's user and environment."""
        volumes = [f"--volume={mount}" for mount in mounts]
        return [*self._buildah, "run", "--isolation=chroot", *volumes, self._container, "--", *map(str, words)]

    def run(self, *words):
        return subprocess.run(self.command(*words), capture_output=True, text=True, timeout=300, check=False)

    @contextmanager
    def serving(self, log, *arguments, mounts=()):
        """Yields the server, and the process that would be the container's first."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--host=127.0.0.1", f"--port={free.getsockname()[1]}"]  # the network is this machine's
        command = self.command(*self.config["Entrypoint"], *arguments, *address, mounts=mounts)
        with log.open("wb") as file:
            buildah = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        try:
            server = Server(buildah, log)
            with server.client:
                server.wait_for(lambda: server.client.get("/health/ready").status_code == 200)
                yield server, next(child for child in buildah.children(recursive=True) if child.name() == "tini")
        finally:
            if buildah.poll() is None:
                for process in [*buildah.children(recursive=True), buildah]:
                    process.kill()
            buildah.wait()


@pytest.fixture(scope="module")
def image(tmp_path_factory, pytestconfig):
    if pytestconfig.option.markexpr != "image":
        pytest.skip("takes minutes; `make test-image` runs it")
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    folder = tmp_path_factory.mktemp("image")
    buildah = [program("buildah"), "--storage-driver=vfs", f"--root={folder}/store", f"--runroot={folder}/run"]
    try:
        output(program("debootstrap"), "--variant=minbase", "bookworm", folder / "debian")
        container = output(*buildah, "from", "scratch")
        output(*buildah, "add", container, folder / "debian", "/")
        output(*buildah, "commit", "--rm", container, "base")
        arguments = ["BASE=base", "DEVICE=cpu", f"TORCH_INDEX={os.environ.get('TORCH_INDEX', '')}"]
        build = [*buildah, "build", "--isolation=chroot", "--pull-never", "--format=docker", "--tag=serrate"]
        build += [*(f"--build-arg={argument}" for argument in arguments), *pip_mounts(folder)]
        subprocess.run([*build, "--file", ROOT / "docker/Dockerfile", ROOT], check=True)
        yield Image(buildah)
    finally:
        shutil.rmtree(folder)


def test_with_nothing_mounted_it_says_how_to_mount_a_model_or_run_the_demo(image):
    done = image.run(*image.config["Entrypoint"])
    assert done.returncode == 1
    assert ":/models:ro" in done.stderr
    assert "IMAGE --demo" in done.stderr


def test_it_scores_a_model_from_a_read_only_volume_without_root_and_stops_cleanly(image, tmp_path):
    archive, spec = shared_export("ir_dlrm")
    case = spec["cases"][0]
    version = tmp_path / "models/ranker/7"
    version.mkdir(parents=True)
    shutil.copy(archive, version)
    with image.serving(tmp_path / "log", mounts=[f"{tmp_path}/models:/models:ro"]) as (server, first):
        assert {process.uids().effective for process in [first, *first.children(recursive=True)]} == {10001}
        assert first.environ()["SERRATE_HOST"] == "0.0.0.0"
        outputs = server.predict({"instances": case["instances"]})
        for scores, expected in zip(outputs.values(), case["outputs"].values(), strict=True):
            np.testing.assert_allclose(scores, expected, atol=spec["tolerance"])
        _, check, _ = image.config["Healthcheck"]["Test"]
        assert image.run(check, first.pid).returncode == 0
        first.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
    lines = [json.loads(line) for line in server.output.splitlines()]
    assert lines[-1]["message"] == "Stopped."
    assert {line["level"] for line in lines} == {"info"}


@pytest.mark.parametrize("arguments", [["--demo"], ["serve", "--demo"]], ids=" ".join)
def test_it_runs_the_demo(image, tmp_path, arguments):
    with image.serving(tmp_path / "log", *arguments) as (server, _):
        outputs = server.predict({"shared": {"history": [13, 23, 53], "price": 10}, "inputs": {"item": [73, 78]}})
    same_genre, other_genre = outputs["click"]
    assert same_genre > 0.5 > other_genre


def test_its_user_can_compile_a_model_with_aotinductor(image):
    script = """
import torch
model, rows = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Sigmoid()), torch.rand(3, 4)
package = torch._inductor.aoti_compile_and_package(torch.export.export(model, (rows,)), package_path="/cache/m.pt2")
torch.testing.assert_close(torch._inductor.aoti_load_package(package)(rows), model(rows))
"""
    done = image.run("python", "-c", script)
    assert done.returncode == 0, done.stderr
