"""Replaces TorchRec's IR placeholders, which return uninitialised memory, with the plain operators they stand for.

The result is what a plain export would hold: one `embedding_bag` per feature. The passes then treat both alike.
"""

import operator
from typing import Any, TypeVar

import msgspec
import torch
from torch import fx

from serrate.compiler.reading.graph import GraphReader, Lowering, module_of
from serrate.compiler.reading.trees import Member, members
from serrate.errors import LoadError
from serrate.graph import jagged
from serrate.graph.nodes import DTYPE, INPUT, WEIGHT, aten
from serrate.graph.operators import from_zero, key_offsets, key_values
from serrate.graph.pt2 import schema
from serrate.graph.pt2.archive import Archive

T = TypeVar("T")
_MODES = {"SUM": 0, "MEAN": 1}  # as `embedding_bag` numbers them
_PROCESSED = "FeatureProcessedEmbeddingBagCollection"


class _Table(msgspec.Struct):
    name: str
    embedding_dim: int
    feature_names: list[str]
    pooling: str = "SUM"


class _Collection(msgspec.Struct):
    tables: list[_Table]
    is_weighted: bool = False


class _Processed(msgspec.Struct):
    is_fp_collection: bool


class _PositionWeights(msgspec.Struct):
    max_feature_lengths: list[tuple[str, int]] | dict[str, int] = {}


class _Description(msgspec.Struct):
    typename: str
    metadata_dict: dict[str, Any]


class _Regroup(msgspec.Struct):
    groups: list[list[str]]


