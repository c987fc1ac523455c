"""A flag and an environment variable for each setting."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from functools import wraps
from typing import Annotated, Any, TypeAlias

import typer

from serrate.config import Settings, flag_of, variable_of

Command: TypeAlias = Callable[..., None]

# The settings that bear on each kind of command.
LOADING = ("device", "cache_dir", "import_", "out_of_range")
SCORING = (*LOADING, "threads", "max_body_bytes", "max_rows", "max_ids", "max_depth", "batch_rows", "batch_ids")
EVERYTHING = tuple(field.name for field in fields(Settings))


def with_settings(names: Collection[str]) -> Callable[[Command], Command]:
    """Shows Typer an option for each of these settings, in place of the command's `settings` parameter."""
    options = [_option(field) for field in fields(Settings) if field.name in names]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            given = {option.name: arguments.pop(option.name) for option in options}
            values = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None}
            command(settings=Settings(**values), **arguments)  # type: ignore[arg-type]

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"] + options
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _option(field: Field[Any]) -> inspect.Parameter:
    repeatable = field.type == tuple[str, ...]  # Typer repeats a flag only for a list
    option = typer.Option(
        flag_of(field.name),
        envvar=variable_of(field.name),
        help=field.metadata["help"],
        metavar="<str>" if repeatable else None,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeatable else field.default,
        annotation=Annotated[list[str] | None if repeatable else field.type, option],
    )
