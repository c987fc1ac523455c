import json
import random

import pytest

from tests.cli.predict.toy import toy_model, try_to_score


@pytest.fixture
def answered(tmp_path):
    def answered(texts, **shapes):
        """The answers, what the command says at the end, and the size of each batch that ran."""
        model, engine = toy_model(**shapes)
        (tmp_path / "in").write_bytes(b"".join(b"%s\n" % (b"x" * 999 if text is None else text) for text in texts))
        said = try_to_score(model, tmp_path / "in", tmp_path / "out")
        return (
            [json.loads(text or "null") for text in (tmp_path / "out").read_bytes().splitlines()],
            said,
            engine.batches,
        )

    return answered


BAD = {
    b'{"x":1,"items":[1,100]}': ("id_out_of_range", "items[1]"),
    b'{"inputs":{"x":[1],"items":[100]}}': ("id_out_of_range", "inputs.items[0]"),
    b'{"x":1,"items":100}': ("id_out_of_range", "items"),
    b'{"x":1,"items":[100]}': ("id_out_of_range", "items[0]"),
    b'{"x":1,"itemz":1}': ("unknown_feature", "itemz"),
    b"{}": ("missing_feature", "x"),
    b'{"x":1},{"x":2}': ("malformed_body", None),
    b'{"x":13}': ("model_error", None),
    b'{"x":1,"x":2}': ("invalid_request", "x"),
    b'{"x":14}': ("id_out_of_range", None),
    b'{"inputs":{"x":[1,14]}}': ("id_out_of_range", None),
    b'{"inputs":{"x":[1,13]}}': ("model_error", None),
    None: ("too_large", None),
}


@pytest.mark.parametrize("shapes", [{}, {"min_rows": 4, "max_rows": 4}, {"rows_independent": False}])
def test_each_line_gets_its_own_answer_whatever_its_neighbours_are(answered, shapes):
    known = {b'{"x":%d,"items":[2]}' % x: {"outputs": {"score": 3000 + x, "doubled": [4]}} for x in range(20, 80)}
    known |= {b"": None, b'{"inputs":{"x":[1,2]},"outputs":["score"]}': {"outputs": {"score": [1, 2]}}}
    known |= {b'{"instances":[]}': {"outputs": {"score": [], "doubled": []}}}
    texts = random.Random(0).choices([*known, *BAD], k=600)
    answers, said, _ = answered(texts, **shapes)
    for number, (text, answer) in enumerate(zip(texts, answers, strict=True), 1):
        if text in BAD:
            assert (answer["line"], answer["code"], answer.get("path")) == (number, *BAD[text])
        else:
            assert answer == known[text]
    assert said.startswith(f"{sum(text in BAD for text in texts)} of 600 lines failed")


@pytest.mark.parametrize("text", [b'{"x":1}', b'{"instances":[{"x":1}]}'])
def test_lines_share_batches_unless_the_models_rows_see_each_other(answered, text):
    assert answered([text] * 40)[2] == [16, 16, 8]
    assert answered([text] * 40, rows_independent=False)[2] == [1] * 40
