"""Gives each batch to the engine that measured quickest at its size."""

from typing import Any

from serrate.engine import Engine
from serrate.engine.eager import EagerEngine
from serrate.rows import Rows, Scores


class Fastest:
    """`native` takes batches under `below` rows, but for the sizes at which `eager` has since got a quicker form."""

    overlaps = False

    def __init__(self, eager: EagerEngine, native: Engine, below: float) -> None:
        self._eager, self._native, self._below = eager, native, below

    def prepare(self, rows: Rows) -> tuple[Engine, Any]:
        count = len(rows.index)
        engine = self._native if count < self._below and count.bit_length() not in self._eager.faster else self._eager
        return engine, engine.prepare(rows)

    def run(self, inputs: tuple[Engine, Any]) -> Scores:
        return inputs[0].run(inputs[1])
