"""What can be checked of the manual with no server: links, flags, config files and queries."""

import json
import re
import shlex
import subprocess

import pytest
import typer.main
import yaml

from serrate.cli.flags import read_config
from serrate.cli.main import app
from serrate.repository.pipelines import parse_pipeline
from serrate.repository.policy import parse_policy
from tests.configs import read_model_config
from tests.docs.pages import PAGES, commands, examples
from tests.programs import program


def anchors(path):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"/{page}.md)" not in PAGES["README"].read_text()] == ["README"]


def test_every_serrate_command_has_only_flags_that_exist():
    found = [line for _, text in examples("sh") for line in commands(text)]
    found = [match[1] for line in found if (match := re.match(r"(?:\w+=\S+ )*serrate (.*)", line))]
    assert len(found) > 15
    for name, *arguments in (shlex.split(line, comments=True) for line in found):
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def read_policy_or_rules(path):
    if "drops" in path.read_text():
        return read_model_config(path.with_suffix(".pt2"))
    return parse_policy(path.read_bytes(), path)


@pytest.mark.parametrize(("page", "text"), examples("toml"), ids=lambda value: value[:12])
def test_every_config_file_is_read(page, text, tmp_path):
    (path := tmp_path / "model.toml").write_text(text)
    if "[[stage]]" in text:
        assert parse_pipeline(path.read_bytes(), path)
        return
    readers = {"versions": read_policy_or_rules, "configuration": read_config}
    assert readers.get(page, lambda path: read_model_config(path.with_suffix(".pt2")))(path)


def test_every_json_and_yaml_example_parses():
    for _, text in examples("json"):
        assert all(json.loads(part.replace("[...]", "[]")) for part in text.split("\n\n"))
    assert all(yaml.safe_load(text) for _, text in examples("yaml"))


def test_prometheus_takes_every_query(tmp_path):
    rules = [{"record": "example", "expr": query} for _, text in examples("promql") for query in text.split("\n\n")]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "manual", "rules": rules}]}))
    done = subprocess.run(
        [program("promtool"), "check", "rules", "--lint=none", tmp_path / "rules.yml"], capture_output=True
    )
    assert (done.returncode, len(rules) > 5) == (0, True), done.stderr
