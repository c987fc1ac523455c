import json
import zipfile

import torch
from torch import nn

from tests.exports import Model, assert_close, load, save, score

X = torch.linspace(-3, 3, 32).sin().view(4, 8)


def forward(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.norm(m.layer(x)).softmax(1)


def as_cuda_would(document):
    """CUDA's autocast promotes `layer_norm` and `softmax` to float32, where the CPU's keeps bfloat16."""
    graph = document["graph_module"]["graph"]
    (block,) = graph["nodes"]
    block["inputs"][0]["arg"] = {"as_string": "cuda"}
    body, float32 = block["inputs"][4]["arg"]["as_graph"]["graph"], graph["tensor_values"]["x"]["dtype"]
    for owner, node in [(graph, block), *((body, node) for node in body["nodes"][1:])]:
        owner["tensor_values"][node["outputs"][0]["as_tensor"]["name"]]["dtype"] = float32
    return document


def test_an_export_under_cudas_autocast_keeps_cudas_dtypes_on_any_host(tmp_path):
    torch.manual_seed(0)
    model = Model(forward, layer=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    with zipfile.ZipFile(save(tmp_path / "cpu.pt2", model, {"x": X})) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path := tmp_path / "cuda.pt2", "w") as target:
        for name, data in members.items():
            is_graph = name.endswith("models/model.json")
            target.writestr(name, json.dumps(as_cuda_would(json.loads(data))) if is_graph else data)
    with torch.autocast("cpu", torch.bfloat16):
        hidden = model.layer(X)
    scores = score(load(path, backend="eager"), {"inputs": {"x": X.tolist()}})[0]["output"]
    assert_close(scores, model.norm(hidden.float()).softmax(1))
