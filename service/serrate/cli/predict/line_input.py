"""JSON Lines as parts. What one read brings is one part or more, so a slow writer gets its answers as it goes."""

from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from serrate.cli.lines import Line, is_row, read_lines
from serrate.cli.predict.files import STANDARD_STREAM, STDIN
from serrate.cli.predict.parts import Part, rows_in_a_part
from serrate.core.rows import Ints, Rows
from serrate.core.settings import Settings
from serrate.datafiles.formats import format_of
from serrate.datafiles.rows import Failure, find_failures
from serrate.errors import ConfigError, InvalidRequest, MalformedBody, RequestError, TooLarge
from serrate.wire.decode import Decoder
from serrate.wire.parse import parse
from serrate.wire.request import Encoding

_parse_object = msgspec.json.Decoder(dict[str, Any]).decode


class LineInput:
    unit = "B"

    def __init__(
        self, source: Path, keep: list[str], decoder: Decoder, settings: Settings, line_for_line: bool
    ) -> None:
        """With `line_for_line`, a line may also be a whole request, and a blank one is an entry too."""
        self._source, self._keep, self._decoder, self._line_for_line = source, keep, decoder, line_for_line
        self._format, self._features = format_of(source), set(decoder.signature.features)
        self._most_rows, self._max_bytes = rows_in_a_part(decoder, settings), settings.max_body_bytes
        self._never_seen: set[str] | None = None
        """The kept names that no row has had. None before the first row."""

    def total(self) -> int | None:
        is_plain_file = self._source != STANDARD_STREAM and self._source.is_file() and not self._format.compression
        return self._source.stat().st_size if is_plain_file else None

    def __iter__(self) -> Iterator[Part]:
        is_stream = self._source == STANDARD_STREAM
        with (
            open(STDIN, "rb", closefd=False) if is_stream else self._source.open("rb") as file,
            self._format.reading(file, self._source) as plain,
        ):
            for lines in read_lines(cast(BufferedIOBase, plain).read1, self._max_bytes):
                coming = (line for line in lines if self._line_for_line or line.text != b"")
                while (part := self._part(coming)).size:
                    yield part
        if self._never_seen:
            raise ConfigError(f"no line of {self._source} has {min(self._never_seen)!r} to keep")

    def _part(self, lines: Iterator[Line]) -> Part:
        """It ends by the rows that its lines ask for, since a short line can ask for a great many."""
        texts: list[bytes] = []
        part, rows = Part(0, LineRows(self._decoder, texts), 0, {name: [] for name in self._keep}), 0
        for at, (number, text) in enumerate(lines):
            part.first_line = number - at if self._line_for_line else None
            part.progress += len(text or b"") + 1
            for column in part.kept.values():
                column.append(None)
            try:
                texts.append(self._read(part, at, text))
            except RequestError as error:
                part.failures[at] = Failure.of(error, None if self._line_for_line else error.path or f"line {number}")
                texts.append(b"")
            rows += 1 + (len(part.requests[at].rows) if at in part.requests else 0)
            if rows >= self._most_rows:
                break
        part.size = len(texts)
        return part

    def _read(self, part: Part, at: int, text: bytes | None) -> bytes:
        """The row's features, or nothing where the line is no row."""
        if text is None:
            raise TooLarge(f"the line is over {self._max_bytes} bytes; raise --max-body-bytes")
        if not text:
            part.blank.append(at)
        elif self._keep:
            row = _row_of(text, self._decoder)
            if self._never_seen != set():
                self._never_seen = set(self._never_seen or self._keep) - row.keys()
            for name, column in part.kept.items():
                column[at] = row.get(name) if name in self._features else row.pop(name, None)
            return msgspec.json.encode(row)
        elif is_row(text, self._features):
            return text
        elif self._line_for_line:
            part.requests[at] = self._decoder.decode(text, Encoding.JSON)
        else:
            raise InvalidRequest("the line is a whole request, and only JSON Lines can hold its answer")
        return b""


class LineRows:
    def __init__(self, decoder: Decoder, texts: list[bytes]) -> None:
        """Each text that is chosen is exactly one JSON object."""
        self._decoder, self._texts = decoder, texts

    def decode(self, chosen: Ints) -> Rows:
        body = b'{"instances":[%s]}' % b",".join([self._texts[at] for at in chosen.tolist()])
        return self._decoder.decode(body, Encoding.JSON).rows

    def failures(self, chosen: Ints) -> dict[int, Failure]:
        rows, failures = {}, {}
        for at in chosen.tolist():
            try:
                rows[at] = _row_of(self._texts[at], self._decoder)
            except RequestError as error:
                failures[at] = Failure.of(error)
        parsed = np.array(list(rows), np.int64)
        return failures | find_failures(
            self._decoder, parsed, lambda some: {"instances": [rows[at] for at in some.tolist()]}
        )


def _row_of(text: bytes, decoder: Decoder) -> dict[str, Any]:
    try:
        row = _parse_object(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MalformedBody(f"the line is not a JSON object: {error}") from None
    if text.count(b":") > len(row):  # it may repeat a key, which only the slower parser notices
        parse(text, Encoding.JSON, decoder.limits.max_depth)
    return row
