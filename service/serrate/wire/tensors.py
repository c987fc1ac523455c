"""The Open Inference tensors that stand for a model's features and outputs."""

from collections.abc import Collection
from typing import Any, NamedTuple

from serrate.core.ranking import rankable_outputs
from serrate.core.rules import NO_RULES, Rules
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.wire.arrays import PACKED_DTYPES
from serrate.wire.forms import FLAT_FIELDS, SPAN_FIELDS, takes_flat_form
from serrate.wire.spec import takes_lists

DATATYPE_OF = {name: name.upper().replace("FLOAT", "FP") for name in PACKED_DTYPES}
"""The protocol's name for each of NumPy's."""


class InputSlot(NamedTuple):
    feature: SparseFeature | DenseFeature
    part: str | None  # a field of the flat form; None where the tensor is the whole column


class OutputSlot(NamedTuple):
    output: str
    is_lengths: bool
    datatype: str
    shape: tuple[int, ...]  # without the first dimension


class Tensors:
    def __init__(self, signature: Signature, rules: Rules, key: str | None = None) -> None:
        """`key` is the feature that names the stored items."""
        self._signature, self._rules = signature, rules
        self.has_text_keys = key is not None and rules.get(key, NO_RULES).takes_words
        self.inputs = {name: InputSlot(feature, None) for name, feature in signature.features.items()}
        self.listed = {f.name for f in signature.dense if takes_lists(f, rules.get(f.name, NO_RULES))}
        """The dense features that take lists of more than one length."""
        self.parts: dict[str, dict[str, str]] = {}
        """For each name of a list feature, the name of the tensor that holds each field of its flat form."""
        for name, feature in signature.features.items():
            if takes_flat_form(feature, name in self.listed):
                fields = FLAT_FIELDS if isinstance(feature, SparseFeature) else SPAN_FIELDS
                parts = self.parts[name] = {part: free_name(f"{name}_{part}", self.inputs) for part in fields}
                self.inputs |= {tensor: InputSlot(feature, part) for part, tensor in parts.items()}

        taken = {output.name for output in signature.outputs}
        self.outputs: dict[str, OutputSlot] = {}
        for output in signature.outputs:
            values = OutputSlot(output.name, False, DATATYPE_OF[output.dtype], output.shape)
            if output.jagged:
                self.outputs[free_name(f"{output.name}_values", taken)] = values
                self.outputs[free_name(f"{output.name}_lengths", taken)] = OutputSlot(output.name, True, "INT64", ())
            else:
                self.outputs[output.name] = values
        self.indices = free_name("indices", self.outputs)
        self.items = free_name("items", self.outputs)
        """The output tensors that say which rows `top_k` picked, and their keys."""
        self.rankable = rankable_outputs(signature)

    def listed_inputs(self) -> list[dict[str, Any]]:
        """One spelling of each feature, since a client that follows the metadata sends every tensor in it."""
        listed = []
        for sparse in self._signature.sparse:
            parts = self.parts[sparse.name]
            listed += [_entry(parts["values"], self._datatype(sparse.name, sparse.dtype))]
            listed += [_entry(parts["lengths"], "INT64")]
            listed += [_entry(parts["weights"], "FP32")] if sparse.weighted else []
        for dense in self._signature.dense:
            shape = (-1, *dense.shape[1:]) if dense.name in self.listed else dense.shape
            if self._rules.get(dense.name, NO_RULES).length_of is None:
                listed.append(_entry(dense.name, self._datatype(dense.name, dense.array_dtype.name), shape))
        return listed

    def listed_outputs(self) -> list[dict[str, Any]]:
        return [_entry(name, slot.datatype, slot.shape) for name, slot in self.outputs.items()]

    def spellings(self) -> dict[str, str]:
        """For each list feature, in words, the tensors that may stand for it."""
        return {name: self.spelling(name) for name in self.parts}

    def spelling(self, name: str) -> str:
        parts = self.parts[name]
        return f"{parts['values']!r} with {parts['lengths']!r} or {parts['offsets']!r}, or else {name!r} alone"

    def _datatype(self, name: str, dtype: str) -> str:
        rules = self._rules.get(name, NO_RULES)
        return "BYTES" if rules.takes_words else "INT64" if rules.base else DATATYPE_OF[dtype]


def free_name(name: str, taken: Collection[str]) -> str:
    """A feature or output keeps its own name. A name that is made up for a part of another gives way."""
    while name in taken:
        name += "_"
    return name


def _entry(name: str, datatype: str, shape: tuple[int, ...] = ()) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, *shape]}
