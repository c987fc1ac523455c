"""A traffic profile: what a model's requests are like, with none of them in it. Plain data, and its file."""

import fcntl
import json
from bisect import bisect_right
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from serrate.core.bounds import ranges_of
from serrate.core.samples import Magnitudes, magnitudes_of
from serrate.core.signature import Signature, SparseFeature
from serrate.core.writing import replacing
from serrate.errors import ConfigError

T = TypeVar("T")

FORMAT = 1
MOST_BYTES = 64 * 2**20
MOST_KINDS = 32
PAUSE_SECONDS = 60.0
"""A longer gap between recordings does not count towards the arrival rate."""

EDGES = (*range(16), *(round(2 ** (step / 4)) for step in range(16, 125)))
"""Where each bin of sizes starts: one for each up to 15, then four to a doubling."""

Id: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count: TypeAlias = Annotated[float, Meta(ge=0, le=1e30)]
Total: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Sizes: TypeAlias = dict[Annotated[float, Meta(ge=0, le=2**31)], Count]
"""From the mean size in a bin to how many fell in it. So the mean of all is exact, however wide the bins."""


class Sparse(Struct, frozen=True, forbid_unknown_fields=True):
    smallest: Id | None = None
    largest: Id | None = None
    pairs: Total = 0
    matches: Total = 0
    """The skew: of `pairs` of ids, each from two different requests, this many were equal."""
    empty: Count = 0.0
    lengths: Sizes = {}
    """Of the lists that are not empty. A shared list counts once."""

    def __post_init__(self) -> None:
        if (self.smallest is None) != (self.largest is None) or (self.smallest or 0) > (self.largest or 0):
            raise ValueError("`smallest` and `largest` go together, in that order")


class Dense(Struct, frozen=True, forbid_unknown_fields=True):
    smallest: Id | float
    largest: Id | float

    def __post_init__(self) -> None:
        if self.smallest > self.largest:
            raise ValueError("`smallest` is above `largest`")


class RequestKind(Struct, frozen=True, forbid_unknown_fields=True):
    """The requests that share the same features. Sharing goes with many rows, so the two are kept together."""

    shared: tuple[str, ...]
    rows: Sizes


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    first: Count
    last: Count
    """When the first and the last request came, as Unix times."""
    seconds: Count
    """The time between them, less pauses."""
    requests: Total
    ids: Total
    sampled: Total
    """The requests that `sparse` and `dense` are estimated from. All else is exact."""
    kinds: list[RequestKind]
    sparse: dict[str, Sparse]
    dense: dict[str, Dense]

    @property
    def rate(self) -> float | None:
        """Requests a second, where there were enough to tell."""
        return (self.requests - 1) / self.seconds if self.requests > 1 and self.seconds else None

    @property
    def magnitudes(self) -> Magnitudes:
        ranges = sorted(self.dense.items())
        return {name: magnitudes_of(np.array([[seen.smallest], [seen.largest]], float)) for name, seen in ranges}


def binned(sizes: Iterable[tuple[float, float]]) -> Sizes:
    """From pairs of a size and a count."""
    bins: dict[int, tuple[float, float]] = {}
    for size, count in sizes:
        if count:
            total, many = bins.get(at := bisect_right(EDGES, size), (0.0, 0.0))
            bins[at] = total + size * count, many + count
    return {round(total / many, 3): round(many, 3) for _, (total, many) in sorted(bins.items())}


def commonest(kinds: Iterable[RequestKind]) -> list[RequestKind]:
    """Equal kinds joined, and only so many, since callers choose what they share."""
    rows: dict[tuple[str, ...], list[tuple[float, float]]] = {}
    for kind in kinds:
        rows.setdefault(kind.shared, []).extend(kind.rows.items())
    joined = [RequestKind(shared, binned(sizes)) for shared, sizes in rows.items()]
    return sorted(joined, key=lambda kind: -sum(kind.rows.values()))[:MOST_KINDS]


def merge(one: Profile, other: Profile) -> Profile:
    """The profile of both traffics, which may have run side by side or one after the other."""
    a, b = sorted((one, other), key=lambda profile: profile.first)
    gap = b.first - a.last if 0 < b.first - a.last < PAUSE_SECONDS else 0.0
    return Profile(
        FORMAT,
        a.first,
        max(a.last, b.last),
        a.seconds + min(gap + b.seconds, max(0.0, b.last - a.last)),
        a.requests + b.requests,
        a.ids + b.ids,
        a.sampled + b.sampled,
        commonest(a.kinds + b.kinds),
        _by_name(a.sparse, b.sparse, _merge_sparse),
        _by_name(a.dense, b.dense, lambda x, y: Dense(min(x.smallest, y.smallest), max(x.largest, y.largest))),
    )


def _by_name(a: dict[str, T], b: dict[str, T], both: Callable[[T, T], T]) -> dict[str, T]:
    return a | b | {name: both(a[name], b[name]) for name in a.keys() & b.keys()}


def _merge_sparse(a: Sparse, b: Sparse) -> Sparse:
    ends = [end for end in (a.smallest, a.largest, b.smallest, b.largest) if end is not None]
    return Sparse(
        min(ends, default=None),
        max(ends, default=None),
        a.pairs + b.pairs,
        a.matches + b.matches,
        round(a.empty + b.empty, 3),
        binned([*a.lengths.items(), *b.lengths.items()]),
    )


def misfits(profile: Profile, signature: Signature) -> list[str]:
    """A sentence for each feature whose recorded ids the model's tables lack."""
    found = []
    for feature in signature.features.values():
        seen = (profile.sparse if isinstance(feature, SparseFeature) else profile.dense).get(feature.name)
        ranges = ranges_of(feature)
        # A profile has one range for all of a feature's columns, which says nothing if some are plain numbers.
        if not (ranges and all(ranges)) or not seen or seen.smallest is None or seen.largest is None:
            continue
        least, most = min(ids.min for ids in ranges if ids), max(ids.max for ids in ranges if ids)
        if int(seen.smallest) < least or int(seen.largest) > most:
            found.append(
                f"recorded traffic has ids {int(seen.smallest)} to {int(seen.largest)} for feature {feature.name!r}, "
                f"and this version has only {least} to {most}"
            )
    return found


class _Head(Struct):
    format: int


def read_profile(path: Path) -> Profile:
    """Raises `ConfigError`."""
    try:
        with path.open("rb") as file:
            return parse_profile(str(path), file.read(MOST_BYTES))
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None


def parse_profile(path: str, data: bytes) -> Profile:
    """Raises `ConfigError`."""
    try:
        text = data.decode(json.detect_encoding(data))
        if (found := msgspec.json.decode(text, type=_Head).format) != FORMAT:
            raise ConfigError(f"{path} is a profile of format {found}, and this serrate knows only format {FORMAT}")
        return msgspec.json.decode(text, type=Profile)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a traffic profile: {error!s:.200}") from None


def add_to_file(path: Path, profile: Profile) -> None:
    """Any number of processes may call it. Raises `ConfigError`, and leaves the file as it was."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{path.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            whole = merge(read_profile(path), profile) if path.exists() else profile
            with replacing(path) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(whole), indent=1) + b"\n")
    except OSError as error:
        raise ConfigError(f"can't write {path}: {error.strerror}") from None
