"""What a prepared model is in the cache: a JSON document, which says where its tensors lie in a file of raw bytes."""

import mmap
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import msgspec
import torch

from serrate.core.dense import DenseBlocks
from serrate.core.rows import Array, Column, Rows
from serrate.core.signature import Signature
from serrate.engine.shards.start import Remote
from serrate.engine.summary import Summary
from serrate.engine.verifier import Check
from serrate.graph.program import Program
from serrate.graph.saving import SavedProgram, open_program
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.store import Location, StoreWriter
from serrate.graph.tables.table import Table, TableKind


class SavedCheck(msgspec.Struct):
    arrays: list[Location | None]
    """The fields of `Rows` up to `index`, and then the dense features."""
    requests: list[int] | None
    scores: dict[str, tuple[Location, Location | None]]
    tolerance: float
    slack: dict[str, Location] | None

    @classmethod
    def of(cls, check: Check, store: StoreWriter) -> Self:
        def add(array: Array) -> Location:
            return store.add(torch.tensor(array))

        rows = check.rows
        arrays = [rows.values, rows.weights, rows.lengths, rows.features, rows.index, *rows.dense]
        scores = {
            name: (add(values), None if lengths is None else add(lengths))
            for name, (values, lengths) in check.scores.items()
        }
        locations = [None if array is None else add(array) for array in arrays]
        slack = None if check.slack is None else {name: add(array) for name, array in check.slack.items()}
        return cls(locations, rows.requests, scores, check.tolerance, slack)

    def opened(self, memory: mmap.mmap, shared: frozenset[str]) -> Check:
        def array(location: Location | None) -> Any:
            return location and location.view(memory).numpy()

        values, weights, lengths, features, index, *dense = map(array, self.arrays)
        rows = Rows(values, weights, lengths, features, index, DenseBlocks.of(dense), shared, requests=self.requests)
        scores = {name: Column(*map(array, both)) for name, both in self.scores.items()}
        slack = None if self.slack is None else {name: array(location) for name, location in self.slack.items()}
        return Check(rows, scores, self.tolerance, slack)


class SavedExport(msgspec.Struct):
    """The graph before any pass. Its tables are those of the `programs`, and are not stored again."""

    program: SavedProgram
    signature: Signature
    shrunk: frozenset[str]
    """The tables that are held in a smaller format than it reads."""

    def opened(self, memory: mmap.mmap) -> Program:
        return open_program(self.program, self.signature, lambda location: location.view(memory))


class Document(Summary):
    programs: list[SavedProgram]
    checks: list[list[SavedCheck]]
    """For each program, made-up rows with the scores that the unchanged graph, or the eager model, gave them."""
    tolerance: float
    tables: list[Table]
    matrices: list[tuple[TableKind, Location]]
    remote: Remote | None
    """Under `--shards`, where the tables lie in the archive. There are then no `matrices`."""
    for_retrieval: SavedProgram | None
    exported: SavedExport | None = None
    """None where the model can't be audited."""


@dataclass(frozen=True)
class Prepared:
    document: Document
    programs: list[Program]
    checks: list[list[Check]]
    matrices: dict[TableKind, Matrix]
    for_retrieval: Program | None

    @classmethod
    def read(cls, text: bytes, memory: mmap.mmap) -> Self:
        document = msgspec.json.decode(text, type=Document)
        view = cache(lambda location: location.view(memory))
        programs = [open_program(saved, document.signature, view) for saved in document.programs]
        pairs = zip(programs, document.checks, strict=True)
        checks = [[check.opened(memory, program.shared) for check in own] for program, own in pairs]
        matrices = {kind: Matrix(view(at), kind) for kind, at in document.matrices}
        apart = document.for_retrieval
        for_retrieval = open_program(apart, document.signature, view) if apart else None
        return cls(document, programs, checks, matrices, for_retrieval)
