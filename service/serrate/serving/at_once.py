"""`Model.predict` for several small requests in one go, with no waiting."""

from collections.abc import Iterator, Sequence
from time import perf_counter

from serrate.batching.collate import Flag
from serrate.errors import RequestError
from serrate.serving.model import Model
from serrate.telemetry.metrics import Stages
from serrate.wire.encode import encode_scores
from serrate.wire.request import Encoding


def predict_at_once(
    model: Model, bodies: Sequence[bytes], encoding: Encoding, answer_in: Encoding, until: float
) -> Iterator[tuple[list[tuple[int, bytes | RequestError]], Stages]]:
    """Batch by batch: each body's position with its answer or its error, and their mean time in each stage.

    It leaves out a body that is unusual or wrong, and stops once the engine is not free, a batch would be slow or has
    failed, or `perf_counter` has passed `until`.
    """
    if not model.scheduler.free:
        return
    start, read = perf_counter(), model.decoder.decode_quickly
    requests = [read(body, encoding) for body in bodies]
    left = [(at, each) for at, each in enumerate(requests) if each and 0 < len(each.rows.index) <= model.inline_rows]
    decode = (perf_counter() - start) / len(bodies)
    while left and (ran := model.scheduler.score_now([request.rows for _, request in left])):
        scored, answers = perf_counter(), list[tuple[int, bytes | RequestError]]()
        for (at, request), scores in zip(left, ran.scores, strict=False):
            if isinstance(scores, Flag):
                answers.append((at, scores.error()))
                continue
            model.note(request)
            answers.append((at, encode_scores(model.name, model.version, scores, request, answer_in)))
        now = perf_counter()
        queue = scored - start - decode - ran.collate - ran.run
        stages = Stages(decode, queue, ran.collate, ran.run, (now - scored) / len(answers))
        model.metrics.record_stages(stages, len(answers))
        yield answers, stages
        left = left[len(answers) :] if now < until else []
