"""Refuses a model whose score depends on anything but the request: on earlier requests, or on chance."""

from collections.abc import Iterator

import torch
from torch import fx

from serrate.compiler.passes.writes import Views
from serrate.errors import ImpureModel, changes_its_state
from serrate.graph.nodes import WEIGHT, argument, aten, calls, nodes_in, packet, place_of
from serrate.graph.private import is_operator, parameters
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS_IN_PLACE = (aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_)


def freeze_state(program: Program) -> Program:
    """Found from the operators' schemas. Idle dropout goes, and `max_norm` is applied to its table once."""
    draft = Draft(program)
    for node in calls(draft.graph):
        if packet(node) in (*_DROPOUTS, *_DROPOUTS_IN_PLACE) and not _draws(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            draft.graph.erase_node(node)
    for table in [node for node in draft.graph.nodes if WEIGHT in node.meta]:
        _apply_max_norm(draft, table)
    views = Views(draft.graph)
    branches = [weight for weight in program.weights.values() if isinstance(weight, fx.Graph)]
    for node in calls(draft.graph):
        for root in (views.root(written) for written in _written_by(node)):
            if WEIGHT in root.meta:
                raise changes_its_state(root.meta[WEIGHT])
    for node in (node for graph in (draft.graph, *branches) for node in calls(graph) if _draws(node)):
        in_training = argument(node, "train") or argument(node, "training") or argument(node, "dropout_p")
        advice = "call model.eval()" if in_training else "take that out of forward"
        raise ImpureModel(
            f"{place_of(node)} draws random numbers, so it scores the same rows differently each time", advice
        )
    return draft.finish()


def _written_by(node: fx.Node) -> Iterator[fx.Node]:
    for parameter in parameters(node.target):
        # Their schemas don't admit that batch and instance norm update their statistics.
        updates = argument(node, "training") or argument(node, "use_input_stats")
        if parameter.written or (parameter.name == "running_mean" and updates):
            yield from nodes_in(argument(node, parameter.name))


def _draws(node: fx.Node) -> bool:
    target = node.target
    if not is_operator(target) or torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    switches = [argument(node, name) for name in ("train", "training", "p", "dropout", "dropout_p")]
    has_switch = any(each.name in ("train", "training", "dropout_p") for each in parameters(target))
    return not has_switch or all(switch for switch in switches if switch is not None)


def _apply_max_norm(draft: Draft, table: fx.Node) -> None:
    """The model rescales each row before it first reads it, so no read can tell that all were rescaled at once."""
    aliases, rescales, reads = [table], [], []
    for alias in aliases:
        for user in alias.users:
            if user.target is aten.embedding_renorm_.default and user.args[0] is alias:
                aliases.append(user)
                rescales.append(user)
            else:
                reads.append(user)
    order = {node: at for at, node in enumerate(draft.graph.nodes)} if rescales else {}
    if len({node.args[2:] for node in rescales}) != 1 or not all(
        (read.target is aten.embedding.default or kind_of(read) is Kind.BAG)
        and any(_ids_of(read) is _ids_of(node) and order[node] < order[read] for node in rescales)
        for read in reads
    ):
        return
    weight = draft.weights[table.meta[WEIGHT]].clone(memory_format=torch.contiguous_format)
    draft.weights[table.meta[WEIGHT]] = aten.embedding_renorm_(weight, torch.arange(len(weight)), *rescales[0].args[2:])
    for node in sorted(rescales, key=order.__getitem__, reverse=True):
        node.replace_all_uses_with(node.all_input_nodes[0])
        draft.graph.erase_node(node)


def _ids_of(read: fx.Node) -> fx.Node:
    ids = read.all_input_nodes[1]
    while packet(ids) is aten.contiguous:
        ids = ids.all_input_nodes[0]
    return ids
