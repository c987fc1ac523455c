"""A flag, an environment variable and a config key for each setting. They win over each other in that order."""

import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias, cast

import msgspec
import typer

from serrate.core.config_files.toml import mistake, read_toml
from serrate.core.settings import Settings, flag_of, key_of, out_of_bounds, variable_of

Command: TypeAlias = Callable[..., None]

# The settings that bear on each kind of command.
LOADING = (
    "device",
    "cache_dir",
    "import_",
    "out_of_range",
    "unknown_features",
    "table_dtype",
    "tables_on_host",
    "native",
    "backend",
    "precision",
)
SCORING = (*LOADING, "threads", "max_body_bytes", "max_rows", "max_ids", "max_depth", "batch_rows", "batch_ids")
COMPILING = (*LOADING, "workers", "layout", "threads", "cuda_graphs")
EVERYTHING = tuple(field.name for field in fields(Settings))

_AS_WRITTEN: dict[Any, Any] = {Path | None: str, tuple[str, ...]: tuple[str, ...] | str}  # in a config file

_CONFIG = inspect.Parameter(
    "config",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[Path | None, typer.Option(envvar="SERRATE_CONFIG", help="A TOML file of these settings.")],
)


def with_settings(names: Collection[str]) -> Callable[[Command], Command]:
    """Shows Typer an option for each of these settings, in place of the command's `settings` parameter."""
    options = [_option(field) for field in fields(Settings) if field.name in names]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            given = {option.name: arguments.pop(option.name) for option in options}
            values: dict[str, Any] = {
                name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None
            }
            config = arguments.pop("config")
            command(settings=Settings(**(read_config(config) if config else {}) | values), **arguments)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        parameters += [_CONFIG, *options]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _option(field: Field[Any]) -> inspect.Parameter:
    repeatable = field.type == tuple[str, ...]  # Typer repeats a flag only for a list
    flag = flag_of(field.name)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if field.type in (bool, bool | None) else flag,
        show_default=False if field.default in (None, ()) else str(field.default),
        envvar=variable_of(field.name),
        help=field.metadata["help"],
        metavar="<str>" if repeatable else None,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,  # so that a config file can tell what was not given
        annotation=Annotated[list[str] | None if repeatable else cast(Any, field.type) | None, option],
    )


def read_config(path: Path) -> dict[str, Any]:
    """The settings that the file gives. Its paths count from its own folder."""
    declared = {key_of(field.name): field for field in fields(Settings)}
    kinds = [(key, _AS_WRITTEN.get(field.type, field.type), None) for key, field in declared.items()]
    given = msgspec.structs.asdict(read_toml(path, msgspec.defstruct("Config", kinds)))
    values = {}
    for key, value in given.items():
        field = declared[key]
        if problem := out_of_bounds(field, value):
            raise mistake(path, (key,), problem)
        if isinstance(value, str) and field.type in _AS_WRITTEN:
            value = (value,) if field.type == tuple[str, ...] else path.parent / os.path.expanduser(value)  # noqa: PTH111
        if value is not None:
            values[field.name] = value
    return values
