"""Each refusal names its own cause, and gives no advice for another."""

import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.nn import quantized

import serrate
from serrate.exporting import ExportError, ExportWarning
from tests.exports import Model


def holding(**members):
    return Model(lambda m, x: x * 2, **members)


def scripted():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch can't make TorchScript")
    return torch.jit.trace(nn.Linear(2, 1), torch.ones(2, 2))


def counting(m, x):
    m.calls += 1
    return x * m.calls


def remembering(m, x):
    return x + m.total.add_(x.sum())


CAUSES = {
    "dropout in any mode": (lambda: Model(lambda m, x: nn.functional.dropout(x)), "random.*`self.training`"),
    "a write": (lambda: Model(remembering, total=nn.Buffer(torch.zeros(1))), "writes to 'total'"),
    "a quantised tensor": (
        lambda: holding(scale=torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)),
        "scale is a quantised tensor",
    ),
    "TorchScript": (scripted, "is TorchScript"),
    "randn": (lambda: Model(lambda m, x: x + torch.randn_like(x)), "randn_like.* draws random numbers"),
    "Python's random": (lambda: Model(lambda m, x: x * random.random()), "differently each time"),
    "a counter": (lambda: Model(counting, calls=0), "differently each time"),
    "a value": (lambda: Model(lambda m, x: x if x.sum() > 0 else -x), r"a tensor's values at test_causes.py:\d+"),
    "NumPy": (lambda: Model(lambda m, x: torch.from_numpy(np.sort(x.numpy()))), r"test_causes.py:\d+.*\.numpy\(\)"),
    "a sparse tensor": (lambda: holding(edges=torch.eye(3).to_sparse()), "edges is a sparse tensor"),
    "torch.ao": (lambda: holding(top=quantized.dynamic.Linear(2, 2)), "top.* is quantised by torch.ao"),
    "a lazy module": (lambda: holding(top=nn.LazyLinear(2)), "top.weight belongs to a lazy module"),
    "a lock": (lambda: holding(lock=threading.Lock()), "deepcopy fails.*lock"),
    "a function": (lambda: torch.relu, "give a torch.nn.Module"),
    "an object out": (lambda: Model(lambda m, x: threading.Thread(args=x)), "can't trace.*Thread"),
}


@pytest.mark.filterwarnings("ignore:.*(quantiz|jit).* deprecated")
@pytest.mark.parametrize("name", CAUSES)
def test_a_refusal_names_the_true_cause(name, tmp_path):
    build, cause = CAUSES[name]
    with pytest.raises(ExportError, match=cause) as refusal:
        serrate.export(build(), torch.ones(2, 2), tmp_path / "model.pt2")
    assert not any(other in str(refusal.value) for other in ("len(x)", "eval()", "\n"))


def test_len_is_the_advice_where_it_is_the_fault(tmp_path):
    with pytest.raises(ExportError, match=r"became a constant. `len\(x\)`"):
        serrate.export(Model(lambda m, x: x.view(len(x), 2) * 2), torch.ones(2, 2), tmp_path / "model.pt2")


def test_ids_that_are_tied_to_the_rows_are_named(tmp_path):
    model = Model(lambda m, path_values, path_lengths: path_values.view(path_lengths.shape[0], 5) * 2)
    with pytest.raises(ExportError, match="ties the number of ids to the number of rows"):
        serrate.export(model, (torch.arange(5), torch.tensor([5])), tmp_path / "model.pt2")


def test_an_operator_that_a_bare_server_lacks_is_reported(serve, tmp_path):
    @torch.library.custom_op("shop::discount", mutates_args=())
    def discount(price: torch.Tensor) -> torch.Tensor:
        return price / 2

    discount.register_fake(torch.empty_like)
    with pytest.warns(ExportWarning, match="torch alone can't load.*'shop::discount'.*--import"):
        path = serrate.export(Model(lambda m, price: discount(price)), torch.ones(2), tmp_path / "model.pt2")
    assert serve(path).predict(1, {"price": torch.tensor([3.0])})["output"].values.tolist() == [1.5]


def test_a_stock_layer_is_named_where_it_is_the_one_that_asks(tmp_path):
    model = Model(lambda m, x: nn.functional.gaussian_nll_loss(x, x, x, reduction="none"))
    with pytest.raises(
        ExportError, match=r"library code that depends on a tensor's values, in functional.py"
    ) as refusal:
        serrate.export(model, torch.ones(2, 2), tmp_path / "model.pt2")
    assert "`if`" not in str(refusal.value)


@pytest.mark.slow
def test_a_tensor_that_is_made_inside_a_branch_is_named(tmp_path):
    model = Model(lambda m, x: torch.cond(x.sum() > 0, lambda x: x * torch.tensor([1.0, 2.0]), torch.neg, (x,)))
    with pytest.raises(ExportError, match=r"inside a branch of `torch.cond`"):
        serrate.export(model, torch.ones(2, 2), tmp_path / "model.pt2")


def test_a_sentinel_excuses_no_other_score(tmp_path):
    def forward(m, x):
        return torch.cat([x + torch.compiler.is_exporting(), torch.full_like(x, -1e9).repeat(1, 3)], 1)

    with pytest.raises(ExportError, match="differs from the model's"):
        serrate.export(Model(forward), torch.ones(2, 2), tmp_path / "model.pt2")
