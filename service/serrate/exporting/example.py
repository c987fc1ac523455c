"""A model's example inputs, taken apart into features, so that batches of any size can be built in their image."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from serrate.exporting import ExportError
from serrate.exporting.torch_private import Path, leaves, map_leaves, register_records


class Lists(NamedTuple):
    """A sparse feature in one batch."""

    values: Tensor  # (ids,)
    weights: Tensor | None  # (ids,)
    lengths: Tensor  # (rows,)

    def take(self, rows: Tensor) -> "Lists":
        lengths = self.lengths[rows]
        shift = _offsets(self.lengths)[rows] - _offsets(lengths)[:-1]
        at = torch.arange(int(lengths.sum())) + shift.repeat_interleave(lengths.long())
        return Lists(self.values[at], None if self.weights is None else self.weights[at], lengths)


@dataclass
class Features:
    """One batch. A feature's path leads from its argument's name to its own."""

    sparse: dict[Path, Lists] = field(default_factory=dict)
    dense: dict[Path, Tensor] = field(default_factory=dict)  # (rows, *shape) each

    def __len__(self) -> int:
        return len(next(chain(self.dense.values(), (lists.lengths for lists in self.sparse.values()))))

    def take(self, rows: Tensor) -> "Features":
        return Features(
            {path: lists.take(rows) for path, lists in self.sparse.items()},
            {path: tensor[rows] for path, tensor in self.dense.items()},
        )


class Example:
    """Arguments for `forward`. KeyedJaggedTensors that it builds have lengths, and one batch size for all keys."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._call = _bind(model, inputs)
        register_records(self._call.arguments, is_torchrec_value)
        self._leaves = leaves(self._call.arguments, _is_checked_leaf)
        self.features = Features()
        for path, leaf in self._leaves.items():
            self._read(path, leaf)
        self.rows = self._count_rows(model)
        if not self.rows:
            raise ExportError("the example has no rows; give it at least one")
        for path in self.features.sparse:
            self._check(path)

    def call(self, features: Features) -> inspect.BoundArguments:
        """The example's arguments, holding `features` instead."""
        arguments = map_leaves(lambda path, _: self._build(path, features), self._call.arguments, is_torchrec_value)
        return inspect.BoundArguments(self._call.signature, arguments)

    def lists_in(self, path: Path) -> tuple[Path, ...]:
        """The sparse features for whose ids the tensor at `path` in a flattened call has an entry each."""
        if path not in self._leaves:  # a part of one of TorchRec's types
            owner, per_id = path[:-1], path[-1] in ("_values", "_weights")
            return tuple(feature for feature in self.features.sparse if per_id and feature[: len(owner)] == owner)
        feature, part = self._part(path)
        return (feature,) if part in ("values", "weights") else ()

    def _read(self, path: Path, leaf: Any) -> None:
        if is_torchrec(leaf, "KeyedJaggedTensor"):
            self.features.sparse |= _read_kjt(path, leaf)
        elif is_torchrec(leaf, "JaggedTensor"):
            self.features.sparse[path] = _read_jagged(leaf)
        elif isinstance(leaf, Tensor):
            if leaf.is_nested or leaf.layout != torch.strided or not leaf.dim():
                raise ExportError(
                    f"{dotted(path)!r} in the example is a sparse or nested tensor, or has no dimensions; give a plain "
                    "tensor with the batch first, or a list of ids as `f_values` and `f_offsets`"
                )
            feature, part = self._part(path)
            if part is None:
                self.features.dense[path] = _host(leaf)
            elif part == "values":
                self.features.sparse[feature] = self._read_parts(feature)
        elif not isinstance(leaf, bool | int | float | str | None):
            raise ExportError(
                f"{dotted(path)!r} in the example is a {type(leaf).__name__}; a served model takes tensors with the "
                "batch first, JaggedTensors and KeyedJaggedTensors, alone or in dicts, lists, tuples and dataclasses"
            )

    def _part(self, path: Path) -> tuple[Path, str | None]:
        """For a tensor such as `f_offsets` that is a part of sparse feature `f`: that feature, and which part."""
        name, _, part = path[-1].rpartition("_")
        feature = (*path[:-1], name)
        values, lengths, offsets = (self._tensor(feature, each) for each in ("values", "lengths", "offsets"))
        is_sparse = values is not None and (lengths is not None or offsets is not None)
        return feature, part if is_sparse and part in ("values", "weights", "lengths", "offsets") else None

    def _tensor(self, feature: Path, part: str) -> Any:
        leaf = self._leaves.get((*feature[:-1], f"{feature[-1]}_{part}"))
        return _host(leaf) if isinstance(leaf, Tensor) else None

    def _read_parts(self, feature: Path) -> Lists:
        values, lengths = self._tensor(feature, "values"), self._tensor(feature, "lengths")
        if lengths is None:
            # Offsets that have a last entry give an empty list too many, which `_check` drops.
            lengths = self._tensor(feature, "offsets").diff(append=torch.tensor([len(values)]))
        return Lists(values, self._tensor(feature, "weights"), lengths)

    def _count_rows(self, model: nn.Module) -> int:
        counts = {path: len(tensor) for path, tensor in self.features.dense.items()}
        for path, lists in self.features.sparse.items():
            if self._tensor(path, "offsets") is None or self._tensor(path, "lengths") is not None:
                counts[path] = len(lists.lengths)
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{dotted(path)!r} has {count}" for path, count in counts.items())
            raise ExportError(
                f"the example's features differ in their number of rows: {found}. Put the batch first in each; "
                "name the tensors of a list of ids `f_values`, and `f_offsets` or `f_lengths`"
            )
        if counts:
            return next(iter(counts.values()))
        if not self.features.sparse:
            raise ExportError("the example holds no tensor")
        # Offsets alone don't show whether they have a last entry. The model's answer does.
        first = next(iter(leaves(run(model, self._call), is_torchrec_value).values()))
        return len(torch.atleast_1d(first) if isinstance(first, Tensor) else first.lengths())

    def _check(self, path: Path) -> None:
        values, weights, lengths = self.features.sparse[path]
        lengths, spare = lengths[: self.rows], lengths[self.rows :]
        if len(lengths) < self.rows or len(spare) > 1 or (lengths < 0).any() or lengths.sum() != len(values):
            raise ExportError(f"the lengths or offsets of {dotted(path)!r} don't cut its ids into {self.rows} rows")
        self.features.sparse[path] = Lists(values, weights, lengths)

    def _build(self, path: Path, features: Features) -> Any:
        like = self._leaves[path]
        if is_torchrec(like, "KeyedJaggedTensor"):
            keys = list(like.keys())
            parts = zip(*(features.sparse[*path, key] for key in keys), strict=True)
            values, weights, lengths = (None if part[0] is None else torch.cat(part) for part in parts)
            return type(like)(keys=keys, values=values, weights=weights, lengths=lengths)
        if is_torchrec(like, "JaggedTensor"):
            return type(like)(**{name: _fresh(part) for name, part in features.sparse[path]._asdict().items()})
        if not isinstance(like, Tensor):
            return like
        feature, part = self._part(path)
        if part is None:
            return _fresh(features.dense[path])
        lists = features.sparse[feature]
        if part != "offsets":
            return _fresh(getattr(lists, part))
        offsets = _offsets(lists.lengths).to(like.dtype)
        return offsets if len(like) > self.rows else offsets[:-1].clone()


