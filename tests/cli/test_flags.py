import runpy
from pathlib import Path

import pytest

from serrate.cli.flags import read_config
from serrate.errors import ConfigError

ROOT = Path(__file__).parents[2]


def test_the_configuration_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/settings_reference.py"))
    page = script["PAGE"].read_text()
    assert page == script["updated"](page), "run `python scripts/settings_reference.py`"


def test_paths_count_from_the_config_file_and_one_string_stands_for_a_list(tmp_path):
    (tmp_path / "c.toml").write_text('tls_cert = "a"\ncache_dir = "~/b"\napi_key = "key"\nimport = ["x", "y"]')
    expected = {"tls_cert": tmp_path / "a", "cache_dir": Path.home() / "b", "api_key": ("key",), "import_": ("x", "y")}
    assert read_config(tmp_path / "c.toml") == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max-rows = 1", "did you mean 'max_rows'"),
        ("workers = 0", "workers: must be 1 to 256"),
        ("target_ms = nan", "target_ms: must be"),
        ('port = "80"', "port: expected `int`"),
        ('layout = "both"', 'expected one of "auto"'),
    ],
)
def test_a_mistake_in_a_config_file_names_its_key(tmp_path, text, said):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ConfigError, match=said):
        read_config(tmp_path / "c.toml")
