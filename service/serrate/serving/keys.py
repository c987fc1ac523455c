"""API keys, and their names."""

import hashlib
import hmac
import re
from pathlib import Path
from typing import NamedTuple

from serrate.core.config_files.toml import read_text
from serrate.core.settings import Settings
from serrate.errors import ConfigError, Unauthorized

# A name is a comment, since any other line, whatever it holds, is a key.
_NAME = re.compile(r"#\s*name\s*:\s*(.+)", re.IGNORECASE)
_UNSENDABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Key(NamedTuple):
    digest: bytes
    name: str | None

    @classmethod
    def of(cls, secret: str, name: str | None = None) -> "Key":
        return cls(hashlib.sha256(secret.encode(errors="surrogateescape")).digest(), name)


class Keys(tuple[Key, ...]):
    """Those that a caller may send. With none, the server is open."""

    def require(self, headers: dict[bytes, bytes]) -> str | None:
        """The name of the caller's key. All digests are compared, so that the time taken tells nothing of a key."""
        if not self:
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")
        digest = hashlib.sha256(given.strip()).digest()
        names = [name for known, name in self if hmac.compare_digest(digest, known)]
        if not names:
            raise Unauthorized("send a valid API key as 'Authorization: Bearer KEY' or as 'X-API-Key: KEY'")
        return names[0]


def read_keys(settings: Settings, again: bool = False) -> Keys:
    """Those of the file and of the setting. Having none is an error, as it would leave the server open.

    Read `again`, the file must hold one of its own: an empty file is more often an accident than a wish.
    """
    filed = _keys_in(settings.api_keys_file) if settings.api_keys_file else []
    listed = [Key.of(secret) for text in settings.api_key for secret in text.replace(",", " ").split()]
    if not filed and (again or not listed) and (settings.api_keys_file or settings.api_key):
        raise ConfigError(f"{settings.api_keys_file or '--api-key'} holds no key; give one, or leave the setting out")
    return Keys(filed + listed)


def _keys_in(path: Path) -> list[Key]:
    keys, name = [], None
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        if not line.startswith("#") and not _UNSENDABLE.search(line):
            keys.append(Key.of(line, name))
        name = named[1] if (named := _NAME.fullmatch(line)) else None
    return keys
