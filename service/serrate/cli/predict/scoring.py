"""Scores a part so that a bad row harms no other. The decoder and the engine each name the rows that they refuse."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from serrate.cli.predict.parts import Part, Scored
from serrate.core.collate import concatenate, split
from serrate.core.rows import Ints, Rows, Scores, join, no_scores
from serrate.datafiles.rows import Failure
from serrate.errors import IdOutOfRange, NotReady, RequestError
from serrate.serving.local import LocalModel
from serrate.wire.encode import as_asked, plain_outputs
from serrate.wire.request import Request


class Decoded(NamedTuple):
    entries: Ints  # (rows,) each row's place in the part
    rows: Rows | None  # None where there are none


class PartScorer:
    def __init__(self, model: LocalModel) -> None:
        self._model, signature = model, model.info.signature
        self._apart = model.budget.alone or bool(signature.free_widths)
        """Whether a row's score may depend on the others in its request, or on the width that they are padded to."""
        self._nothing = np.empty(0, np.int64), no_scores(signature)
        self._expects_failures = False

    def decode(self, part: Part) -> Decoded | None:
        """The part's good rows, if they can run together. Another thread may be scoring the part before."""
        if not self._apart:
            with suppress(RequestError):
                return self._decode(part, part.rows_to_score())
        return None

    def score(self, part: Part, decoded: Decoded | None) -> Scored:
        """It adds to the part's failures. Raises `NotReady` if the device is lost."""
        pieces = [piece for group in self._groups(part) for piece in self._score_rows(part, group, decoded)]
        entries, scores = zip(*pieces or [self._nothing], strict=True)
        answers = {at: answer for batch in self._batches(part.requests) for at, answer in self._answer(part, batch)}
        return Scored(np.concatenate(entries), concatenate(scores), answers)

    def _groups(self, part: Part) -> list[Ints]:
        """The rows that make one request."""
        entries = part.rows_to_score()
        if not len(entries):
            return []
        if not self._apart:
            return [entries]
        return np.split(entries, entries.searchsorted(part.starts[1:])) if part.starts else list(entries[:, None])

    def _decode(self, part: Part, entries: Ints) -> Decoded:
        """Without the bad rows, which become failures. Raises a `RequestError` that is no one row's."""
        if len(entries) and not self._expects_failures:
            with suppress(RequestError):
                return Decoded(entries, part.rows.decode(entries))
        failures = part.rows.failures(entries) if len(entries) else {}
        self._expects_failures = bool(failures) and not self._apart  # the next part is then spared a vain attempt
        if failures and self._apart:
            failures = dict.fromkeys(entries.tolist(), failures[min(failures)]) | failures
        part.failures |= failures
        entries = np.delete(entries, entries.searchsorted(list(failures)))
        return Decoded(entries, part.rows.decode(entries) if len(entries) else None)

    def _score_rows(self, part: Part, entries: Ints, decoded: Decoded | None = None) -> Iterator[tuple[Ints, Scores]]:
        try:
            entries, rows = decoded or self._decode(part, entries)
            if rows is None:
                return
            scores, flags = self._model.score_and_flag(rows)
            if flags and self._apart and len(entries) > 1:
                raise flags[0].error()
        except NotReady:
            raise
        except RequestError as error:
            failure = Failure.of(error)
        else:
            part.failures |= {int(entries[row]): Failure(cause, IdOutOfRange.code, None) for row, cause in flags}
            yield entries, scores
            return
        if self._apart or len(entries) == 1:
            part.failures |= dict.fromkeys(entries.tolist(), failure)
            return
        for half in np.array_split(entries, 2):  # too many for a limit, or the model raised and can't say for which
            yield from self._score_rows(part, half)

    def _batches(self, requests: dict[int, Request]) -> Iterator[dict[int, Request]]:
        """Whole requests that may run together."""
        batch, rows = dict[int, Request](), 0
        for at, request in requests.items():
            if self._apart or not len(request.rows) or request.rows.search:
                yield {at: request}
                continue
            if batch and rows + len(request.rows) > self._model.budget.rows:
                yield batch
                batch, rows = {}, 0
            batch[at], rows = request, rows + len(request.rows)
        if batch:
            yield batch

    def _answer(self, part: Part, batch: dict[int, Request]) -> Iterator[tuple[int, dict[str, Any]]]:
        together = self._score_together(list(batch.values())) if len(batch) > 1 else {}
        for place, (at, request) in enumerate(batch.items()):
            try:
                scores, others = (
                    as_asked(together[place], request) if place in together else self._model.answer(request)
                )
            except NotReady:
                raise
            except RequestError as error:
                part.failures[at] = Failure.of(error)
            else:
                yield at, {"outputs": plain_outputs(scores), **others}

    def _score_together(self, requests: list[Request]) -> dict[int, Scores]:
        """By their place. Those that it leaves out must run alone, which also gives each its own error."""
        budget, counts = self._model.budget, [len(request.rows) for request in requests]
        with suppress(RequestError):
            if budget.fits(budget.whole(rows := join([request.rows for request in requests]))):
                scores, flags = self._model.score_and_flag(rows)
                flagged = np.cumsum(counts).searchsorted([flag.row for flag in flags], "right").tolist()
                return {place: own for place, own in enumerate(split(scores, counts)) if place not in flagged}
        return {}
