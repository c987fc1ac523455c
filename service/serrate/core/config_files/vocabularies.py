"""A vocabulary's file: a word on each line, and the first has id 0."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from serrate.core.config_files.source import ConfigSource
from serrate.core.config_files.toml import as_text
from serrate.core.vocabulary import FORMAT, Vocabulary, bits_of, hex_bits_of, key_of, table_of
from serrate.errors import ConfigError

SHARED_FROM_BYTES = 64 << 10

Share: TypeAlias = Callable[[str, Callable[[], bytes]], Vocabulary]
"""Gives the vocabulary that has this key. It calls the function only if no process has built the table yet."""


def read_vocabulary(source: ConfigSource, name: str, base: int | None, share: Share | None) -> Vocabulary:
    """With a `base`, the words are integers."""
    data = source.read(name)

    def build() -> bytes:
        return table_of(_keys(data, source.place(name), base), base is not None)

    if share is None or len(data) < SHARED_FROM_BYTES:
        return Vocabulary(build())
    return share(f"vocabulary-{FORMAT}-{base or 'text'}-{hashlib.sha256(data).hexdigest()[:32]}", build)


def _keys(data: bytes, path: Path, base: int | None) -> list[bytes]:
    """Whatever might shift an id or hide a word is refused."""
    text = as_text(data, path)
    end = text.find("\n", len(text.rstrip()))  # blank lines at the end shift nothing
    lines = (text if end < 0 else text[:end]).split("\n")
    keys = []
    for number, line in enumerate(lines, 1):
        if not line or line != line.strip() or "\t" in line:
            message = f"expected one word, with no tab and no space around it; found {line!r:.80}"
            raise ConfigError(f"{path}, line {number}: {message}")
        word = line if base is None else hex_bits_of(line) if base == 16 else bits_of(line)
        if word is None:
            raise ConfigError(f"{path}, line {number}: expected a 64-bit integer in base {base}; found {line!r:.80}")
        keys.append(key_of(word))
    if len(set(keys)) < len(keys):
        firsts: dict[bytes, int] = {}
        for number, key in enumerate(keys, 1):
            if (first := firsts.setdefault(key, number)) != number:
                raise ConfigError(f"{path}, line {number}: {lines[number - 1]!r:.80} is also on line {first}")
    return keys
