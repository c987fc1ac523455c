"""The life of `serrate predict`: check the files, load, then read, score and write until the input ends."""

import gc
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import IO

from tqdm import tqdm

from serrate.cli.predict.files import (
    STANDARD_STREAM,
    input_kind,
    model_files,
    open_output,
    output_kind,
    refuse_to_overwrite,
    unchanged,
)
from serrate.cli.predict.line_input import LineInput
from serrate.cli.predict.line_output import LineOutput
from serrate.cli.predict.parts import ERROR, Input, Output, Part
from serrate.cli.predict.scoring import Decoded, PartScorer
from serrate.core.settings import Settings
from serrate.datafiles.formats import Kind
from serrate.errors import SerrateError
from serrate.serving.local import LocalModel
from serrate.serving.opening import open_here
from serrate.wire.arrow import require_arrow

HOPELESS_ROWS = 1000
"""Where so many fail before any is scored, the fault is the file's, and it stops."""
COLLECT_AFTER = 200_000
"""New objects. A part is a great many lists that die together, and collecting meanwhile would double their cost."""


def predict_file(archive: Path, source: Path, target: Path, keep: list[str], settings: Settings) -> None:
    """Raises a `SerrateError` at the end if any row failed."""
    try:
        refuse_to_overwrite(target, {source: "the input", archive: "the model"})
        if {input_kind(source), output_kind(target)} != {"jsonl"}:
            require_arrow("Parquet or CSV")
        info, loaded, updates = open_here(archive, settings)
        refuse_to_overwrite(target, model_files(archive, updates.revision))
        gc.freeze()  # torch's objects live for good, and every full collection would walk them
        gc.set_threshold(COLLECT_AFTER)
        score_file(LocalModel(info, loaded.engine, settings), source, target, list(dict.fromkeys(keep)), settings)
    except BrokenPipeError:
        raise  # the reader has seen enough, and Typer exits without a word
    except OSError as error:
        raise SerrateError(f"{error.filename or f'scoring {source} into {target}'}: {error.strerror}") from error


def score_file(model: LocalModel, source: Path, target: Path, keep: list[str], settings: Settings) -> None:
    """Raises a `SerrateError` at the end if any row failed. After any other fault, it leaves the target as it was."""
    kinds = input_kind(source), output_kind(target)
    line_for_line = kinds == ("jsonl", "jsonl") and not keep
    reader, scorer = _input(kinds[0], source, keep, model, settings, line_for_line), PartScorer(model)
    tally = _Tally(line_for_line)
    with (
        open_output(target) as file,
        closing(_output(kinds[1], file, keep, model)) as writer,
        unchanged(source, may_grow=kinds[0] == "jsonl"),
    ):
        hidden = not sys.stderr.isatty() or file.isatty()  # a bar would garble answers on the same screen
        with (
            tqdm(total=reader.total(), unit=reader.unit, unit_scale=True, disable=hidden) as bar,
            closing(_decoded(iter(reader), scorer.decode, ahead=_never_waits(source))) as parts,
        ):
            for part, decoded in parts:
                scored = scorer.score(part, decoded)
                tally.add(part)
                writer.write(part, scored)
                bar.update(part.progress)
            bar.update((bar.total or bar.n) - bar.n)  # the white space that lines lost
    tally.raise_if_any_failed()


def _input(
    kind: Kind, source: Path, keep: list[str], model: LocalModel, settings: Settings, line_for_line: bool
) -> Input:
    if kind == "jsonl":
        return LineInput(source, keep, model.decoder, settings, line_for_line)
    from serrate.cli.predict.table_input import CsvInput, ParquetInput

    return (ParquetInput if kind == "parquet" else CsvInput)(source, keep, model.decoder, settings)


def _output(kind: Kind, file: IO[bytes], keep: list[str], model: LocalModel) -> Output:
    if kind == "jsonl":
        return LineOutput(file, keep)
    from serrate.cli.predict.table_output import TableOutput

    return TableOutput(file, kind, keep, model.info.signature)


def _never_waits(source: Path) -> bool:
    """A thread that waits on a pipe can't be stopped."""
    return source != STANDARD_STREAM and (source.is_file() or source.is_dir())


def _decoded(
    parts: Iterator[Part], decode: Callable[[Part], Decoded | None], ahead: bool
) -> Generator[tuple[Part, Decoded | None], None, None]:
    """With `ahead`, a thread reads and decodes the next part while the caller scores this one."""
    decoded = ((part, decode(part)) for part in parts)
    if not ahead:
        yield from decoded
        return
    with ThreadPoolExecutor(1, "serrate-read") as reader:
        coming = reader.submit(next, decoded, None)
        while found := coming.result():
            coming = reader.submit(next, decoded, None)
            yield found


class _Tally:
    def __init__(self, line_for_line: bool) -> None:
        self._line_for_line, self._noun = line_for_line, "line" if line_for_line else "row"
        self._done = self._failed = 0
        self._first = ""

    def add(self, part: Part) -> None:
        if part.failures and not self._first:
            at = min(part.failures)
            self._first = f"The first is {self._noun} {self._done + at + 1}: {part.failures[at]}"
        if not self._line_for_line and self._failed == self._done:
            leading = next((at for at in range(part.size) if at not in part.failures), part.size)
            if self._done + leading >= HOPELESS_ROWS:
                raise SerrateError(f"the first {HOPELESS_ROWS} rows all failed. {self._first}")
        self._done, self._failed = self._done + part.size, self._failed + len(part.failures)

    def raise_if_any_failed(self) -> None:
        if self._failed:
            counted = f"{self._failed} of {self._done} {self._noun}s"
            raise SerrateError(f'{counted} failed, and have an "{ERROR}". {self._first}')
