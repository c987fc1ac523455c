"""Runs batches. This module holds the contract alone, so importing it does not import torch."""

from typing import Any, Protocol

from serrate.errors import SerrateError
from serrate.rows import Rows, Scores


class DeviceLost(SerrateError):
    """The device faulted. Only a new process helps."""


class Engine(Protocol):
    """Any thread may call an engine, but only one at a time, and each `prepare` is followed by its `run`."""

    overlaps: bool
    """Whether one batch may be prepared, on another thread, while the one before it runs."""

    def prepare(self, rows: Rows) -> Any:
        """Lay out rows, already padded to a shape that the model takes, as the model's inputs."""

    def run(self, inputs: Any) -> Scores:
        """Score what `prepare` returned, padding included.

        Raises `MemoryError` where a smaller batch may fit, `DeviceLost`, a `RequestError` where the model
        refused a value, or whatever else the model raises.
        """
