"""An answer for each line of a file, through the server's decoder and scheduler."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from serrate.cli.lines import Line, is_row
from serrate.core.chunks import Budget
from serrate.core.settings import Settings
from serrate.errors import RequestError, TooLarge, drop_traceback
from serrate.serving.model import Model
from serrate.wire.encode import as_asked, encodable, plain_outputs
from serrate.wire.request import Encoding, Request


@dataclass(slots=True)
class PredictJob:
    """Neighbouring lines that are rows, decoded as one request, or else a single line."""

    lines: Sequence[Line]
    by_row: bool = False
    request: Request | RequestError | None = None  # None for a blank line


class Answerer:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._features = set(model.signature.features)
        # The rows of one request are padded to one width, which can change their scores.
        apart = Budget(model.signature, settings).alone or model.signature.free_widths
        self._most_joined = 1 if apart else settings.batch_rows
        self.failures = 0

    def rounds(self, lines: Sequence[Line]) -> Iterator[list[PredictJob]]:
        """About a batch of rows at a time, since a short line can ask for a great many."""
        jobs, rows = [], 0
        for job in self._jobs(lines):
            jobs.append(job)
            rows += max(len(job.lines), len(job.request.rows) if isinstance(job.request, Request) else 0)
            if rows >= self._settings.batch_rows:
                yield jobs
                jobs, rows = [], 0
        if jobs:
            yield jobs

    async def answer(self, jobs: Sequence[PredictJob]) -> bytes:
        """A line for each of theirs, in order. They wait together, so the scheduler batches them."""
        return b"".join(await asyncio.gather(*map(self._answer, jobs)))

    def _jobs(self, lines: Sequence[Line]) -> Iterator[PredictJob]:
        run: list[Line] = []
        for line in lines:
            job = self._unless_row(line)
            if job is None:
                run.append(line)
            if run and (job is not None or len(run) == self._most_joined):
                yield self._joined(run)
                run = []
            if job is not None:
                yield job
        if run:
            yield self._joined(run)

    def _unless_row(self, line: Line) -> PredictJob | None:
        if line.text == b"":
            return PredictJob([line])
        try:
            if line.text is None:
                raise TooLarge(f"the line is over {self._settings.max_body_bytes} bytes; raise --max-body-bytes")
            if is_row(line.text, self._features):
                return None
            return PredictJob([line], request=self._model.decoder.decode(line.text, Encoding.JSON))
        except RequestError as error:
            return PredictJob([line], request=error)

    def _joined(self, lines: Sequence[Line]) -> PredictJob:
        body = b'{"instances":[%s]}' % b",".join([line.text for line in lines if line.text])
        try:
            return PredictJob(lines, True, self._model.decoder.decode(body, Encoding.JSON))
        except RequestError as error:
            return PredictJob(lines, True, error)

    async def _answer(self, job: PredictJob) -> bytes:
        if job.request is None:
            return b"\n"
        if isinstance(job.request, RequestError):
            return await self._blame(job, job.request)
        scored = await self._model.score(job.request)
        if isinstance(scored, RequestError):
            return await self._blame(job, scored)
        scores, which = as_asked(scored.scores, job.request)
        outputs = plain_outputs(scores)
        answers = [outputs]
        if job.by_row:
            answers = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        return msgspec.json.Encoder().encode_lines([{"outputs": answer, **which} for answer in answers])

    async def _blame(self, job: PredictJob, error: RequestError) -> bytes:
        """Joined lines are halved until the bad ones stand alone."""
        drop_traceback(error)
        if half := len(job.lines) // 2:
            return await self.answer([self._joined(job.lines[:half]), self._joined(job.lines[half:])])
        self.failures += 1
        answer = {"line": job.lines[0].number, "error": encodable(str(error)), "code": error.code}
        if error.path:
            answer["path"] = encodable(error.path.removeprefix("instances[0].") if job.by_row else error.path)
        return msgspec.json.encode(answer) + b"\n"
