"""Inductor makes no code for the stand-in. Here a stage's exported graph stands for its code, and is one launch."""

import pickle
from functools import cache

import torch
from torch import fx, nn

from serrate.compiler import inductor as compiling
from serrate.engine.backends import inductor
from serrate.graph import private
from tests.gpu.stand_in.tensors import NAME, DeviceTensor, launch

_CPU = torch.device("cpu")


def register():
    inductor.missing_tools = compiling.missing_tools = _missing_tools
    private.compile_ahead, private.load_compiled = _compile_ahead, _load_compiled


def _missing_tools(device, real=inductor.missing_tools):
    return None if device.type == NAME else real(device)


def _compile_ahead(exported, inputs, path, real=private.compile_ahead):
    if not isinstance(inputs[0], DeviceTensor):
        return real(exported, inputs, path)
    graph, copies = fx.Graph(), {}
    graph.output(graph.graph_copy(exported.graph, copies))
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: _CPU if isinstance(each, torch.device) else each
        )
    return path.write_bytes(pickle.dumps(fx.GraphModule(nn.Module(), graph)))


def _load_compiled(path, device, real=private.load_compiled):
    if device.type != NAME:
        return real(path, device)
    module = pickle.loads(path.read_bytes())

    @cache
    def results_like(*inputs):
        return [(each.shape, each.dtype) for each in module(*[torch.ones(size, dtype=kind) for size, kind in inputs])]

    def kernel(inputs, results):
        for result, found in zip(results, module(*inputs), strict=True):
            result.copy_(found)

    def run(inputs):
        like = results_like(*[(each.shape, each.dtype) for each in inputs])
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in like]
        launch(kernel, inputs, results)
        return results

    return run
