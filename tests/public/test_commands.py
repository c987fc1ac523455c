"""The commands, with their flags and variables. A release may add to them."""

import re
import subprocess

import pytest

from tests.servers import SERRATE

LOADING = "config device cache-dir import out-of-range table-dtype tables-on-host native"
SCORING = f"{LOADING} threads max-body-bytes max-rows max-ids max-depth batch-rows batch-ids"
SERVING = f"""{SCORING} host port api-key api-keys-file tls-cert tls-key log-format access-log profile-dir
    feature-metrics workers layout compile cuda-graphs shards ray min-replicas max-replicas default-model poll-seconds
    max-model-bytes max-bodies-bytes max-queue target-ms inline-ms stall-seconds hang-seconds lame-duck-seconds
    drain-seconds"""
REPLAYING = """--profile --file --model --rate --seconds --rows --packed --seed --find-capacity --p99-ms --timeout
    --connections --ca-file --json --plot"""

# For each command, the settings, which have a flag and a variable each, and then all else that its help must name.
COMMANDS = {
    "serve": (SERVING, "--demo SERRATE_MODEL"),
    "inspect": (f"{LOADING} shards", "--json --plan --node-memory --gpu-memory"),
    "predict": (SCORING, "--output -o"),
    "compile": ("config device cache-dir import workers layout threads native", ""),
    "doctor": (f"{LOADING} threads backend precision compile cuda-graphs", ""),
    "replay": ("api-key", REPLAYING),
}
SWITCHES = {"access-log", "feature-metrics", "compile", "native", "cuda-graphs", "tables-on-host"}
CHOICES = {
    "log-format": "text json",
    "layout": "auto whole split",
    "table-dtype": "exact fp16 int8",
    "out-of-range": "reject modulo drop fallback",
}


def output_of(*words):
    return subprocess.check_output([*SERRATE, *words], text=True, timeout=120)


def test_it_tells_its_version():
    assert re.fullmatch(r"serrate \d+\.\d+\S*\n", output_of("--version"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags_and_variables(command):
    page = output_of(command, "--help")
    options = " ".join(re.findall(r"(?m)^  (-[\w-]+(?:(?:, | / )-\S+)?)", page))  # not those that a help text mentions
    found = {*re.findall(r"-[\w-]+", options), *re.findall(r"SERRATE_\w+", page)}
    settings, others = (set(words.split()) for words in COMMANDS[command])
    flags = {f"--{name}" for name in settings} | {f"--no-{name}" for name in settings & SWITCHES}
    variables = {f"SERRATE_{name.upper().replace('-', '_')}" for name in settings}
    assert (flags | variables | others) - found == set()
    for name in settings & CHOICES.keys():
        assert set(re.search(rf"--{name} [<\[](\S+)[>\]]", page)[1].split("|")) >= set(CHOICES[name].split())
