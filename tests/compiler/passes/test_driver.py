"""The driver keeps a pass that leaves the scores as they are, and undoes any other by itself."""

import pytest
import torch
from torch import nn

from serrate.compiler.passes import pipeline
from serrate.compiler.reading.program import read_program
from serrate.core.collate import collate
from serrate.core.settings import Batching
from serrate.graph.interpreter import interpret
from serrate.graph.nodes import aten, calls
from serrate.graph.program import Draft
from serrate.graph.pt2.archive import open_archive
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from tests.exports import Model, assert_close, save

IDS = torch.tensor([[1, 2], [9, 0], [3, 3]])


def retargeted(program, target):
    draft = Draft(program)
    next(node for node in calls(draft.graph) if node.target is aten.sigmoid.default).target = target
    return draft.finish()


def changes_the_scores(program):
    return retargeted(program, aten.tanh.default)


def leaves_a_graph_that_fails(program):
    return retargeted(program, aten.mm.default)


def raises(_):
    raise KeyError("a fault of its own")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = Model(lambda m, ids: m.table(ids).sum(1).sigmoid(), table=nn.Embedding(10, 3))
    with open_archive(save(tmp_path_factory.mktemp("driver") / "model.pt2", model, {"ids": IDS}), None) as archive:
        yield model, read_program(archive)[0]


@pytest.mark.parametrize("faulty", [None, changes_the_scores, leaves_a_graph_that_fails, raises])
def test_a_failing_pass_is_undone_alone_with_a_note(exported, monkeypatch, faulty):
    model, program = exported
    if faulty:
        monkeypatch.setattr(pipeline, "simplify", faulty)
    (program,) = pipeline.optimise(program, Batching.AUTO, "exact").programs

    assert [note.step for note in program.notes if note.warning] == (
        [faulty.__name__] * 2 if faulty else []
    )  # it runs twice
    assert program.signature.dense[0].ids == 10  # from a pass before it
    assert [table.name for table in program.tables] == ["table.weight"]  # and from one after it
    rows = Decoder(program.signature, Limits()).decode_document({"inputs": {"ids": IDS.tolist()}}).rows
    assert_close(interpret(program, collate([rows], program.signature).rows)["output"].values, model(IDS))


def test_the_note_says_why(exported, monkeypatch):
    monkeypatch.setattr(pipeline, "simplify", raises)
    notes = pipeline.optimise(exported[1], Batching.AUTO, "exact").programs[0].notes
    assert any("a fault of its own" in note.text for note in notes)
