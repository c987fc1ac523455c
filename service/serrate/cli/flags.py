"""A flag and an environment variable for each setting."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from serrate.config import Settings, flag_of, variable_of


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer an option for each setting, in place of the command's `settings` parameter."""
    options = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[
                field.type,
                typer.Option(flag_of(field.name), envvar=variable_of(field.name), help=field.metadata["help"]),
            ],
        )
        for field in fields(Settings)
    ]

    @wraps(command)
    def run(**arguments: Any) -> None:
        settings = Settings(**{option.name: arguments.pop(option.name) for option in options})
        command(settings=settings, **arguments)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"] + options
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
