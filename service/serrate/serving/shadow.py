"""Scores some answered requests again, while there is time to spare, and counts the differences.

The second opinion is a shadow version's or, in an audit, that of the model's own graph as it was exported.
"""

import asyncio
import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter, thread_time

import numpy as np

from serrate.core.ranking import take_scores
from serrate.core.rows import Column, Scores
from serrate.core.settings import Settings
from serrate.core.tasks import Tasks
from serrate.errors import DeadlineExceeded, NotReady, Overloaded, RequestError, drop_traceback
from serrate.serving.admission import UNCOUNTED_BYTES
from serrate.serving.answered import Answered, Listener
from serrate.serving.audit import Excerpt, Verdict, excerpt_of
from serrate.serving.batching.jobs import Scored
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.wire.request import Request

TARGET_SHARE = 0.01
"""A wait of this much of the latency target is a sign of load. Callers are refused only at the whole of it."""
MAX_BUSY, WINDOW_SECONDS = 0.75, 0.1
"""So is an event loop that works for this share of so long a time."""
PAUSE_SECONDS = 0.25
MAX_HELD_BYTES = 1 << 20
AUDIT_OVERHEAD_SECONDS = 0.001
"""What an audit costs beside its run: passing it between threads and processes."""
AUDIT_CHANCE = 1 / 8
"""Once an audit is due. Taking the very next answer would always take the first request of a batch."""


class Slack:
    """Whether there is time for work that nobody waits for. Pure logic: no I/O, and no clock of its own."""

    def __init__(self, target_seconds: float) -> None:
        self._max_wait = TARGET_SHARE * target_seconds
        self._since, self._worked, self._paused_until = -np.inf, 0.0, -np.inf

    def allows(self, now: float, worked: float, wait: float) -> bool:
        """`worked` is the event loop's CPU time so far, and `wait` what requests spend in a queue."""
        loaded = wait > self._max_wait
        if now - self._since >= WINDOW_SECONDS:
            loaded |= worked - self._worked > MAX_BUSY * (now - self._since)
            self._since, self._worked = now, worked
        if loaded:
            self._paused_until = now + PAUSE_SECONDS
        return now >= self._paused_until


class Allowance:
    """Keeps work that runs one piece at a time within a share of a core. Pure logic, as `Slack` is.

    Each piece is paid for by a rest after it. Nothing is saved up, so a quiet hour is not followed by a burst.
    """

    def __init__(self) -> None:
        self._due = -math.inf

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def begin(self) -> None:
        self._due = math.inf

    def end(self, now: float, seconds: float, cores: float) -> None:
        self._due = now + seconds / cores


class _Listener:
    def __init__(self, sample: Callable[[Model, int], Sequence[int]], on_answer: Callable[[Answered], None]) -> None:
        self.sample, self.on_answer = sample, on_answer


