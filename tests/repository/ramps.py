"""A model whose scores say which files it was made of, and ways to write those files."""

import atexit
import io
import shutil
import signal
import tempfile
from functools import cache
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import serrate
from tests import exports

IDS = 20
VOCABULARY = '[features.item]\nvocabulary = "ids.txt"\nbase = 10\n'
ITEMS = '[items]\nkey = "item"\nfile = "items.parquet"\n'


def ramp(scale=1.0, rows=IDS):
    """Id i scores `scale * i`, and each of its tags 1000 times its own id."""
    column = torch.arange(float(rows))[:, None].repeat(1, 4) / 4
    return exports.Model(
        lambda m, item, tags_values, tags_offsets: m.e(item).sum(-1) + m.t(tags_values, tags_offsets).sum(-1),
        e=torch.nn.Embedding.from_pretrained(scale * column),
        t=torch.nn.EmbeddingBag.from_pretrained(1000 * column, mode="sum"),
    )


EXAMPLE = {"item": torch.arange(3), "tags_values": torch.arange(5), "tags_offsets": torch.tensor([0, 2, 3])}


@cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="serrate-ramps-"))
    return folder


@cache
def archive(scale=1.0, rules=None):
    """With `rules` stored in it, in which the ids 30, 20 and 10 are a vocabulary."""
    folder = Path(tempfile.mkdtemp(dir=_folder()))
    put(folder, {"rules.toml": rules or "", "ids.txt": "30\n20\n10\n"})
    return serrate.export(ramp(scale), EXAMPLE, folder / "model.pt2", features=rules and folder / "rules.toml")


def items(**columns):
    pq.write_table(pa.table(columns), data := io.BytesIO())
    return data.getvalue()


def delta(scores, scale=1.0):
    """For the archive of that scale, after which those ids have those scores."""
    rows = torch.tensor(list(scores.values()), dtype=torch.float32)[:, None].repeat(1, 4) / 4
    with tempfile.TemporaryDirectory() as folder:
        tables = {"e.weight": (list(scores), rows)}
        return serrate.export_delta(Path(folder, "delta"), tables, base=archive(scale)).read_bytes()


def put(folder, files):
    """Each file is text, bytes, or a path to copy with its time, so that every test shares what was prepared."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".draft")
        if isinstance(content, Path):
            shutil.copy2(content, draft)
        else:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    return folder


def answers(server, name, item, times=4):
    """Each answer's version, revision and score. They are asked for on new connections, so workers take turns."""
    url, body = f"{server.url}/models/{name}/predict", {"inputs": {"item": [item]}}
    replies = [httpx.post(url, json=body, timeout=60, trust_env=False) for _ in range(times)]
    return {
        (each.json()["version"], each.headers["x-model-revision"], each.json()["outputs"]["output"][0])
        if each.is_success
        else (None, None, each.status_code)
        for each in replies
    }


def restart_a_worker(server):
    """Returns once the new process takes requests."""
    name, child = next(iter(server.children().items()))
    seen = len(server.output)
    child.send_signal(signal.SIGKILL)

    def takes_a_connection():
        if (new := server.children().get(name)) in (None, child):
            return False
        with httpx.Client(trust_env=False) as client:
            client.get(f"{server.url}/health/live")
            return any(each.laddr and each.laddr.port == server.port for each in new.net_connections("tcp"))

    server.wait_for(lambda: f"{name} ended" in server.output[seen:])
    server.wait_for(takes_a_connection)
