"""`serrate predict` for tables. One thread reads and decodes the next part while this one is scored."""

import gc
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from serrate.cli.table_parts import Parts, TablePart
from serrate.core.rows import Rows, no_scores
from serrate.core.settings import Settings
from serrate.core.writing import replacing
from serrate.errors import ConfigError, NotReady, RequestError, SerrateError
from serrate.serving.local import LocalModel, open_local
from serrate.wire.arrow import format_of
from serrate.wire.arrow.columns import score_column
from serrate.wire.arrow.writing import ERROR, ScoreWriter
from serrate.wire.encode import encodable

HOPELESS_ROWS = 1000
"""Where so many fail and none has been scored, the fault is the file's, and it stops."""
_PLACE = re.compile(r"inputs\.(.+)\.values(\[\d+\])|inputs\.(.+?)\[0\](.*)|(?:inputs|instances\[0\])\.(.+)", re.DOTALL)


def predict_table(archive: Path, source: Path, target: Path, keep: list[str], settings: Settings) -> None:
    model = LocalModel(*open_local(archive, settings))
    gc.freeze()  # torch's objects live for good, and every full collection would walk them
    score_file(model, source, target, list(dict.fromkeys(keep)), settings)


def score_file(model: LocalModel, source: Path, target: Path, keep: list[str], settings: Settings) -> None:
    """Raises a `SerrateError` at the end if any row failed. After any other fault, it leaves no file."""
    scorer, parts = PartScorer(model), Parts(source, keep, model.decoder, settings)
    if clash := next((name for name in keep if name in (*scorer.outputs, ERROR)), None):
        raise ConfigError(f"can't keep {clash!r}, since the output has a column of that name; rename it in the input")
    bar = tqdm(total=parts.total(), unit=" rows", unit_scale=True, disable=None if target != Path("-") else True)
    with (
        nullcontext(target) if target == Path("-") or _is_special(target) else replacing(target) as draft,
        nullcontext(sys.stdout.buffer) if target == Path("-") else draft.open("wb") as file,
        closing(ScoreWriter(file, format_of(target), scorer.outputs)) as writer,
        bar,
    ):
        for part, rows in _decoded_ahead(iter(parts), scorer):
            writer.write(scorer.score(part, rows))
            bar.update(part.rows)
        if not scorer.done:
            writer.write(scorer.nothing(keep))
    if scorer.failures:
        raise SerrateError(f'{scorer.failures} of {scorer.done} rows failed, and have an "{ERROR}". {scorer.first}')


class PartScorer:
    def __init__(self, model: LocalModel) -> None:
        self._model, signature = model, model.info.signature
        self.apart = model.budget.alone or bool(signature.free_widths)
        """Whether a row's score may depend on the others in its request."""
        self._empty = {name: score_column(column) for name, column in no_scores(signature).items()}
        self.outputs = list(self._empty)
        if ERROR in self.outputs:
            raise ConfigError(f"the model has an output named {ERROR!r}, which only JSON Lines without --keep can hold")
        self.done = self.failures = 0
        self.first = ""

    def score(self, part: TablePart, rows: Rows | None) -> pa.Table:
        """`rows` are all of the part's, if they are decoded already."""
        edges = [*((part.starts or range(part.rows)) if self.apart else [0]), part.rows]
        table = pa.concat_tables([each for span in pairwise(edges) for each in self._tables(part, *span, rows)])
        return pa.table(part.kept | dict(zip(table.column_names, table.columns, strict=True)))

    def nothing(self, keep: list[str]) -> pa.Table:
        return pa.table(dict.fromkeys(keep, pa.nulls(0)) | self._empty | {ERROR: pa.nulls(0, pa.string())})

    def _tables(self, part: TablePart, start: int, end: int, rows: Rows | None = None) -> Iterator[pa.Table]:
        """Rows that fail together are halved until the bad ones stand alone."""
        try:
            scores = self._model.score(part.decode(start, end).rows if rows is None else rows)
        except NotReady:
            raise
        except RequestError as error:
            cause = _explained(error)
        else:
            self.done += end - start
            columns = {name: score_column(column) for name, column in scores.items()}
            yield pa.table(columns | {ERROR: pa.nulls(end - start, pa.string())})
            return
        if end - start > 1 and not self.apart:
            yield from self._tables(part, start, (start + end) // 2)
            yield from self._tables(part, (start + end) // 2, end)
            return
        self.first = self.first or f"The first is row {self.done + 1}: {cause}"
        self.done, self.failures = self.done + end - start, self.failures + end - start
        if self.failures == self.done >= HOPELESS_ROWS:
            raise SerrateError(f"the first {self.done} rows all failed. {self.first}")
        nulls = {name: pa.nulls(end - start, column.type) for name, column in self._empty.items()}
        yield pa.table(nulls | {ERROR: pa.repeat(cause, end - start)})


def _decoded_ahead(parts: Iterator[TablePart], scorer: PartScorer) -> Iterator[tuple[TablePart, Rows | None]]:
    def fetch() -> tuple[TablePart, Rows | None] | None:
        if (part := next(parts, None)) and not scorer.apart:
            with suppress(RequestError):
                return part, part.decode(0, part.rows).rows
        return part and (part, None)

    with ThreadPoolExecutor(1, "serrate-read") as reader:
        coming = reader.submit(fetch)
        while found := coming.result():
            coming = reader.submit(fetch)
            yield found


def _explained(error: RequestError) -> str:
    place = _PLACE.fullmatch(error.path or "")
    return encodable(f"{''.join(filter(None, place.groups()))}: {error}" if place else str(error))


def _is_special(path: Path) -> bool:
    """A pipe, a device or a link, which a rename would replace."""
    return path.is_symlink() or (path.exists() and not path.is_file())