class Placeholders:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._module = archive, archive.export.graph_module
        self._calls: dict[str, int] = {}

    @property
    def lowerings(self) -> dict[str, Lowering]:
        return {
            "torch.ops.torchrec.ir_emb_lookup.default": self._lookup,
            "torch.ops.torchrec.ir_dynamic_batch_emb_lookup.default": self._lookup,
            "torch.ops.torchrec.ir_kt_regroup.default": self._regroup,
        }

    def _lookup(self, reader: GraphReader, node: schema.Node) -> list[fx.Node]:
        module, arguments = self._call(reader, node)
        processed = self._typename(module) == _PROCESSED
        owner = _child(module, "_embedding_bag_collection") if processed else module
        collection = self._details(owner, "EmbeddingBagCollection", _Collection)
        (kjt,) = arguments
        values, weights, lengths, offsets = reader.value(node.inputs[0].arg)[:4]
        strides, inverse = (reader.value(kjt.parts[p]) if p in kjt.parts else None for p in ("strides", "inverse"))
        if inverse is not None and INPUT in inverse.meta and INPUT in values.meta:
            strides = inverse = None  # serrate feeds every key a list for every row
        if collection.is_weighted and weights is None and not processed:
            raise LoadError(f"{module!r} is weighted, but the example had no weights: export again with them")
        call = reader.graph.call_function
        by_key = call(key_offsets, (lengths, offsets, strides, len(kjt.keys)))
        stored = {n.meta[WEIGHT]: n for n in reader.graph.nodes if WEIGHT in n.meta}
        wanted = [(table, feature) for table in collection.tables for feature in table.feature_names]
        pooled = []
        for (table, feature), output in zip(wanted, node.outputs[0]["as_tensors"], strict=True):
            name = _child(owner, f"embedding_bags.{table.name}.weight")
            if name not in stored or self._archive.stored(name).shape[1:] != (table.embedding_dim,):
                raise LoadError(f"it lacks the weight {name!r} of width {table.embedding_dim}: export it again")
            if feature not in kjt.keys or table.pooling not in _MODES:
                raise LoadError(f"{module!r} can't pool {feature!r} by {table.pooling!r} from the keys {kjt.keys}")
            weight, key = stored[name], kjt.keys.index(feature)
            spans = call(operator.getitem, (by_key, key))
            ids = call(aten.to.dtype, (call(key_values, (values, spans)), torch.int64))
            starts, scales = call(from_zero, (spans,)), None
            if processed and (by_position := self._position_weights(module, feature)):
                positions = call(jagged.offsets_range, (starts, call(aten.sym_numel.default, (ids,))))
                scales = call(aten.gather.default, (stored[by_position], 0, positions))
            elif collection.is_weighted and not processed:
                scales = call(key_values, (weights, spans))
            scales = scales and call(aten.to.dtype, (scales, weight.meta[DTYPE]))
            settings = (False, _MODES[table.pooling], False, scales, True)
            bags = call(aten.embedding_bag.default, (weight, ids, starts, *settings))
            result = call(operator.getitem, (bags, 0))
            if inverse is not None:
                result = call(aten.index_select.default, (result, 0, call(aten.select.int, (inverse, 0, key))))
            pooled.append(self._cast(reader, result, output))
        return pooled

    def _position_weights(self, module: str, feature: str) -> str | None:
        """Their name, where one placeholder stands for a collection and its processors. They replace a request's."""
        processors = _child(module, "_feature_processors")
        if self._details(module, _PROCESSED, _Processed).is_fp_collection:
            lengths = self._details(processors, "PositionWeightedModuleCollection", _PositionWeights)
            return f"{processors}.position_weights.{feature}" if feature in dict(lengths.max_feature_lengths) else None
        self._details(f"{processors}.{feature}", "PositionWeightedModule", _PositionWeights)
        return f"{processors}.{feature}.position_weight"

    def _regroup(self, reader: GraphReader, node: schema.Node) -> list[fx.Node]:
        module, arguments = self._call(reader, node)
        call = reader.graph.call_function
        pooled = reader.value(node.inputs[0].arg)
        places = jagged.places_of_keys([keyed.keys for keyed in arguments], [keyed.widths for keyed in arguments])
        columns = {key: call(aten.narrow.default, (pooled[at], 1, *span)) for key, (at, *span) in places.items()}
        groups = self._details(module, "KTRegroupAsDict", _Regroup).groups
        return [
            self._cast(reader, call(aten.cat.default, ([columns[key] for key in group], 1)), output)
            for group, output in zip(groups, node.outputs[0]["as_tensors"], strict=True)
        ]

    @staticmethod
    def _cast(reader: GraphReader, result: fx.Node, output: dict[str, Any]) -> fx.Node:
        dtype = schema.dtype_of(reader.source.tensor_values[output["name"]].dtype)
        return reader.graph.call_function(aten.to.dtype, (result, dtype))

    def _call(self, reader: GraphReader, node: schema.Node) -> tuple[str, list[Member[schema.Union]]]:
        """The module that a placeholder stands in, and what this call of it was given."""
        module = module_of(node)
        earlier = self._calls[module] = self._calls.get(module, -1) + 1
        call = self._module.call(f"{module}@{earlier}" if earlier else module)
        if call is None:
            raise LoadError(
                f"it does not say which keys reach {module!r}: name that module in preserve_module_call_signature, "
                "or use serrate.export"
            )
        given = call.inputs if module else self._user_inputs(reader)
        return module, members(call.in_spec, [leaf if "as_tensor" in leaf else None for leaf in given], {})

    def _user_inputs(self, reader: GraphReader) -> list[schema.Union]:
        specs = zip(self._module.signature.input_specs, reader.source.inputs, strict=True)
        return [name for spec, name in specs if "user_input" in spec or "constant_input" in spec]

    def _description(self, module: str) -> _Description:
        text = self._archive.read(self._archive.stored(_child(module, "ir_metadata"))).numpy().tobytes()
        return msgspec.json.decode(text, type=_Description)

    def _typename(self, module: str) -> str:
        return self._description(module).typename.rpartition(".")[2]

    def _details(self, module: str, typename: str, kind: type[T]) -> T:
        if (found := self._typename(module)) != typename:
            raise LoadError(f"{module!r} is a placeholder for {found!r}, which serrate does not know")
        return msgspec.convert(self._description(module).metadata_dict, kind)


def _child(module: str, name: str) -> str:
    return f"{module}.{name}".removeprefix(".")
