"""Rows into padded batches, and a batch's scores back to their requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from serrate.core.rows import Column, FlaggedRows, Ints, Rows, Scores, join, offsets_of, ranges, with_lengths
from serrate.core.signature import IdCount, Signature
from serrate.errors import IdOutOfRange, InvalidRequest, TooLarge


class Scoring(Protocol):
    """What a batch needs of an engine."""

    def prepare(self, rows: Rows) -> Any: ...
    def run(self, staged: Any) -> Scores: ...


class Flag(NamedTuple):
    """A row for which the model derived an index that is out of range."""

    row: int  # in its part of the batch
    cause: str

    def error(self, first: int = 0) -> IdOutOfRange:
        """For a part that begins at that row of its request."""
        return IdOutOfRange(f"from row {first + self.row}, {self.cause}")


Outcome: TypeAlias = Scores | Flag | list[Scores | Flag]
"""A part's scores, or the first of its rows that the model flagged. Where it is several requests, each one's."""


@dataclass(slots=True)
class Batch:
    rows: Rows  # the parts in order, then the padding
    counts: list[int]  # rows in each part
    requests: list[list[int] | None]  # each part's `Rows.requests`
    padding: int = 0  # rows that nobody asked for
    padding_ids: int = 0  # lookups in those

    def split(self, scores: Scores) -> list[Scores]:
        """Each part's scores, without the padding."""
        return [scores] if len(self.counts) == 1 and not self.padding else split(scores, self.counts)

    def outcomes(self, engine: Scoring, staged: Any) -> list[Outcome]:
        """Runs it, and gives each part its outcome."""
        try:
            return [*self.split(engine.run(staged))]
        except FlaggedRows as flagged:
            parts, causes = self.split(flagged.scores), flagged.causes
        if None in causes:
            raise IdOutOfRange(causes[None])
        outcomes: list[Outcome] = []
        for scores, span, requests in zip(parts, _spans(self.counts), self.requests, strict=True):
            flag = _first_flag(causes, *span)
            if flag and requests:
                each = zip(split(scores, requests), _spans(requests, span[0]), strict=True)
                outcomes.append([_first_flag(causes, *own) or theirs for theirs, own in each])
            else:
                outcomes.append(flag or scores)
        return outcomes

    def score_one(self, engine: Scoring) -> Scores:
        """For a batch of one request."""
        (outcome,) = self.outcomes(engine, engine.prepare(self.rows))
        if isinstance(outcome, Flag):
            raise outcome.error()
        assert not isinstance(outcome, list)
        return outcome


def split(scores: Scores, counts: Sequence[int]) -> list[Scores]:
    """The scores of runs of that many rows each, from the first row on."""
    spans = _spans(counts)
    parts: list[Scores] = [{} for _ in spans]
    for name, (values, lengths) in scores.items():
        if lengths is None:
            for part, (start, end) in zip(parts, spans, strict=True):
                part[name] = Column(values[start:end])
        else:
            offsets = offsets_of(lengths)
            for part, (start, end) in zip(parts, spans, strict=True):
                part[name] = Column(values[offsets[start] : offsets[end]], lengths[start:end])
    return parts


def _spans(counts: Sequence[int], first: int = 0) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(counts, initial=first)))


def _first_flag(causes: dict[int | None, str], start: int, end: int) -> Flag | None:
    return next((Flag(row - start, causes[row]) for row in range(start, end) if row in causes), None)


def collate(parts: Sequence[Rows], signature: Signature) -> Batch:
    """Join `parts` and pad them up to the smallest batch that the model takes.

    Missing ids go into a padding row, where they can't reach a score. The caller keeps the parts within the
    model's maximums, and leaves a row free wherever ids may be missing (`row_capacity`).
    """
    rows, shapes = join(parts), signature.shapes
    counts, requests = [len(part.index) for part in parts], [part.requests for part in parts]
    if shapes.min_rows <= 1 and not shapes.id_counts and counts[0]:
        return Batch(rows, counts, requests)
    padding = max(0, shapes.min_rows - len(rows))
    missing = [(bound, bound.min - ids_in(rows, bound)) for bound in shapes.id_counts if bound.min]
    if any(short > 0 for _, short in missing):
        padding = max(padding, 1)
    if not padding:
        return Batch(rows, counts, requests)
    added = _padding(rows, padding, missing, signature)
    return Batch(join([rows, added]), counts, requests, padding, added.lookups(signature))


