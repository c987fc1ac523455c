"""The model that Triton's Python back end loads. It is the one back end that PyPI's build of Triton has."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from benchmarks.peers.scoring import Scorer


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self._scorer = Scorer()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Each tensor has a first dimension of 1, which is what the dynamic batcher counts."""
        batch = [{tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()} for request in requests]
        first = batch[0]
        if len(batch) > 1 and "slots" not in first and len({len(array) for array in first.values()}) == 1:
            merged = self._scorer.score({name: np.concatenate([own[name] for own in batch]) for name in first})
            scores = np.split(merged, np.cumsum([len(own["ids"]) for own in batch[:-1]]))
        else:
            scores = map(self._scorer.score, batch)
        return [triton.InferenceResponse([triton.Tensor("output", own.reshape(1, -1))]) for own in scores]
