"""What loading found out about a model. Plain data, from which the prose for people is rendered."""

from dataclasses import dataclass, field
from typing import NamedTuple

from serrate.core.host import size


@dataclass(frozen=True)
class Note:
    """What one step of preparing did, or why it did not."""

    step: str
    text: str
    warning: bool = False


@dataclass(frozen=True)
class TableReport:
    name: str
    rows: int
    width: int
    dtype: str
    bytes: int
    features: tuple[str, ...]
    """Those whose ids reach the table."""
    fused: bool
    """Whether a fused lookup reads it."""
    reason: str | None = None
    """Why some read of it is not fused."""
    frozen: str | None = None
    """Why it takes no deltas."""


class Read(NamedTuple):
    """Of one list, or one column of ids."""

    feature: str
    usual_ids: float
    """In a row, where no profile says."""


@dataclass(frozen=True)
class TableReads:
    """What decides where a fused table is placed."""

    name: str
    bytes: int
    """As it is held."""
    reads: tuple[Read, ...]
    is_read_whole: bool
    """By a layer that is tied to it."""


@dataclass(frozen=True)
class Mixing:
    """The first operator after which a value is not proved to be each row's own."""

    operator: str
    module: str
    """Empty for the model's own `forward`."""
    known: bool = True
    """False where serrate has no rule for the operator, so that it may be harmless."""

    def __str__(self) -> str:
        place = f"module {self.module!r}" if self.module else "the model's own forward"
        return f"{self.operator} in {place} {'mixes rows' if self.known else 'is not known to keep rows apart'}"


@dataclass(frozen=True)
class RouteReport:
    """How batches of some sizes run."""

    min_rows: int
    max_rows: int | None
    stages: tuple[str, ...]
    """Each one's back end."""
    shared: tuple[str, ...] = ()
    """It is for batches whose requests share these features."""


@dataclass(frozen=True)
class Report:
    device: str
    path: str
    """`fused`, `partly fused` or `plain`."""
    reason: str
    """Why it takes that path."""
    tables: tuple[TableReport, ...]
    weight_bytes: int
    """Tables included."""
    torch_version: str
    """Of the torch that wrote the archive."""
    warnings: tuple[str, ...]
    unused: dict[str, str] = field(default_factory=dict)
    """Why the back end `native` or `inductor` runs fewer layers than it might. `routes` say what each does run."""
    suggested_ids: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    """For features whose ids can reach another field's rows of a shared table: each column's own number of ids."""
    mixing: Mixing | None = None
    """None where the rows are proved independent."""
    notes: tuple[Note, ...] = ()
    routes: tuple[RouteReport, ...] = ()
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Each level that failed its check and was dropped, and why."""
    reads: tuple[TableReads, ...] = ()
    unfused_bytes: int = 0
    """Of the weights that go to the device wherever the fused tables are."""
    tables_on_host: tuple[str, ...] = ()
    """Of a model on a GPU."""

    @property
    def where(self) -> str:
        """Its weights are, in words."""
        on_host = sum(table.bytes for table in self.reads if table.name in self.tables_on_host)
        beside = f", and {size(on_host)} of tables on the host" if self.tables_on_host else ""
        return f"{size(self.weight_bytes - on_host)} on {self.device}{beside}"
