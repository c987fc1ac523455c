"""The server under test: where it is, and what it says of its model."""

import re
import ssl
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from serrate.core.signature import DenseFeature, IdCount, Shapes, Signature, SparseFeature
from serrate.core.vocabulary import Word
from serrate.errors import ConfigError
from serrate.wire.request import Limits

ROUTE = re.compile(r"(.*?)(?:/models/([^/]+)(?:/versions/([^/]+))?)?(?:/predict)?/*", re.DOTALL)
TIMEOUT_SECONDS = 10
FEED_ITEMS = 20


@dataclass(frozen=True)
class Described:
    name: str
    signature: Signature
    """Its lengths are also within those of the features' rules."""
    limits: Limits
    words: dict[str, Word | None]
    """For each feature that takes no plain ids, a word of its vocabulary, or None where ids go as hexadecimal."""
    ends: dict[str, tuple[float | None, float | None]]
    """The rules `min` and `max`, of each feature that has either."""
    feed_options: dict[str, Any] | None = None
    """For a pipeline, the fields that its requests have beside the user. Its `signature` has the user's features."""


class Target:
    """`url` is a server's, perhaps under a proxy's prefix, or that of one of its predict routes."""

    def __init__(
        self, url: str, model: str | None = None, api_key: str | None = None, ca_file: Path | None = None
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            route = ROUTE.fullmatch(quote(parts.path, "/%"))
            if not route or not parts.hostname or parts.scheme not in ("http", "https") or parts.username:
                raise ValueError("it is not of the form http://HOST:PORT or https://HOST:PORT")
            self.host, self.port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
            self._headers = {"Host": parts.netloc.encode("idna").decode()}
        except ValueError as error:
            raise ConfigError(f"can't use the URL {url!r:.200}: {error}") from None
        self._root = f"{parts.scheme}://{parts.netloc}"
        self._prefix, self._version = route[1], route[3] and unquote(route[3])
        self._model = model or (route[2] and unquote(route[2]))
        if api_key:
            if not re.fullmatch(r"[!-~]+", api_key.strip()):
                raise ConfigError("--api-key must be printable ASCII, with no spaces")
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        try:
            self.tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "https" else None
        except OSError as error:
            raise ConfigError(f"can't use {ca_file} as PEM certificates to trust: {error}") from None

    def request(self, model: str, body: bytes, content_type: str) -> bytes:
        """A whole predict request, as it goes over the wire."""
        version = f"/versions/{quote(self._version, '')}" if self._version else ""
        headers = self._headers | {"Content-Type": content_type, "Content-Length": str(len(body))}
        lines = [f"POST {self._prefix}/models/{quote(model, '')}{version}/predict HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode() + body

    def describe(self) -> Described:
        """Of several versions, the one with the most traffic. Raises `ConfigError`."""
        try:
            served = msgspec.json.decode(self._get("/models"))["models"]
            names = sorted({page["name"] for page in served})
            if not names:
                raise ConfigError(f"{self._root} serves no model yet; wait until its /health/ready passes")
            if not self._model and len(names) > 1:
                raise ConfigError(f"the server has the models {', '.join(names):.500}; choose one with --model")
            name = self._model or names[0]
            pages = [page for page in served if page["name"] == name and self._version in (None, page["version"])]
            if not pages:
                has = ", ".join(f"{page['name']} (version {page['version']})" for page in served)
                version = f" of version {self._version!r:.80}" if self._version else ""
                raise ConfigError(f"the server has no model {name!r:.80}{version}; it has {has:.500}")
            page = _busiest(pages)
            return _described_pipeline(page, served) if page.get("stages") else described(page)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
            raise ConfigError(f"{self._root}{self._prefix}/models does not answer as a serrate server does") from None

    def _get(self, path: str) -> bytes:
        url = self._root + self._prefix + path
        try:
            if self.tls:
                connection: HTTPConnection
                connection = HTTPSConnection(self.host, self.port, timeout=TIMEOUT_SECONDS, context=self.tls)
            else:
                connection = HTTPConnection(self.host, self.port, timeout=TIMEOUT_SECONDS)
            with closing(connection):
                connection.request("GET", self._prefix + path, headers=self._headers)
                reply = connection.getresponse()
                status, body = reply.status, reply.read()
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(f"can't trust {url}: {error.verify_message}; give its issuer with --ca-file") from None
        except (OSError, HTTPException) as error:
            raise ConfigError(f"can't reach {url}: {error!s:.200}; check the scheme, the host and the port") from None
        if status == 401:
            raise ConfigError(f"{url} wants a valid key; give one with --api-key or SERRATE_API_KEY")
        if status != 200:
            raise ConfigError(f"{url} answered {status}: {body[:200].decode(errors='replace')}")
        return body


def described(page: dict[str, Any]) -> Described:
    """From what `GET /models/NAME` gives."""
    sparse, dense, batch = [], [], page["batch"]
    words: dict[str, Word | None] = {}
    ends: dict[str, tuple[float | None, float | None]] = {}
    for name, entry in page["features"].items():
        rules = entry["rules"]
        if entry["kind"] == "sparse":
            feature = msgspec.convert(entry | {"name": name}, SparseFeature)
            sparse.append(replace(feature, max_length=rules.get("max_length", feature.max_length)))
        elif "length_of" not in rules:
            dense.append(msgspec.convert(entry | {"name": name}, DenseFeature))
        if "min" in rules or "max" in rules:
            ends[name] = rules.get("min"), rules.get("max")
        if "vocabulary_size" in rules:
            words[name] = _first_word([row[name] for row in page["example"]["instances"]])
        elif "hash" in rules or "base" in rules:
            words[name] = None
    bounds = [
        IdCount(argument, _features_in(argument, sparse), bound["least"], bound["most"])
        for argument, bound in batch["ids"].items()
    ]
    shapes = Shapes(batch["min_rows"], batch["max_rows"], tuple(bounds), batch["rows_independent"])
    signature = Signature(tuple(sparse), tuple(dense), shapes=shapes)
    limits = msgspec.convert(page["limits"], Limits)
    return Described(page["name"], signature, limits, words, ends)


def _busiest(pages: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return max(pages, key=lambda page: page["traffic_share"])


def _described_pipeline(page: dict[str, Any], served: list[dict[str, Any]]) -> Described:
    """Each of the user's features is as the strictest stage takes it."""
    if not (example := page["example"]):
        raise ConfigError(f"a stage of the pipeline {page['name']!r} does not serve yet; see /models")
    stages = [
        _busiest(each for each in served if each["name"] == own["model"] and own["version"] in (None, each["version"]))
        for own in page["stages"]
    ]
    features = {}
    for name in example["shared"]:
        entries = [stage["features"][name] for stage in stages if name in stage["features"]]
        features[name] = dict(min(entries, key=lambda entry: (entry["kind"] == "sparse", entry.get("weighted", False))))
        for limit in ("ids", "max_length"):
            features[name][limit] = min(filter(None, (entry.get(limit) for entry in entries)), default=None)
    options = {"top_k": page["stages"][-1]["top_k"] or FEED_ITEMS, "rank_by": example.get("rank_by")}
    user = page | {"features": features, "example": {"instances": [example["shared"]]}}
    return replace(described(user), feed_options=options)


def _features_in(argument: str, sparse: list[SparseFeature]) -> tuple[int, ...]:
    """A lone list inside a dict is named after its key alone, unless that is taken."""
    holders = [feature.kjt or feature.name for feature in sparse]
    if not any(f".{argument}".endswith(f".{each}") for each in holders):
        argument = argument.removesuffix("_")  # Merlin puts two underscores before `values`
    holder = (
        argument
        if argument in holders
        else max(filter(lambda h: argument.endswith(f".{h}"), holders), key=len, default=None)
    )
    return tuple(f for f, own in enumerate(holders) if own == holder)


def _first_word(value: Any) -> Word | None:
    if isinstance(value, dict):
        return _first_word(value["values"])
    if isinstance(value, list):
        return next((word for word in map(_first_word, value) if word is not None), None)
    return value if isinstance(value, int) else str(value)
