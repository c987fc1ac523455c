"""What a pipeline takes and gives, in either protocol. It has no signature, so all of this comes from its stages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

from serrate.core.bounds import Feature
from serrate.core.items.stored import Items
from serrate.core.rules import Rules
from serrate.core.signature import Signature, SparseFeature
from serrate.wire.oip.schema import as_tensors, infer_response_schema, tensors_request_schema
from serrate.wire.schema import (
    KEY,
    TOP_K,
    Schema,
    answer_schema,
    any_distinct,
    array,
    cells_of,
    closed,
    column_scores,
    conditions_of,
    example_request,
    filter_schema,
    item_outputs,
    output_entry,
    retrieval_fields,
)
from serrate.wire.tensors import Tensors


class StageInterface(Protocol):
    """One version of a stage's model."""

    @property
    def signature(self) -> Signature: ...
    @property
    def rules(self) -> Rules: ...
    @property
    def items(self) -> Items | None: ...
    def tensors(self) -> Tensors: ...


class FeedSchema:
    """Each stage has every version that it may run on. Examples and metadata go by the first, and schemas admit all."""

    def __init__(self, stages: Sequence[Sequence[StageInterface]]) -> None:
        self._versions, self._last = list(chain.from_iterable(stages)), stages[-1]
        self._first_versions = [versions[0] for versions in stages]
        last = [item_outputs(each.signature, each.items) for each in self._last if each.items]
        self._outputs = list(dict.fromkeys(name for outputs, _ in last for name in outputs))
        self._rankable = list(dict.fromkeys(name for _, rankable in last for name in rankable))

    def request(self, needs_top_k: bool) -> Schema:
        """`needs_top_k` is for a pipeline whose last stage has none."""
        user = _merged([_user_cells(each) for each in self._versions])
        fields = retrieval_fields(closed(user), filter_schema(self._conditions()), self._outputs, self._rankable)
        return {"title": "Feed"} | (closed(fields | {"top_k": TOP_K}, "top_k") if needs_top_k else closed(fields))

    def response(self) -> Schema:
        answers = []
        for each in self._last:
            outputs = column_scores(each.signature, each.items) or {
                output.name: array(output_entry(output)) for output in each.signature.outputs
            }
            answers.append(answer_schema(each.signature, outputs, {"items": array(KEY)}, "items"))
        return any_distinct(answers)

    def example_user(self) -> dict[str, Any]:
        return {name: cell for _, cells in self._example_cells() for name, cell in cells.items()}

    def infer_request(self) -> Schema:
        inputs = {
            tensor: None
            for each in self._versions
            for tensor, slot in each.tensors().inputs.items()
            if slot.feature.name in _user_features(each)
        }
        outputs = {entry["name"]: None for each in self._last for entry in _listed_outputs(each)}
        return tensors_request_schema(inputs, outputs, self._rankable, self._conditions(), retrieves=True)

    def infer_response(self) -> Schema:
        return any_distinct([infer_response_schema(each.tensors(), has_items=True) for each in self._last])

    def example_inputs(self) -> list[dict[str, Any]]:
        """`example_user`, in the tensors that the metadata lists."""
        return [
            tensor
            for tensors, cells in self._example_cells()
            for tensor in as_tensors([cells], tensors, _listed_inputs(tensors, cells))
        ]

    def listed_inputs(self) -> list[dict[str, Any]]:
        return [entry for tensors, cells in self._example_cells() for entry in _listed_inputs(tensors, cells)]

    def listed_outputs(self) -> list[dict[str, Any]]:
        return _listed_outputs(self._last[0])

    def spellings(self) -> dict[str, str]:
        return {
            name: tensors.spelling(name)
            for tensors, cells in self._example_cells()
            for name in cells
            if name in tensors.parts
        }

    def _conditions(self) -> dict[str, Schema]:
        return _merged([conditions_of(each.items, each.rules) for each in self._versions if each.items])

    def _example_cells(self) -> Iterator[tuple[Tensors, dict[str, Any]]]:
        """For each stage, the user's features that go by its spelling. Of several stages, that is the strictest."""
        choices = defaultdict[str, list[tuple[int, int]]](list)
        for at, stage in enumerate(self._first_versions):
            for name, feature in _user_features(stage).items():
                choices[name].append((_leniency(feature), at))
        for at, stage in enumerate(self._first_versions):
            row = example_request(stage.signature, stage.rules)["instances"][0]
            yield stage.tensors(), {name: row[name] for name in row if name in choices and min(choices[name])[1] == at}


def _leniency(feature: Feature) -> int:
    """A sparse feature takes a dense one's list, and a weighted one takes a list with no weights."""
    return 1 + feature.weighted if isinstance(feature, SparseFeature) else 0


def _user_features(stage: StageInterface) -> dict[str, Feature]:
    stored = stage.items.features if stage.items else ()
    return {name: feature for name, feature in stage.signature.features.items() if name not in stored}


def _user_cells(stage: StageInterface) -> dict[str, Schema]:
    cells = cells_of(stage.signature, stage.rules)
    return {name: cells[name] for name in _user_features(stage)}


def _merged(groups: Sequence[Mapping[str, Schema]]) -> dict[str, Schema]:
    names = dict.fromkeys(chain.from_iterable(groups))
    return {name: any_distinct([group[name] for group in groups if name in group]) for name in names}


def _listed_inputs(tensors: Tensors, cells: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [entry for entry in tensors.listed_inputs() if tensors.inputs[entry["name"]].feature.name in cells]


def _listed_outputs(stage: StageInterface) -> list[dict[str, Any]]:
    """Those of a retrieval."""
    tensors, items = stage.tensors(), stage.items
    outputs = tensors.listed_outputs()
    if items and items.outputs:
        outputs = [entry | {"shape": [-1]} for entry in outputs if entry["name"] in items.outputs]
    datatype = "BYTES" if tensors.has_text_keys else "UINT64" if items and items.tables[0].header.unsigned else "INT64"
    return [*outputs, {"name": tensors.items, "datatype": datatype, "shape": [-1]}]
