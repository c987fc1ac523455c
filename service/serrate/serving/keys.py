"""API keys."""

import hashlib
import hmac

from serrate.config import Settings
from serrate.config_files.toml import read_text
from serrate.errors import ConfigError, Unauthorized


def read_keys(settings: Settings) -> tuple[str, ...]:
    """Those of the setting and of the file. An empty file is an error, as it would leave the server open."""
    keys = [key for listed in settings.api_key for key in listed.replace(",", " ").split()]
    if settings.api_keys_file:
        lines = [line.strip() for line in read_text(settings.api_keys_file).splitlines()]
        keys += [line for line in lines if line and not line.startswith("#")]
    if not keys and (settings.api_keys_file or settings.api_key):
        raise ConfigError(f"{settings.api_keys_file or '--api-key'} holds no key; give one, or leave the setting out")
    return tuple(keys)


class Keys:
    """Compares digests, and all of them, so that the time taken tells nothing of a key, its length or its place."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]

    def require(self, headers: dict[bytes, bytes]) -> None:
        if not self._digests:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")
        digest = hashlib.sha256(given.strip()).digest()
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise Unauthorized("send a valid API key as 'Authorization: Bearer KEY' or as 'X-API-Key: KEY'")
