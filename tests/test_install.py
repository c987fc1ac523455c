"""serrate as a user gets it: installed in an environment of its own, away from this checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import PYTHON, serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


def environment_with(requirement, folder):
    """Its dependencies are borrowed, because torch is too big to install again and again.

    The lender is SERRATE_TEST_PYTHON, which `make test-slow` gives only what serrate declares. The lender's own
    serrate is an editable install, which a borrowed folder does not bring along.
    """
    site = "import sysconfig; print(sysconfig.get_path('purelib'))"
    python = folder / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    Path(run(python, "-c", site), "borrowed.pth").write_text(run(PYTHON, "-c", site))
    assert Path(run(python, "-I", "-c", "import serrate; print(serrate.__file__)")).is_relative_to(folder)
    return folder


@pytest.mark.parametrize(
    ("source", "compilers", "native"),
    [
        (wheel, {}, True),
        (git_url, {}, True),
        (git_url, {"CC": "no-such-compiler", "CXX": "no-such-compiler"}, False),
    ],
)
def test_an_installed_serrate_scores_a_request_on_the_demo(source, compilers, native, tmp_path, monkeypatch):
    for name, value in compilers.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    environment = environment_with(source(tmp_path / "dist"), tmp_path / "environment")
    with serving("--demo-feed", command=[environment / "bin/serrate"]) as server:
        engine = server.client.get("/models").json()["models"][0]["engine"]
        assert any("native" in route["stages"] for route in engine["routes"]) == native
        assert native or engine["unused"]["native"].startswith("serrate was installed without")
        outputs = server.predict({"shared": {"history": [13, 23, 53], "price": 10}, "inputs": {"item": [73, 78]}})
        assert server.client.get("/models/feed/example").json()["filter"]
    same_genre, other_genre = outputs["click"]
    assert 1 > same_genre > 0.5 > other_genre > 0
