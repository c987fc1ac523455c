"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from serrate import __version__
from serrate.cli.flags import COMPILING, EVERYTHING, LOADING, SCORING, with_settings
from serrate.cli.replay.command import replay
from serrate.core.settings import Settings
from serrate.errors import ConfigError, LoadError, SerrateError
from serrate.repository.pipelines import PIPELINE
from serrate.repository.sources import path_or_url
from serrate.serving.telemetry.logs import printable
from serrate.wire.arrow import require_arrow

DEMO = Path(__file__).parents[1] / "demo" / "model.pt2"
DEMO_MODELS = DEMO.with_name("models")
"""That model as `demo`, with stored items, a retrieval model and a pipeline of the two."""

Archive = Annotated[Path, typer.Argument(help="A torch.export archive (.pt2).", show_default=False)]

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
@with_settings(EVERYTHING)
def serve(
    settings: Settings,
    model: Annotated[
        str | None,
        typer.Argument(
            help="An archive (.pt2), or a folder of NAME/VERSION/model.pt2: a path, or s3://, gs:// or az://.",
            envvar="SERRATE_MODEL",
        ),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Serve the small model that comes with serrate.")] = False,
    demo_feed: Annotated[bool, typer.Option("--demo-feed", help="Serve that model in a shop's whole feed.")] = False,
) -> None:
    """Serve a model, or a folder of them, over HTTP."""
    demo |= demo_feed
    if not (demo or model) or (demo and model and model != os.environ.get("SERRATE_MODEL")):
        raise ConfigError("give either an archive (serrate serve model.pt2), a folder of models, or --demo")

    from serrate.cli.serve import serve_until_stopped

    if demo_feed:
        require_arrow("--demo-feed")
        serve_until_stopped(DEMO_MODELS, replace(settings, default_model=settings.default_model or "demo"))
    else:
        serve_until_stopped(path_or_url(model) if model and not demo else DEMO, settings)


@app.command()
@with_settings((*LOADING, "shards"))
def inspect(
    settings: Settings,
    model: Archive,
    as_json: Annotated[bool, typer.Option("--json", help="Print what GET /models/NAME would give.")] = False,
    show_plan: Annotated[bool, typer.Option("--plan", help="Show how its tables would be sharded.")] = False,
    node_memory: Annotated[
        str | None, typer.Option(help="For --plan: each node's memory, such as 64GB. By default this machine's.")
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(help="Show which tables would go on a GPU with this much memory, such as 80GB.")
    ] = None,
    graph: Annotated[bool, typer.Option("--graph", help="Show its graph, with each value's axis.")] = False,
    after: Annotated[
        str | None, typer.Option(help="For --graph: the pass to show it after. By default the last.")
    ] = None,
) -> None:
    """Show what a model takes and gives, and how it will run."""
    require_file(model)

    from serrate.cli.inspection import graph_after, inspection
    from serrate.cli.plans import gpu_plan, shard_plan
    from serrate.core.host import bytes_in, usable_memory
    from serrate.repository.steps import job_of
    from serrate.serving.description import describe
    from serrate.serving.opening import open_here, start_model

    if graph or after:
        if as_json:
            raise ConfigError("--graph has no --json")
        print(graph_after(job_of(model, replace(settings, shards=None)), after), flush=True)
        return
    if gpu_memory is not None:
        if as_json or show_plan or node_memory:
            raise ConfigError("--gpu-memory can't go with --json, --plan or --node-memory")
        if not (memory := bytes_in(gpu_memory)):
            raise ConfigError("--gpu-memory must be a size, such as 80GB")
        print(gpu_plan(job_of(model, replace(settings, shards=None)), memory), flush=True)
        return
    if show_plan or node_memory:
        memory = bytes_in(node_memory) if node_memory else usable_memory()
        if as_json or not memory:
            raise ConfigError("--plan has no --json" if as_json else "--node-memory must be a size, such as 64GB")
        print(shard_plan(job_of(model, settings), memory), flush=True)
        return
    loaded = start_model(open_here(model, replace(settings, compile=False, shards=None), lenient=True))
    print(json.dumps(describe(loaded), indent=2) if as_json else inspection(loaded), flush=True)


@app.command()
@with_settings(SCORING)
def predict(
    settings: Settings,
    model: Archive,
    rows: Annotated[
        Path, typer.Argument(help="A .parquet file or a folder of them, a .csv or .tsv, or JSON Lines. - is stdin.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .parquet, .csv or .tsv file, or JSON Lines. - is stdout.")
    ] = Path("-"),
    keep: Annotated[list[str] | None, typer.Option(help="A column to copy to the output. Repeatable.")] = None,
) -> None:
    """Score a file, and write an answer for each of its rows."""
    require_file(model)

    from serrate.cli.predict.command import predict_file

    predict_file(model, rows, output, keep or [], settings)


app.command()(replay)


@app.command("compile")
@with_settings(COMPILING)
def compile_ahead(settings: Settings, model: Archive) -> None:
    """Compile a model into the cache now, for a server with the same settings on the same hardware."""
    require_file(model)

    from serrate.core.host import usable_cpus
    from serrate.server.processes.layout import count_gpus, lay_out
    from serrate.serving.opening import compile_archive

    spec = lay_out(settings, usable_cpus(), count_gpus(settings.device))[0]
    print(f"Compiling {printable(str(model))}, which takes about a minute unless it is in the cache", flush=True)
    print(f"Compiled: {compile_archive(model, spec.settings)}")


@app.command()
@with_settings((*LOADING, "threads", "compile", "cuda_graphs"))
def doctor(
    settings: Settings,
    model: Annotated[
        Path, typer.Argument(help="An archive (.pt2). By default the demo model.", show_default=False)
    ] = DEMO,
) -> None:
    """Show what this host has and lacks, and check and time each way to run a model on it. A wrong score exits 1."""
    require_file(model)

    from serrate.cli.doctor import examine

    if problem := examine(model, settings):
        raise SerrateError(problem)


def require_file(path: Path) -> None:
    if os.path.lexists(path if path.name == PIPELINE else path / PIPELINE):
        raise LoadError(
            f"{path} is a pipeline, and this command takes one model: give a stage's .pt2 archive. "
            "serrate serve and serrate.load run a pipeline"
        )
    if not path.is_file():
        raise LoadError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; give a .pt2 archive")


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        app(prog_name="serrate")
    except SerrateError as error:
        sys.exit(f"serrate: {printable(str(error))}")
