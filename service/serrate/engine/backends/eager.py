"""The eager back end: torch's own operators, one after another. It takes any node."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, fx

from serrate.core.rows import Rows
from serrate.engine.backends import Kernel
from serrate.engine.backends.bags import MatrixRead, reader
from serrate.engine.backends.placed import placed_kernel
from serrate.engine.device import CPU, upload
from serrate.engine.stage import Stage
from serrate.engine.tables import Held, PlacedTables
from serrate.engine.tf32 import with_tf32
from serrate.graph.lookup import LookupGroup, group_of, lookup
from serrate.graph.nodes import WEIGHT, argument, aten, packet
from serrate.graph.products import tied_product
from serrate.graph.program import Program, copy_of
from serrate.graph.tables.matrices import Matrix, TableInMatrix

# torch's own functions for these take the same arguments as the operators, and half as long to call.
_SHORTCUTS = (
    "add.Tensor addmm.default bmm.default cat.default div.Tensor flatten.using_ints index_select.default "
    "matmul.default mm.default mul.Tensor narrow.default relu.default reshape.default select.int "
    "sigmoid.default squeeze.dim stack.default sub.Tensor tanh.default transpose.int unsqueeze.default"
)
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: torch.nn.functional.linear,
    **{attrgetter(name)(aten): getattr(torch, name.partition(".")[0]) for name in _SHORTCUTS.split()},
}
_ON_THE_HOST = {
    aten.tensor_split: "tensor_indices_or_sections",
    aten._pack_padded_sequence: "lengths",
    **dict.fromkeys((aten._pad_packed_sequence, aten.gru, aten.lstm, aten.rnn_tanh, aten.rnn_relu), "batch_sizes"),
}


class DeviceCopies:
    """One copy on the device of each weight and matrix, however many stages read it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}  # with its source, whose address is then not reused

    def of(self, tensor: Tensor, convert: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Complete, so any stream may read it. `convert` runs first, on the host."""
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, convert
        if key not in self._copies:
            self._copies[key] = tensor, upload(convert(tensor) if convert else tensor, self.device)
        return self._copies[key][1]


class EagerBackend:
    name = "eager"

    def __init__(self, copies: DeviceCopies, tables: PlacedTables | None = None) -> None:
        self._copies, self._tables = copies, tables or PlacedTables()

    def refusal(self, node: fx.Node) -> None:
        return None

    def compile(self, stage: Stage) -> Kernel:
        if stage.nodes[0].target is lookup:
            host, there = partial(_lookups, self._tables.host, True), partial(_lookups, self._tables.device, False)
            return placed_kernel(stage, self._tables.on_host, {True: host, False: there})
        device, graph = self._copies.device, stage.graph()
        run = partial(
            module_on(graph, device).forward, *starmap(partial(self._placed, stage.program), stage.weights.items())
        )
        return Kernel(run if device == CPU else with_tf32(False, run))

    def table(self, program: Program, name: str) -> TableInMatrix | None:
        """As lookups now read it. None unless it is fused, and held as it was exported."""
        table = next((each for each in program.tables if each.name == name and each.format == "exact"), None)
        return self._tables.where(table).table(table) if table and table.kind in self._tables.host.matrices else None

    def _placed(self, program: Program, node: fx.Node, weight: Tensor | fx.Graph) -> Any:
        if all(user.target is tied_product and user.args[1] is node for user in node.users):
            return self.table(program, node.meta[WEIGHT]) or self._copies.of(cast(Tensor, weight))
        if isinstance(weight, fx.Graph):
            return module_on(weight, self._copies.device).forward
        return weight if all(host_operand(user) is node for user in node.users) else self._copies.of(weight)


def _lookups(held: Held, on_host: bool, stage: Stage) -> Kernel:
    groups = list(map(group_of, stage.nodes))
    readers = [reader(group, stage.program, held.first_rows) for group in groups]
    matrices = [held.matrices[group.lookups[0].table.kind] for group in groups]
    fields = len(MatrixRead._fields)

    def run(*tensors: Any) -> list[Tensor]:
        return [_vectors(matrices[at], group, *tensors[at * fields :][:fields]) for at, group in enumerate(groups)]

    def read(rows: Rows) -> list[Any]:
        return [array for own in readers for array in own(rows)]

    fixed = not any(first.reads_lists or first.skipped_row is not None for first in (g.lookups[0] for g in groups))
    return Kernel(run, read, on_host=on_host, capturable=fixed)


def _vectors(matrix: Matrix, group: LookupGroup, ids: Tensor, offsets: Any, weights: Any, bags: Any) -> Tensor:
    """The arguments after `group` are a `MatrixRead`, as tensors."""
    pooling = group.lookups[0].pooling
    if offsets is None:
        vectors = matrix.take(ids)
    else:
        vectors = matrix.pool(ids, offsets, weights, "sum" if pooling == "none" else pooling)
    return (vectors if bags is None else vectors.index_select(0, bags)).view(-1, group.width)


def module_on(graph: fx.Graph, device: torch.device = CPU) -> fx.GraphModule:
    """`graph` as Python code that makes its tensors on `device`, wherever it was exported."""

    def moved(given: Any) -> Any:
        return device if isinstance(given, torch.device) else given

    copy = copy_of(graph)
    for node in list(copy.nodes):
        if device != CPU and (operand := host_operand(node)):
            with copy.inserting_before(node):
                node.replace_input_with(operand, copy.call_method("cpu", (operand,)))
        node.target = _BINDINGS.get(node.target, node.target)
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
    return fx.GraphModule(torch.nn.Module(), copy)


def host_operand(node: fx.Node) -> fx.Node | None:
    """The operand that torch refuses to read from a device, if it has one. To fetch it is to wait for the device."""
    name = _ON_THE_HOST.get(packet(node))
    operand = argument(node, name) if name else None
    return operand if isinstance(operand, fx.Node) else None