def _padding(rows: Rows, count: int, missing: list[tuple[IdCount, int]], signature: Signature) -> Rows:
    """Copies of a real row, since the model may not take zeros. Lists whose ids it counts have the least length."""
    real = rows.take(np.array([rows.lengths[rows.index].sum(axis=1).argmin()]))
    own = real.lengths[real.index[0]]  # (features,)
    lengths = np.tile(own, (count, 1))
    for bound in signature.shapes.id_counts:
        lengths[:, bound.features] = [signature.sparse[feature].min_length for feature in bound.features]
    for bound, short in missing:
        _lengthen(lengths, bound, short, signature)
    padding = with_lengths(signature, lengths)
    features = padding.features.repeat(padding.lengths)  # (ids,)
    copied = own[features] > 0  # the others get their feature's first id
    places = ranges(np.zeros_like(padding.lengths), padding.lengths)[copied] % own[features[copied]]
    padding.values[:] = np.array([max(feature.min_id, 0) for feature in signature.sparse], np.int64)[features]
    padding.values[copied] = real.values[offsets_of(real.lengths)[real.index[0]][features[copied]] + places]
    padding.dense = real.dense.map(lambda block: block.repeat(count, 0))
    return padding


def _lengthen(lengths: Ints, bound: IdCount, ids: int, signature: Signature) -> None:
    """Until the padding rows' `lengths` (rows, features) have that many ids in `bound`, with no list too long."""
    longest = [signature.sparse[feature].max_length or bound.min for feature in bound.features]
    own = lengths[:, bound.features]
    room, wanted = offsets_of(np.maximum(longest - own, 0).ravel()), max(0, ids - own.sum())
    if room[-1] < wanted:
        raise InvalidRequest(
            f"this model takes at least {bound.min} ids in {bound.argument!r}, and padding leaves this request "
            f"{wanted - room[-1]} short: send fewer rows at a time, or export it with serrate.export"
        )
    lengths[:, bound.features] += np.diff(np.minimum(room, wanted)).reshape(own.shape)


def concatenate(pieces: Sequence[Scores]) -> Scores:
    """The scores of a request that ran in several pieces."""
    if len(pieces) == 1:
        return pieces[0]
    scores = {}
    for name in pieces[0]:
        values, lengths = zip(*[piece[name] for piece in pieces], strict=True)
        scores[name] = Column(np.concatenate(values), None if lengths[0] is None else np.concatenate(lengths))
    return scores


def ids_in(rows: Rows, bound: IdCount) -> int:
    """How many ids `rows` put into the argument that `bound` limits."""
    return int(rows.lengths[rows.index[:, bound.features]].sum())


def row_capacity(signature: Signature) -> int | None:
    """The most rows of requests in one batch. It is 0 where only a request of the exact shape fits."""
    shapes = signature.shapes
    if shapes.max_rows is None:
        return None
    return shapes.max_rows - any(bound.min for bound in shapes.id_counts)


def runs_alone(signature: Signature) -> bool:
    """Whether each request must run by itself, as it is."""
    return not signature.shapes.rows_independent or row_capacity(signature) == 0


def require_exact_fit(rows: Rows, signature: Signature) -> None:
    """Refuse a request that must run as it is, but does not have a shape that the model takes."""
    shapes = signature.shapes
    sizes = [("rows", len(rows), shapes.min_rows, shapes.max_rows)]
    sizes += [(f"ids in {b.argument!r}", ids_in(rows, b), b.min, b.max) for b in shapes.id_counts]
    for what, found, least, most in sizes:
        if found < least or (most is not None and found > most):
            takes = (
                f"at least {least}" if most is None else f"exactly {most}" if least == most else f"{least} to {most}"
            )
            raise InvalidRequest(
                f"this model can't have a request padded or split, and takes {takes} {what}; the request has {found}"
            )


def require_within_limits(rows: Rows, signature: Signature) -> None:
    """Refuse a request for which the model would take another branch than its export does."""
    for limit in signature.shapes.request_limits:
        lists = [at for at, feature in enumerate(signature.sparse) if feature.name in limit.features]
        if (found := int(rows.lengths[rows.index[:, lists]].sum()) if lists else len(rows)) > limit.max:
            what = f"ids in {', '.join(map(repr, limit.features))}" if lists else "rows"
            raise TooLarge(
                f"the request has {found} {what}, and this model takes at most {limit.max}, "
                "since its code branches on that number; send fewer"
            )
