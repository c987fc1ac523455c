"""What a person reads when the server is ready."""

import json
import shlex
from collections.abc import Sequence
from urllib.parse import quote

from serrate.batching.collate import row_capacity
from serrate.serving.model import Model
from serrate.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.wire.schema import example_request

NAMES_SHOWN = 8
EXAMPLE_CHARACTERS = 1000


def summary(model: Model, url: str, seconds: float) -> str:
    signature, report = model.signature, model.report
    facts = [
        ("sparse", _names(signature.sparse)),
        ("dense", _names(signature.dense)),
        ("outputs", _names(signature.outputs)),
        ("weights", f"{size(report.weight_bytes)} on {report.device}"),
        ("path", f"{report.path}: {report.reason}"),
        ("batches", batches(signature)),
        *[("warning", warning) for warning in report.warnings],
        ("more", f"{url}/docs  {url}/models  {url}/metrics"),
    ]
    lines = [f"Ready in {seconds:.1f} s: serving {model.name}, version {model.version}, at {url}"]
    lines += [f"  {label:8} {text}" for label, text in facts]
    return "\n".join([*map(printable, lines), "Try it:", f"  {_curl(model, url)}"])


def printable(text: str) -> str:
    """Names come from the archive, and must not reach a terminal as its control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def _names(entries: Sequence[SparseFeature | DenseFeature | Output]) -> str:
    shown = ", ".join(entry.name for entry in entries[:NAMES_SHOWN]) or "none"
    return shown if len(entries) <= NAMES_SHOWN else f"{shown} and {len(entries) - NAMES_SHOWN} more"


def span(least: int, most: int | None) -> str:
    return f"{least} or more" if most is None else f"exactly {most}" if least == most else f"{least} to {most}"


def batches(signature: Signature) -> str:
    rows = span(signature.shapes.min_rows, signature.shapes.max_rows)
    if signature.shapes.rows_independent and row_capacity(signature) != 0:
        return f"{rows} rows; requests are joined, padded and split to fit"
    return f"{rows} rows; each request runs alone, as it is"


def _curl(model: Model, url: str) -> str:
    post = f"curl -s {shlex.quote(url + '/predict')} -H 'Content-Type: application/json' -d"
    body = json.dumps(example_request(model.signature, model.rules))
    if len(body) <= EXAMPLE_CHARACTERS:
        return f"{post} {shlex.quote(body)}"
    return f"curl -s {shlex.quote(f'{url}/models/{quote(model.name)}/example')} | {post} @-"
