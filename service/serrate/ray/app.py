"""What a Ray Serve config file names: `serrate.ray.app:build`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
from ray import serve

from serrate.core.settings import Settings, key_of
from serrate.errors import ConfigError
from serrate.repository.sources import path_or_url
from serrate.server.ray.application import application

_NOT_IN_ARGS = ("host", "port", "ray")  # Serve's own file, and the cluster that it is sent to, settle these


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds `model`, and any of the keys of serrate's own config file."""
    declared = {key_of(field.name): field for field in fields(Settings) if field.name not in _NOT_IN_ARGS}
    kinds = [(field.name, field.type, field.default) for field in declared.values()]
    names = {field.name: key for key, field in declared.items()}
    schema = msgspec.defstruct("Args", [("model", str), *kinds], rename=names, forbid_unknown_fields=True)
    try:
        given = msgspec.structs.asdict(msgspec.convert(args, schema, strict=False, dec_hook=lambda _, text: Path(text)))
    except msgspec.ValidationError as error:
        raise ConfigError(f"the application's args are wrong: {error}") from None
    return application(path_or_url(given.pop("model")), Settings(**given))
