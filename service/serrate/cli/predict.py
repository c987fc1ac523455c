"""The life of `serrate predict`: open, load, then read, score and write until the input ends."""

import asyncio
import gc
import os
import stat
import sys
from contextlib import closing, suppress
from dataclasses import replace
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from serrate.cli.answers import Answerer
from serrate.cli.lines import read_lines
from serrate.core.settings import Settings
from serrate.errors import ConfigError, SerrateError
from serrate.serving.opening import open_here, start_model
from serrate.wire.arrow import format_of, require_arrow

STANDARD_STREAM = Path("-")
STDIN, STDOUT = 0, 1


def predict_file(archive: Path, source: Path, target: Path, keep: list[str], settings: Settings) -> None:
    """Raises a `SerrateError` at the end if any row failed."""
    settings = replace(settings, compile=False, max_queue=sys.maxsize)  # a round is small, and nobody could try again
    try:
        read = os.fstat(STDIN) if source == STANDARD_STREAM else source.stat()
        _refuse_to_overwrite(target, {"input": read, "model": archive.stat()})
        if not keep and format_of(source) == format_of(target) == "jsonl":
            return _predict_lines(archive, source, target, settings)
        require_arrow("Parquet, CSV or --keep")
        from serrate.cli.predict_table import predict_table

        return predict_table(archive, source, target, keep, settings)
    except BrokenPipeError:
        raise  # the reader has seen enough, and Typer exits without a word
    except OSError as error:
        raise SerrateError(f"{error.filename or f'scoring {source} into {target}'}: {error.strerror}") from error


def _predict_lines(archive: Path, source: Path, target: Path, settings: Settings) -> None:
    with FileIO(STDIN, closefd=False) if source == STANDARD_STREAM else FileIO(source) as reader:
        model = start_model(open_here(archive, settings))
        gc.freeze()  # torch's objects live for good, and every full collection would walk them
        answerer = Answerer(model, settings)
        with closing(model.scheduler), _open_for_writing(target) as writer:
            count = _stream(reader, writer, answerer, settings.max_body_bytes)
    if answerer.failures:
        raise SerrateError(f'{answerer.failures} of {count} lines failed; their answers have an "error"')


def _refuse_to_overwrite(target: Path, needed: dict[str, os.stat_result]) -> None:
    with suppress(FileNotFoundError):
        found = os.fstat(STDOUT) if target == STANDARD_STREAM else target.stat()
        for name, file in needed.items():
            if stat.S_ISREG(found.st_mode) and os.path.samestat(found, file):
                raise ConfigError(f"the output is the same file as the {name}; write to another")


def _open_for_writing(target: Path) -> BinaryIO:
    return open(STDOUT, "wb", closefd=False) if target == STANDARD_STREAM else target.open("wb")


def _stream(reader: FileIO, writer: BinaryIO, answerer: Answerer, max_line_bytes: int) -> int:
    """Returns the number of lines."""
    total = os.fstat(reader.fileno()).st_size if reader.seekable() else None
    hidden = not sys.stderr.isatty() or writer.isatty()  # a bar would garble answers on the same screen
    count = 0
    with asyncio.Runner() as runner, tqdm(total=total, unit="B", unit_scale=True, disable=hidden) as bar:
        for lines in read_lines(lambda size: os.read(reader.fileno(), size), max_line_bytes):
            for jobs in answerer.rounds(lines):
                writer.write(runner.run(answerer.answer(jobs)))
                bar.update(sum(len(line.text or b"") + 1 for job in jobs for line in job.lines))
            writer.flush()
            count = lines[-1].number
        bar.update((total or bar.n) - bar.n)  # the white space that lines lost
    return count
