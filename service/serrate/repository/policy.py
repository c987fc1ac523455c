"""Which versions of a model should serve. The decision is pure logic: no I/O, and no clock."""

import math
import re
from collections.abc import Callable, Collection
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec

from serrate.core.config_files.toml import parse_toml
from serrate.core.text import as_text
from serrate.errors import ConfigError

Shares: TypeAlias = dict[str, float]
"""From versions to their shares of the traffic."""


class Policy(msgspec.Struct, frozen=True):
    """A `versions.toml`. Without `pin` or `weights`, the newest version that loads takes all the traffic."""

    pin: str | int | None = None
    weights: dict[str, float] | None = None
    shadow: str | int | None = None
    """It takes no traffic for being the newest."""
    shadow_share: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.shadow_share <= 1:
            raise ValueError("shadow_share must be from 0 to 1")
        if self.shadow == "":
            raise ValueError("shadow must name a version")
        if self.pin is not None and self.weights is not None:
            raise ValueError("give either pin or weights")
        weights = (self.weights if self.weights is not None else {"": 1.0}).values()
        if not 0 < sum(weights) < math.inf or min(weights) < 0:
            raise ValueError("weights must be 0 or more, and not all 0")

    @property
    def shadow_version(self) -> str | None:
        return None if self.shadow is None else str(self.shadow)

    @property
    def names_versions(self) -> bool:
        return self.pin is not None or self.weights is not None

    @property
    def named(self) -> set[str]:
        return {str(version) for version in (self.pin, self.shadow, *(self.weights or ())) if version is not None}


def parse_policy(data: bytes, path: Path) -> Policy:
    try:
        policy = parse_toml(data, path, Policy)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not as_text(data, path, strict=False).strip():  # a write that failed must not undo a rollback
        raise ConfigError(f"{path} is empty; give pin, weights or shadow, or delete it to serve the newest version")
    return policy


class Status(Enum):
    READY = auto()
    """Every worker has it open."""
    PENDING = auto()
    FAILED = auto()


class Decision(NamedTuple):
    shares: Shares
    """What serves from now on."""
    wanted: list[str]
    """The versions to load or keep loaded, the most pressing first. Those that have failed are listed problems."""


def decide(
    policy: Policy | None,
    present: Collection[str],
    status: Callable[[str], Status],
    serving: Shares,
    recorded: Shares,
    overdue: bool = False,
) -> Decision:
    """Nothing changes until all that the policy asks for is ready, unless nothing serves at all.

    `policy` is None while it can't be read. `recorded` is what served before a restart, and `overdue` says that the
    start has taken long enough to fall back on it.
    """
    wanted, waiting = list[str](), False
    # A rollback does not wait for a newer version that is still loading.
    impatient = not serving.keys() <= set(present) if serving else overdue and bool(recorded)

    def is_ready(shares: Shares) -> bool:
        wanted.extend(each for each in sorted(shares, key=shares.__getitem__, reverse=True) if each not in wanted)
        return all(status(version) is Status.READY for version in shares)

    options = _options(policy, present) if policy else []
    for shares in options:
        if is_ready(shares):
            return Decision(shares, wanted)
        if Status.PENDING in map(status, shares):
            stops, waiting = waiting or not impatient, True
            if stops:
                break
    if serving or (waiting and not impatient):
        return Decision(serving, [*wanted, *(each for each in serving if each not in wanted)])
    last_resort = recorded or (dict.fromkeys(present, 1.0) if not policy and len(present) == 1 else {})
    if last_resort and is_ready(last_resort):
        return Decision(last_resort, wanted)
    if waiting or Status.PENDING in map(status, last_resort):
        return Decision({}, wanted)
    ready = {v: share for v, share in (options[0] if options else last_resort).items() if status(v) is Status.READY}
    total = sum(ready.values())
    return Decision({version: share / total for version, share in ready.items()} if total else {}, wanted)


def by_number(name: str) -> tuple[list[int], str]:
    """The order of versions and of deltas, in which 10 comes after 9."""
    return [int(number) for number in re.findall("[0-9]+", name)], name


def _options(policy: Policy, present: Collection[str]) -> list[Shares]:
    """What to try, best first."""
    if policy.pin is not None:
        return [{str(policy.pin): 1.0}]
    if policy.weights is not None:
        return [{version: weight / sum(policy.weights.values()) for version, weight in policy.weights.items()}]
    newest_first = sorted(present, key=by_number, reverse=True)
    return [{version: 1.0} for version in newest_first if version != policy.shadow_version]
