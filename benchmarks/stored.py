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
    def plain_archive(self) -> Path:
        return self.folder / "plain.pt2"

    @property
    def onnx(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def eager(self) -> Path:
        return self.folder / "eager.pt"

    @property
    def facts_file(self) -> Path:
        """It is written last, so it shows that the export is whole."""
        return self.folder / "facts.json"

    @cached_property
    def facts(self) -> dict[str, Any]:
        """`weight_bytes`, and for each workload the `expected` scores of its first bodies."""
        return json.loads(self.facts_file.read_text())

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
