import asyncio
import ssl
import subprocess
from contextlib import ExitStack

import pytest

from serrate_client import AsyncClient, Client
from tests.programs import program
from tests.server.http.gated import gated


@pytest.fixture(scope="module", autouse=True)
def _no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A real server around the toy model, with TLS and a key. `access` is what a client needs to get in."""
    folder = tmp_path_factory.mktemp("toy")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=serrate"
    command = [program("openssl"), *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    flags = ("--tls-cert", folder / "cert", "--tls-key", folder / "key", "--max-body-bytes", 100_000, "--access-log")
    with gated(folder, *flags, env={"SERRATE_API_KEY": "sesame"}) as server:
        server.access = {"api_key": "sesame", "tls": ssl.create_default_context(cafile=folder / "cert"), "timeout": 60}
        yield server


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Takes a client's arguments, and gives its `predict` as a plain function, for each kind of client."""
    with ExitStack() as stack:

        def sync(url, **options):
            return stack.enter_context(Client(url, **options)).predict

        def on_a_loop(url, **options):
            runner, client = stack.enter_context(asyncio.Runner()), AsyncClient(url, **options)
            stack.callback(lambda: runner.run(client.aclose()))
            return lambda *arguments, **named: runner.run(client.predict(*arguments, **named))

        yield sync if request.param == "sync" else on_a_loop
