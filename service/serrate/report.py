"""What loading found out about a model, for people to read. Plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TableReport:
    name: str
    rows: int
    width: int
    dtype: str
    bytes: int
    features: tuple[str, ...]
    """Those whose ids reach the table unchanged."""
    fused: bool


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
    compiled: str = "no"
    """For which batches compiled code runs, or why none does, or `compiling`."""
    native: str = "no"
    """For which batches the native engine runs, or why for none."""
    suggested_ids: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    """For features whose ids can reach another field's rows of a shared table: each column's own number of ids."""
