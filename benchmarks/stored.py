"""One model's files in the store."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.workloads import Shape, Workload


@dataclass(frozen=True)
class Stored:
    shape: Shape
    folder: Path

    @property
    def archive(self) -> Path:
        return self.folder / "model.pt2"

    @property
    def repository(self) -> Path:
        """The feed has this in place of one archive."""
        return self.folder / "repository"

    @property
    def source(self) -> Path:
        """What serrate is given to serve."""
        return self.repository if self.shape.library == "feed" else self.archive

    @property
    def plain_archive(self) -> Path:
        return self.folder / "plain.pt2"

    @property
    def onnx(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def user_tower_onnx(self) -> Path:
        """The feed's, whose `onnx` is the ranker."""
        return self.folder / "user_tower.onnx"

    @property
    def item_vectors(self) -> Path:
        return self.folder / "item_vectors.npy"

    @property
    def flops_file(self) -> Path:
        """It is written after the ONNX files, so it shows that they are whole."""
        return self.folder / "flops.json"

    @cached_property
    def flops(self) -> dict[str, int]:
        """For each workload, those of the matrix products that the peers compute for one request."""
        return json.loads(self.flops_file.read_text())

    @property
    def eager(self) -> Path:
        return self.folder / "eager.pt"

    @property
    def facts_file(self) -> Path:
        """It is written last, so it shows that the export is whole."""
        return self.folder / "facts.json"

    @cached_property
    def facts(self) -> dict[str, Any]:
        """`weight_bytes`, and for each workload the `expected` answers to its first bodies."""
        return self.read_facts()

    def read_facts(self) -> dict[str, Any]:
        return json.loads(self.facts_file.read_text()) if self.facts_file.exists() else {}

    def write_facts(self, facts: dict[str, Any]) -> None:
        self.facts_file.write_text(json.dumps(facts))

    def bodies_file(self, workload: Workload) -> Path:
        """Each body follows a line that gives its length."""
        return self.folder / f"{workload.name}.bodies"

    def write_bodies(self, workload: Workload, bodies: list[bytes]) -> Path:
        self.bodies_file(workload).write_bytes(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))
        return self.bodies_file(workload)

    def bodies(self, workload: Workload) -> list[bytes]:
        with self.bodies_file(workload).open("rb") as file:
            return [file.read(int(line)) for line in file]
