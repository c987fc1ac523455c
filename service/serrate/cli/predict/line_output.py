"""Scored parts as JSON Lines."""

from typing import IO, Any

import msgspec

from serrate.cli.predict.parts import ERROR, Part, Scored, kept_names
from serrate.datafiles.rows import Failure
from serrate.wire.encode import plain_outputs

OUTPUTS = "outputs"
JSON = msgspec.json.Encoder(enc_hook=str)


class LineOutput:
    def __init__(self, file: IO[bytes], keep: list[str]) -> None:
        self._file, self._names = file, kept_names(keep, (OUTPUTS, ERROR))

    def write(self, part: Part, scored: Scored) -> None:
        answers: list[Any] = [None] * part.size
        outputs = plain_outputs(scored.scores)
        for at, *scores in zip(scored.entries.tolist(), *outputs.values(), strict=True):
            answers[at] = {OUTPUTS: dict(zip(outputs, scores, strict=True))}
        for at, answer in scored.answers.items():
            answers[at] = answer
        for at, failure in part.failures.items():
            answers[at] = {ERROR: str(failure)} if part.first_line is None else _in_full(failure, part.first_line + at)
        for at in part.blank:
            answers[at] = msgspec.Raw(b"")
        if part.kept:
            names = [self._names[name] for name in part.kept]
            columns = [cells if isinstance(cells, list) else cells.to_pylist() for cells in part.kept.values()]
            rows = zip(answers, *columns, strict=True)
            answers = [dict(zip(names, cells, strict=True)) | answer for answer, *cells in rows]
        self._file.write(JSON.encode_lines(answers))
        self._file.flush()

    def close(self) -> None:
        """Every part was written whole."""


def _in_full(failure: Failure, line: int) -> dict[str, Any]:
    answer = {"line": line, ERROR: failure.message, "code": failure.code}
    return answer | {"path": failure.place} if failure.place else answer
