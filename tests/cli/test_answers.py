import asyncio
import json
import random
from contextlib import closing

import pytest

from serrate.cli.answers import Answerer
from serrate.cli.lines import Line
from serrate.core.settings import Settings
from serrate.serving.model import Model, ModelInfo
from tests.serving.batching.toy import REPORT, ToyEngine, toy_signature


def fail_on_13(rows):
    if 13 in rows.dense[0]:
        raise ValueError("unlucky")


def answered(texts, **shapes):
    """The answers, the number of failures, and the size of each batch that ran."""
    signature, settings = toy_signature(**shapes), Settings(batch_rows=16)
    engine = ToyEngine(signature, fail_on_13)
    model = Model.around(ModelInfo("toy", "1", signature, REPORT), engine, settings)
    answerer, lines = Answerer(model, settings), [Line(at, text) for at, text in enumerate(texts, 1)]
    with closing(model.scheduler), asyncio.Runner() as runner:
        written = b"".join(runner.run(answerer.answer(jobs)) for jobs in answerer.rounds(lines))
    return [json.loads(text or "null") for text in written.splitlines()], answerer.failures, engine.batches


BAD = {
    b'{"x":1,"items":[1,100]}': ("id_out_of_range", "items[1]"),
    b'{"inputs":{"x":[1],"items":[100]}}': ("id_out_of_range", "inputs.items[0]"),
    b'{"x":1,"itemz":1}': ("unknown_feature", "itemz"),
    b"{}": ("missing_feature", "x"),
    b'{"x":1},{"x":2}': ("malformed_body", None),
    b'{"x":13}': ("model_error", None),
    None: ("too_large", None),
}


@pytest.mark.parametrize("shapes", [{}, {"min_rows": 4, "max_rows": 4}, {"rows_independent": False}])
def test_each_line_gets_its_own_answer_whatever_its_neighbours_are(shapes):
    known = {b'{"x":%d,"items":[2]}' % x: {"outputs": {"score": 3000 + x, "doubled": [4]}} for x in range(20, 80)}
    known |= {b"": None, b'{"inputs":{"x":[1,2]},"outputs":["score"]}': {"outputs": {"score": [1, 2]}}}
    known |= {b'{"instances":[]}': {"outputs": {"score": [], "doubled": []}}}
    texts = random.Random(0).choices([*known, *BAD], k=600)
    answers, failures, _ = answered(texts, **shapes)
    for number, (text, answer) in enumerate(zip(texts, answers, strict=True), 1):
        if text in BAD:
            assert (answer["line"], answer["code"], answer.get("path")) == (number, *BAD[text])
        else:
            assert answer == known[text]
    assert failures == sum(text in BAD for text in texts)


@pytest.mark.parametrize("text", [b'{"x":1}', b'{"instances":[{"x":1}]}'])
def test_lines_share_batches_unless_the_models_rows_see_each_other(text):
    assert answered([text] * 40)[2] == [16, 16, 8]
    assert answered([text] * 40, rows_independent=False)[2] == [1] * 40
