"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from serrate import __version__
from serrate.cli.flags import with_settings
from serrate.config import Settings
from serrate.errors import ConfigError, LoadError, SerrateError

DEMO = Path(__file__).parents[1] / "demo" / "model.pt2"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def show_version(asked: bool) -> None:
    if asked:
        print(f"serrate {__version__}")
        raise typer.Exit


@app.callback()
def serrate(
    version: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None:
    """An inference server for exported sparse PyTorch models."""


@app.command()
@with_settings
def serve(
    settings: Settings,
    model: Annotated[Path | None, typer.Argument(help="A torch.export archive (.pt2).", show_default=False)] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Serve the small model that comes with serrate.")] = False,
) -> None:
    """Serve a model over HTTP."""
    if demo == (model is not None):
        raise ConfigError("give either an archive (serrate serve model.pt2) or --demo")
    path = model or DEMO
    if not path.is_file():
        raise LoadError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; give a .pt2 archive")

    from serrate.cli.serve import serve_until_stopped

    serve_until_stopped(path, settings)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        app(prog_name="serrate")
    except SerrateError as error:
        sys.exit(f"serrate: {error}")
