"""These fail when torch changes a private API that serrate relies on."""

from importlib.resources import files

import torch

from serrate.graph import private

aten = torch.ops.aten


def test_the_dispatcher_lists_operators_but_not_torchscript_builtins():
    names = private.dispatcher_operators()
    assert {"aten::add.Tensor", "aten::relu", "aten::sym_size.int"} <= names
    assert "aten::save" not in names


def test_an_operator_tells_its_parameters():
    assert private.is_operator(aten.add.Tensor)
    assert not private.is_operator(torch.add)
    assert private.parameters(aten.add.Tensor)[1:] == [
        private.Parameter("other", keyword_only=False, default=None),
        private.Parameter("alpha", keyword_only=True, default=1),
    ]


def test_an_operator_tells_whether_it_writes_in_place():
    assert private.writes_in_place(aten.relu_.default)
    assert not private.writes_in_place(aten.relu.default)


def test_torch_has_the_functions_that_give_back_a_failed_captures_pool():
    """Only a CUDA build has them, but every build declares them."""
    declared = (files("torch") / "_C/__init__.pyi").read_text()
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        assert f"def {name}(device: _int, mempool_id:" in declared
