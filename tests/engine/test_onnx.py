"""Every rule of the ONNX back end against torch, and what happens where there is none."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from serrate.engine.backends import Unsupported
from serrate.engine.backends.onnx.backend import OnnxBackend
from serrate.errors import LoadError
from tests.exports import Model, assert_close, load, loaded, save, score

attend = F.scaled_dot_product_attention


def pointwise(m, x, n):
    positive, mask = x.abs() + 1, x > 0
    yield from (x.ceil(), x.cos(), x.erf(), x.exp(), x.floor(), positive.log(), -x, positive.reciprocal(), x.relu())
    yield from (x.round(), x.sign(), x.sin(), positive.sqrt(), x.tanh(), F.selu(x), F.hardswish(x), positive.rsqrt())
    yield from (x * n, x.maximum(-x), x.minimum(-x), x.add(n, alpha=2), x.sub(n, alpha=3), 2 - x, n / 4, x / positive)
    yield from (n % 3, n // 3, x**2, positive**0.5, x**3, 2**x, x.sigmoid(), F.silu(x), F.gelu(x), F.elu(x, 0.5))
    yield from (F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), m.prelu(x), F.softplus(x), F.hardtanh(x))
    yield from (x.clamp(-0.3, 0.4), x.clamp(max=0.1), x.clamp_max(0.2), n.clamp_min(0), x.long(), x.bool())
    yield from (n == 1, n != 2, n < 0.5, x <= n, n >= 1, ~mask, mask & (n > 0), mask | (n > 0), mask ^ (n > 0))
    yield from (mask * (n > 0), torch.where(mask, x, 2.0), x.masked_fill(mask, -3))


def moves(m, x, n):
    rows = x.shape[0]
    yield from (x.permute(0, 2, 1), x.mT, x[:, :1].transpose(1, 2), x.transpose(0, 1).sin().transpose(0, 1))
    yield from (x[:, :1].expand(-1, 2, -1), m.table.weight.expand(rows, -1, -1), x[:, :1].expand_as(x))
    yield from (x.repeat(1, 2, 1), x.new_full((rows, 2), 3), torch.ones_like(x), x[:, 1:, ::2], x.narrow(2, 1, 2))
    yield from (x[:, -1], *x.unbind(1), *x.split(3, 2), *x.split([1, 2], 1), *x.chunk(2, 1), torch.stack([x, -x], -1))
    yield from (F.pad(x, (1, 2, 0, 1), value=3), x.tril(), x.triu(1), m.table(x.gt(0).long()), x.gather(2, n % 4))
    yield from (x.index_select(1, m.places), x[:, :, m.places], x[:, m.places, m.places - 1], torch.cat([x, n], 1))
    yield x.flatten(1).index_select(1, torch.tensor([8, 9, 10, 11, 2, 3]))
    yield from (x.index_select(2, torch.tensor([3, 0, 2] * 11)), x.repeat_interleave(2, 1))


def reductions(m, x, n):
    yield from (x.sum(1), x.mean((1, 2), keepdim=True), x.amax(-1), x.amin(1), x.prod(2), (n > 0).sum(1), x.max(1)[0])
    yield from ((n > 0).any(1), (n > -4).all(2), x.min(2, keepdim=True)[0], x.var(1), x.std(2, unbiased=False))
    yield from (x.norm(dim=1), x.norm(1, 2), n.cumsum(1), x.softmax(1), x[..., :1].softmax(1), x.log_softmax(-1))
    yield from (m.layer(x), F.layer_norm(x, (3, 4)), F.rms_norm(x, (4,)), m.batch(x), m.batch(x[..., 0]))
    yield from ((x[..., :1] * x).sum(1), (x * x[..., 1:2]).sum(-2, keepdim=True), (x[:, :1] * x).sum(1))
    x, square = m.linear(x), x @ m.linear.weight[:3].T  # torch itself would take the mean of a row that may be flat
    centred = x - x.mean(2).unsqueeze(2)
    yield centred / (centred.pow(2) + 0.1).sum(2).unsqueeze(2).sqrt()
    yield centred / (centred.pow(2).sum(-1, keepdim=True) + 0.1).sqrt()
    yield centred / (centred.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()
    across = square - square.mean(2).unsqueeze(1)  # it only looks like a layer norm
    yield across / (across.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()


def products(m, x, n):
    square, heads, weight = x @ x.mT, x.view(-1, 3, 2, 2).transpose(1, 2), m.linear.weight
    yield from (m.linear(x), m.linear(x[:, 0]), x @ weight[0], torch.baddbmm(square, x, x.mT), m.conv(x), m.gru(x)[0])
    yield from (torch.einsum("bid,bjd->bji", x, x), torch.einsum("bid,ed->ebi", x, weight).transpose(0, 1))
    yield from (torch.einsum("bid,bjd->bijd", x, x), torch.tensordot(x, weight, ([2], [1])))
    yield from (attend(heads, heads, heads), attend(x, x, x, is_causal=True, scale=0.3), attend(x, x, x, square))
    yield attend(x, x, x, n[..., :3] > 2)  # some queries see no key


def layers():
    torch.manual_seed(0)
    batch = nn.BatchNorm1d(3)
    for numbers in (batch.weight, batch.bias, batch.running_mean, batch.running_var):
        nn.init.uniform_(numbers, 0.5, 2)
    gru, conv = nn.GRU(4, 3, 2, batch_first=True), nn.Conv1d(3, 2, 2, padding=1)
    found = {"prelu": nn.PReLU(3), "table": nn.Embedding(2, 3), "places": torch.tensor([2, 0]), "batch": batch}
    return found | {"layer": nn.LayerNorm(4), "linear": nn.Linear(4, 5), "conv": conv, "gru": gru}


def inputs(rows):
    torch.manual_seed(rows)
    return {"x": torch.randn(rows, 3, 4), "n": torch.randint(-5, 6, (rows, 3, 4))}


def scored(served, given):
    return score(served, {"inputs": {name: tensor.tolist() for name, tensor in given.items()}})[0]["output"]


def stages(served):
    return {route.stages for route in served.report.routes if not route.shared}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The tensor attributes")  # torch's, on exporting a GRU
@pytest.mark.parametrize("family", [pointwise, moves, reductions, products])
def test_each_rule_gives_what_torch_does(tmp_path, family):
    def forward(m, x, n):
        results = [each.float().flatten(1) for each in family(m, x, n)]
        return torch.cat([*results, m.linear(x[:, 0])], 1)

    model = Model(forward, **layers())
    served = loaded(tmp_path, model, inputs(5), backend="onnx")
    assert stages(served) == {("onnx",)}
    for given in map(inputs, (1, 9)):
        assert_close(scored(served, given), model(**given), 1e-4)


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """Two layers, with an operator between them that has no rule."""
    model = Model(lambda m, x: m.b(m.a(x).lgamma()).sigmoid(), a=nn.Linear(3, 3), b=nn.Linear(3, 1))
    nn.init.constant_(model.b.bias, -30)
    return model, save(tmp_path_factory.mktemp("onnx") / "model.pt2", model, {"x": torch.rand(4, 3)})


def test_an_operator_with_no_rule_costs_only_its_own_stage_and_small_scores_keep_their_digits(interrupted):
    (model, path), x = interrupted, torch.rand(6, 3)
    served = load(path, backend="onnx")
    assert stages(served) == {("onnx", "eager", "onnx")}
    assert_close(torch.tensor(scored(served, {"x": x})) / model(x).detach(), torch.ones(6, 1), 1e-4)


def test_a_stage_that_fails_to_convert_falls_back_alone(interrupted, tmp_path, monkeypatch):
    def broken_at_first(backend, stage):
        return convert(backend, stage) if stage.outputs == stage.program.results.tensors else b"no model"

    (model, path), x, convert = interrupted, torch.rand(6, 3), OnnxBackend._converted
    monkeypatch.setattr(OnnxBackend, "_converted", broken_at_first)
    served = load(path, backend="onnx", cache_dir=tmp_path)
    assert stages(served) == {("eager", "eager", "onnx")}
    assert_close(scored(served, {"x": x}), model(x))


def test_stages_are_converted_once(interrupted, tmp_path, monkeypatch):
    def refuse(*_):
        raise Unsupported("it was asked again")

    load(interrupted[1], backend="onnx", cache_dir=tmp_path)
    monkeypatch.setattr(OnnxBackend, "_converted", refuse)
    assert stages(load(interrupted[1], backend="onnx", cache_dir=tmp_path)) == {("onnx", "eager", "onnx")}
    with pytest.raises(LoadError, match="it was asked again"):
        load(interrupted[1], backend="onnx", cache_dir=tmp_path / "empty")


def test_telemetry_is_off_before_anything_can_import_onnx_runtime_whatever_the_environment_says():
    code = "import os, sys, serrate; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["1", "False"]
