"""The exported graph in eager torch, operator for operator, which `serrate doctor` times beside serrate's routes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import fx

from serrate.compiler.reading.program import read_program
from serrate.core.rows import Rows
from serrate.engine.backends.eager import module_on
from serrate.engine.device import CPU, upload
from serrate.engine.verifier import race
from serrate.graph.inputs import lay_out
from serrate.graph.interpreter import results_for
from serrate.graph.nodes import INPUT, WEIGHT
from serrate.graph.pt2.archive import open_archive


def eager_seconds(path: Path, device: torch.device, batches: Sequence[Rows], clock: Callable[[], float]) -> list[float]:
    """For each batch, with one copy to the device for each input. Laying the rows out as arguments is not timed."""
    with open_archive(path, None) as archive:
        program = read_program(archive).program
        forward, sources = module_on(program.graph, device).forward, program.graph.find_nodes(op="placeholder")
        held = {node: program.weights[node.meta[WEIGHT]] for node in sources if WEIGHT in node.meta}
        moved = {
            id(weight): module_on(weight, device).forward if isinstance(weight, fx.Graph) else upload(weight, device)
            for weight in held.values()
        }

        def seconds(rows: Rows) -> float:
            inputs = {node: torch.tensor(lay_out(node.meta[INPUT], rows)) for node in sources if node not in held}
            start = clock()
            with torch.inference_mode():
                tensors, _ = forward(*[inputs[n].to(device) if n in inputs else moved[id(held[n])] for n in sources])
                for tensor in tensors:
                    tensor.to(CPU)
            return clock() - start

        for rows in batches:
            results_for(program, rows)  # it has no guards, and on a GPU a bad index would be fatal
        return [race({path: seconds}, [rows], clock)[path] for rows in batches]
