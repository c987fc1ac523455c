"""Keys, their names, and files that change."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from serrate.core.settings import Settings
from serrate.errors import Unauthorized
from serrate.serving.credentials import CredentialFiles
from serrate.serving.keys import read_keys
from tests.server.http.gated import gated
from tests.server.http.test_predict import row


def name_of(keys, secret):
    return keys.require({b"x-api-key": secret.encode()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_comment_names_the_key_below_it_and_any_other_line_is_a_whole_key(tmp_path, encoding):
    lines = ["# name: Café app", "one", "two", "#Name:b", "", "c: d=e # f", "# name: gone", "# revoked", "three"]
    (tmp_path / "keys").write_text("\r\n".join(lines), encoding)
    keys = read_keys(Settings(api_key=("four,one",), api_keys_file=tmp_path / "keys"))
    expected = {"one": "Café app", "two": None, "c: d=e # f": "b", "three": None, "four": None}
    assert {secret: name_of(keys, secret) for secret in expected} == expected
    for secret in ("", "b", "d=e", "revoked", "# name: gone"):
        with pytest.raises(Unauthorized):
            name_of(keys, secret)


@pytest.mark.parametrize("listed", [(), ("listed",)])
@pytest.mark.parametrize("broken", [b"", b"# name: nobody\n", b"\xff\xff", b"\0" * 20, None])
def test_a_broken_file_is_logged_once_and_the_old_keys_stay(tmp_path, caplog, listed, broken):
    (path := tmp_path / "keys").write_text("old")
    files = CredentialFiles(Settings(api_key=listed, api_keys_file=path))
    before = files.current
    path.unlink() if broken is None else path.write_bytes(broken)
    assert not any(files.refresh() for _ in range(4))
    assert files.current == before
    assert [str(path) in message for message in caplog.messages] == [True]
    path.write_text("# name: mended\nnew")
    assert [files.refresh() for _ in range(3)] == [False, True, False]
    assert name_of(files.current.keys, "new") == "mended"


def test_half_a_key_is_never_taken_from_a_file_that_is_being_written(tmp_path):
    (path := tmp_path / "keys").write_text("old")
    files = CredentialFiles(Settings(api_keys_file=path))
    for text in ("n", "ne", "new"):
        path.write_text(text)
        assert not files.refresh()


def test_a_pipe_is_read_only_once(caplog):
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "w") as file:
            file.write("# name: piped\nkey")
        files = CredentialFiles(Settings(api_keys_file=Path(f"/dev/fd/{reader}")))
        assert not any(files.refresh() for _ in range(3))
    assert (name_of(files.current.keys, "key"), caplog.messages) == ("piped", [])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_server_follows_a_kubernetes_secret_and_outlasts_a_broken_one(tmp_path):
    def mount(version):
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(tmp_path / "data")

    def status(certificate, key):
        trust = ssl.create_default_context(cafile=tmp_path / certificate / "cert")
        options = {"headers": {"X-API-Key": f"{key}-secret"}, "verify": trust, "trust_env": False, "timeout": 60}
        try:
            return httpx.post(f"{server.url}/predict", json=row(1), **options).status_code
        except httpx.TransportError:
            return None

    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=serrate -addext"
    for version in ("old", "new", "broken"):
        (tmp_path / version).mkdir()
        subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path / version, check=True)
        (tmp_path / version / "keys").write_text(f"# name: {version}-shop\n{version}-secret\n")
    (tmp_path / "broken/keys").write_text("")
    shutil.copy(tmp_path / "old/key", tmp_path / "broken/key")
    mount("old")
    flags = ["--access-log"]
    for flag, name in {"--api-keys-file": "keys", "--tls-cert": "cert", "--tls-key": "key"}.items():
        (tmp_path / name).symlink_to(f"data/{name}")
        flags += [flag, tmp_path / name]

    with gated(tmp_path, *flags) as server:
        assert (status("old", "old"), status("old", "new"), status("new", "old")) == (200, 401, None)
        mount("new")
        server.wait_for(lambda: status("new", "new") == 200)
        assert (status("new", "old"), status("old", "new")) == (401, None)

        mount("broken")
        server.wait_for(lambda: server.output.count("keeping the old") == 2)
        server.children()["worker-0"].kill()
        server.wait_for(lambda: status("new", "new") == 503)  # the supervisor has them too
        server.wait_for(lambda: status("new", "new") == 200)
        assert (status("new", "old"), status("new", "broken")) == (401, 401)
        assert "key_name='old-shop'" in server.output
        assert "key_name='new-shop'" in server.output
        assert "-secret" not in server.output