class Shadowing:
    """The shadow reads the body itself, since its features and its rules may be others."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._target = catalogue, settings.target_ms / 1000
        self._slack = Slack(self._target)
        self._held = 0  # bytes of the requests in hand, of which admission knows nothing
        self._audit_cores = settings.audit_cores / (settings.workers or 1)
        self._allowances = defaultdict[str, Allowance](Allowance)  # by name, so that a quiet model has its turn too
        self._tasks = Tasks()
        self.listeners: list[Listener] = [
            _Listener(self._sample_for_shadow, self._shadow),
            _Listener(self._sample_for_audit, self._begin_audit),
        ]

    def _has_room(self, answered: Answered, scorer: Model) -> bool:
        wait = max(answered.stages.queue, answered.model.wait, scorer.wait)
        return self._slack.allows(perf_counter(), thread_time(), wait) and self._held < MAX_HELD_BYTES

    def _hold(self, scorer: Model, answered: Answered) -> None:
        scorer.users += 1
        self._held += _size(answered)

    def _release(self, scorer: Model, answered: Answered) -> None:
        scorer.users -= 1
        self._held -= _size(answered)

    # Audits.

    def _sample_for_audit(self, model: Model, count: int) -> Sequence[int]:
        is_due = model.audits is not None and self._allowances[model.name].is_due(perf_counter())
        return [random.randrange(count)] if is_due and random.random() < AUDIT_CHANCE * count else ()

    def _begin_audit(self, answered: Answered) -> None:
        if not len(answered.request.rows):
            return
        self._allowances[(model := answered.model).name].begin()
        if self._has_room(answered, model):
            self._hold(model, answered)
            self._tasks.start(self._audit(model, answered))
        else:
            self._charge(model, Verdict("shed"))

    async def _audit(self, model: Model, answered: Answered) -> None:
        assert model.audits
        verdict, cutting = Verdict("failed"), 0.0
        try:
            excerpt, cutting = await asyncio.get_running_loop().run_in_executor(model.thread, _timed_excerpt, answered)
            verdict = await model.audits.audit(excerpt) if excerpt else Verdict("skipped")
        finally:
            self._release(model, answered)
            self._charge(model, Verdict(verdict.outcome, verdict.seconds + cutting))

    def _charge(self, model: Model, verdict: Verdict) -> None:
        seconds = verdict.seconds + AUDIT_OVERHEAD_SECONDS
        self._allowances[model.name].end(perf_counter(), seconds, self._audit_cores / max(1, len(self._catalogue)))
        model.metrics.record_audit(verdict.outcome, seconds)

    # Shadow versions.

    def _sample_for_shadow(self, model: Model, count: int) -> Sequence[int]:
        if not (wanted := self._catalogue.shadows.get(model.name)) or wanted.version == model.version:
            return ()
        return [at for at in range(count) if random.random() < wanted.share]

    def _shadow(self, answered: Answered) -> None:
        catalogue, model = self._catalogue, answered.model
        shadow = catalogue.resolve(model.name, catalogue.shadows[model.name].version)
        if not self._has_room(answered, shadow):
            shadow.metrics.record_shadow("shed")
            return
        self._hold(shadow, answered)
        loop = asyncio.get_running_loop()
        if len(answered.body) <= UNCOUNTED_BYTES:
            loop.call_soon(lambda: self._submit(shadow, answered, _decoded(shadow, answered)))
        else:
            decoding = loop.run_in_executor(shadow.thread, _decoded, shadow, answered)
            decoding.add_done_callback(lambda done: self._submit(shadow, answered, done.result()))

    def _submit(self, shadow: Model, answered: Answered, request: Request | Exception) -> None:
        if isinstance(request, Exception):
            return self._end(shadow, answered, None, request)
        try:
            shadow.submit(
                request, perf_counter() + self._target, partial(self._end, shadow, answered, request), is_copy=True
            )
        except Exception as error:
            self._end(shadow, answered, None, error)
        return None

    def _end(self, shadow: Model, answered: Answered, request: Request | None, outcome: Scored | Exception) -> None:
        self._release(shadow, answered)
        if isinstance(outcome, Scored):
            shadow.metrics.record_scores(outcome.scores)
            first, second, lacking = _of_the_same_rows(answered.request, answered.scores, request, outcome.scores)
            found = differences(first, second)
            shadow.metrics.record_shadow("compared" if len(found) == len(first) else "other_outputs", lacking | found)
        else:
            shadow.metrics.record_shadow(_outcome_of(outcome))
            drop_traceback(outcome)


def _of_the_same_rows(
    request: Request, answer: Scores, copy: Request | None, shadow: Scores
) -> tuple[Scores, Scores, Scores]:
    """Where each chose its own rows: the scores of the best that both have, and under `items` a 1 for each other."""
    ours, theirs = request.ranking, copy and copy.ranking
    if not ours or not theirs or ours.places is None:
        return answer, shadow, {}
    field = "items" if ours.retrieves else "indices"
    (rows, which), (other_rows, other) = ours.pick(answer), theirs.pick(shadow)
    row_of = dict(zip(other[field], other_rows.tolist(), strict=True))
    matches = np.array([row_of.get(each, -1) for each in which[field]], np.int64)
    both, lacking = matches >= 0, Column((matches < 0).astype(np.float64))
    return take_scores(answer, rows[both]), take_scores(shadow, matches[both]), {"items": lacking}


def differences(answer: Scores, shadow: Scores) -> Scores:
    """For each output that both have in the same shape. Whole numbers are ids or classes, so they differ by 0 or 1."""
    found = {}
    for name, (values, lengths) in answer.items():
        other = shadow.get(name)
        if other is None or other.values.shape != values.shape or np.any(other.lengths != lengths):
            continue
        if values.dtype.kind == "f":
            with np.errstate(all="ignore"):
                found[name] = Column(np.abs(np.subtract(values, other.values, dtype=np.float64)))
        else:
            found[name] = Column((values != other.values).astype(np.float64))
    return found


def _timed_excerpt(answered: Answered) -> tuple[Excerpt | None, float]:
    start = thread_time()
    request, signature, excerpt = answered.request, answered.model.signature, None
    if request.rows.search and request.stored and request.stored[0].outputs:
        excerpt = Excerpt(
            replace(request.rows, search=None),
            answered.scores,
            answered.revision,
            request.stored[0].ids_at(request.stored[1]),
        )
    elif len(rows := request.rows_scored(signature)):
        excerpt = excerpt_of(rows, answered.scores, answered.revision, signature)
    return excerpt, thread_time() - start


def _decoded(shadow: Model, answered: Answered) -> Request | Exception:
    try:
        return answered.decode(shadow, answered.body)
    except Exception as error:
        return error


def _size(answered: Answered) -> int:
    return max(len(answered.body), UNCOUNTED_BYTES)


def _outcome_of(error: Exception) -> str:
    if isinstance(error, Overloaded | DeadlineExceeded | NotReady):
        return "shed"
    return "refused" if isinstance(error, RequestError) and error.status < 500 else "failed"
