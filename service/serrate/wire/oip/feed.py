"""An inference request to a pipeline. Its tensors have one row, which is the user's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from serrate.core.items.stored import Kept
from serrate.core.rows import Array
from serrate.errors import InvalidRequest
from serrate.wire.bind import Bound
from serrate.wire.columns import Columns
from serrate.wire.feed import Reader, unknown_to_all
from serrate.wire.oip.data import DATATYPES
from serrate.wire.oip.request import (
    Elements,
    Head,
    Parameters,
    finish,
    options_in,
    paths_in_messages,
    read_tensors,
    timeout_in,
)
from serrate.wire.request import Request
from serrate.wire.spec import InputSpec
from serrate.wire.wording import below, shown


class TensorFeed:
    def __init__(self, head: Head, elements: Elements, spec: InputSpec) -> None:
        """`spec` has only the limits."""
        self._head, self._arrays = head, list[Array]()
        spec.admit_values(sum(math.prod(map(int, tensor.shape)) for tensor in head.inputs))
        with paths_in_messages():
            self.options: Mapping[str, Any] = options_in(head)
            self.timeout = timeout_in(head)
            for position, tensor in enumerate(head.inputs):
                if tensor.datatype not in DATATYPES:
                    message = f"datatype is {shown(tensor.datatype)}; use one of {', '.join(DATATYPES)}"
                    raise InvalidRequest(message, below("", tensor.name))
                self._arrays.append(elements(position, list(map(int, tensor.shape)), below("", tensor.name)))

    def require_known(self, stages: Sequence[Reader]) -> None:
        known = {name for stage in stages for name in stage.tensors.inputs}
        for tensor in (tensor for tensor in self._head.inputs if tensor.name not in known):
            raise unknown_to_all(tensor.name, known, below("", tensor.name))

    def user(self, stage: Reader) -> Bound:
        columns = self.columns(stage)
        with paths_in_messages():
            return stage.decoder.binder.bind(columns)

    def columns(self, stage: Reader) -> Columns:
        own = [at for at, tensor in enumerate(self._head.inputs) if tensor.name in stage.tensors.inputs]
        retrieval = Parameters(items=self.options.get("items", "all"))
        head = msgspec.structs.replace(self._head, inputs=[self._head.inputs[at] for at in own], parameters=retrieval)
        return read_tensors(stage.tensors, stage.decoder.spec, head, lambda at, *_: self._arrays[own[at]])

    def request(
        self, stage: Reader, user: Bound, options: Mapping[str, Any], among: Kept | None, is_last: bool
    ) -> Request:
        return finish(stage.tensors, stage.decoder, self._head if is_last else Head([]), user, options, among)