def run(model: nn.Module, call: inspect.BoundArguments) -> Any:
    with torch.no_grad():
        outputs = model(*call.args, **call.kwargs)
    register_records(outputs, is_torchrec_value)
    return outputs


def is_torchrec(value: object, name: str) -> bool:
    """Needs no import: whoever holds one of TorchRec's types has imported it."""
    return isinstance(value, getattr(sys.modules.get("torchrec"), name, ()))


def is_torchrec_value(value: object) -> bool:
    return any(is_torchrec(value, name) for name in ("KeyedJaggedTensor", "JaggedTensor", "KeyedTensor"))


def dotted(path: Path) -> str:
    return ".".join(path)


def _is_checked_leaf(value: Any) -> bool:
    """A dataclass is rebuilt from its fields, so it must hold nothing else."""
    names = {each.name for each in fields(value)} if is_dataclass(value) else None
    if names is not None and (extra := getattr(value, "__dict__", {}).keys() - names):
        raise ExportError(
            f"the example's {type(value).__name__} has the attribute {min(extra)!r}, which is not one of its fields; "
            "declare it as one, or compute it in forward"
        )
    return is_torchrec_value(value)


def _bind(model: nn.Module, inputs: Any) -> inspect.BoundArguments:
    signature = inspect.signature(model.forward)
    try:
        if isinstance(inputs, Mapping):
            return signature.bind(**inputs)
        # A named tuple is the one argument of a model that takes no more.
        is_one = (
            isinstance(inputs, tuple) and hasattr(inputs, "_fields") and len(signature.parameters) == 1 < len(inputs)
        )
        return signature.bind(*inputs) if isinstance(inputs, Sequence) and not is_one else signature.bind(inputs)
    except TypeError as error:
        raise ExportError(
            f"the example does not fit forward({', '.join(signature.parameters)}): {error}. "
            "Give a tuple of its arguments, or a dict of them by name"
        ) from None


def _read_kjt(path: Path, kjt: Any) -> dict[Path, Lists]:
    keys, bags = kjt.keys(), _read_jagged(kjt)
    variable, inverse = kjt.variable_stride_per_key(), kjt.inverse_indices_or_none()
    strides = [sum(ranks) for ranks in kjt.stride_per_key_per_rank()] if variable else [kjt.stride()] * len(keys)
    features = {}
    for key, own in zip(keys, torch.arange(len(bags.lengths)).split(strides), strict=True):
        rows = own if inverse is None else own[_host(inverse[1][inverse[0].index(key)])]
        features[*path, key] = bags.take(rows)
    return features


def _read_jagged(jagged: Any) -> Lists:
    """Asks only for what is there: `lengths()` would leave its result in the caller's example."""
    lengths, weights = jagged.lengths_or_none(), jagged.weights_or_none()
    lengths = _host(jagged.offsets().diff() if lengths is None else lengths).flatten()
    ids = int(lengths.sum())  # TorchRec pads an empty one to two values
    return Lists(_host(jagged.values()[:ids]), None if weights is None else _host(weights[:ids]), lengths)


def _offsets(lengths: Tensor) -> Tensor:
    """(n,) lengths to (n + 1,) offsets."""
    return nn.functional.pad(lengths.cumsum(0), (1, 0))


def _host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()


def _fresh(tensor: Tensor | None) -> Tensor | None:
    """A copy, because a model may write to its inputs."""
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
