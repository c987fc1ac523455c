"""A revision: one whole state of a version, complete in the cache, and named by its content. Plain data."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from serrate.core.cache.entries import EntryRef
from serrate.core.digests import digest
from serrate.repository.changes import Change, Interface
from serrate.repository.pipelines import PipelineStage, RankingFacts


class ArchiveFacts(NamedTuple):
    path: str
    """On this host. Only shards read it again."""
    stamp: str
    identity: str
    """What the prepared model's key has of it."""
    content: str
    weights: str
    """The digest that a delta names."""
    format: int
    size: int


class RulesFacts(NamedTuple):
    entry: EntryRef
    """The rules file, and its vocabularies."""
    content: str
    path: str
    origin: str
    """Where they come from, for people."""
    overrides: bool
    """Whether they take the place of different ones that are stored in the archive."""


class ItemsFacts(NamedTuple):
    entry: EntryRef
    content: str
    number: int


class AppliedDelta(NamedTuple):
    name: str
    stamp: str
    content: str
    written_at: float
    """By the wall clock."""
    names_weights: bool
    has_rows: bool = True
    has_items: bool = False
    items_file: str = ""
    """The content of the one that it was first applied to."""


class Layer(NamedTuple):
    """An entry of the cache with what some consecutive deltas changed: an overlay of rows, or a table of items."""

    entry: EntryRef
    deltas: int
    """How many, of those that have its kind of change."""
    size: int


class DeltaLog(NamedTuple):
    applied: tuple[AppliedDelta, ...] = ()
    layers: tuple[Layer, ...] = ()
    """Oldest first. Each is several times the size of the next, so there are only a few."""
    tables: str = ""
    """A digest of the weights and the formats that the layers are for."""
    foreign: tuple[AppliedDelta, ...] = ()
    """Those in the folder that are known to be for other weights."""
    item_layers: tuple[Layer, ...] = ()
    """As `layers` are for rows."""
    items: str = ""
    """The key of the file's table that they lie over."""


@dataclass(frozen=True, eq=False)
class Revision:
    name: str
    version: str
    archive: ArchiveFacts
    prepared: EntryRef
    made_for: str
    """A digest of the code and the settings that its entries depend on."""
    weight_bytes: int
    interface: Interface
    has: frozenset[str] = frozenset()
    """What a later revision may lack only if its rules say that it `drops` it."""
    filled: frozenset[str] = frozenset()
    """The features whose vocabulary has a word for nearly every id."""
    drops: tuple[str, ...] = ()
    rules: RulesFacts | None = None
    items: ItemsFacts | None = None
    deltas: DeltaLog = field(default_factory=DeltaLog)
    changes: tuple[Change, ...] = ()
    """From the version that had most of the traffic when this one was built."""
    profile: tuple[str, bytes] | None = None
    """The traffic profile beside the archive: its place, and its contents."""
    ranks: RankingFacts | None = None
    """Where it may be a pipeline's stage."""
    stages: tuple[PipelineStage, ...] = ()
    """Where it is a pipeline. Its `archive` is then its file, and `prepared` a copy of that."""
    unfused_bytes: int = 0
    """Of the weights that must be on a GPU."""

    @cached_property
    def id(self) -> str:
        """The same on every host, for the same archive, rules, vocabularies, items and deltas."""
        parts = self.archive.content, self.rules and self.rules.content, self.items and self.items.content
        return digest(*parts, [delta.content for delta in self.deltas.applied])[:16]

    @cached_property
    def model_key(self) -> str:
        """Revisions that share it are one loaded model, whose items and rows change in place."""
        return digest(self.name, self.version, self.prepared, self.rules and self.rules.entry)

    @cached_property
    def base_key(self) -> str:
        """Of all but its deltas."""
        return digest(self.model_key, self.items and self.items.entry)

    @cached_property
    def key(self) -> str:
        """Differs wherever a worker has anything to do. Unlike `id`, it changes when an entry is built again."""
        last = self.deltas.applied[-1].name if self.deltas.applied else None
        return digest(self.base_key, self.id, self.deltas.layers, self.deltas.item_layers, last)

    @property
    def item_entries(self) -> list[EntryRef]:
        """The items file's table, and then those of the deltas."""
        return [self.items.entry, *(layer.entry for layer in self.deltas.item_layers)] if self.items else []

    @property
    def base_entries(self) -> list[EntryRef]:
        return [self.prepared, *(part.entry for part in (self.rules, self.items) if part)]

    @property
    def entries(self) -> list[EntryRef]:
        return [*self.base_entries, *(layer.entry for layer in (*self.deltas.layers, *self.deltas.item_layers))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Revision) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)
