import sys

import pytest

from serrate.core.settings import Settings
from serrate.errors import ConfigError
from serrate.server.grpc.port import reserved_port


def test_the_port_is_held_before_any_worker_listens():
    with reserved_port(Settings(grpc_port=0)) as port:
        again = reserved_port(Settings(grpc_port=port))
        with pytest.raises(ConfigError, match=f"port {port}: Address already in use"), again:
            pass


@pytest.mark.parametrize("module", ["grpc", "google.protobuf"])
def test_a_missing_extra_is_named(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[grpc\]'"), reserved_port(Settings(grpc_port=0)):
        pass
