"""Which versions of a model should serve."""

import math
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from serrate.core.config_files.toml import read_text, read_toml
from serrate.errors import ConfigError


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


def read_policy(path: Path | None) -> Policy:
    if path is None:
        return Policy()
    if not read_text(path).strip():  # a write that failed must not undo a rollback
        raise ConfigError(f"{path} is empty; give pin, weights or shadow, or delete it to serve the newest version")
    try:
        return read_toml(path, Policy)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def plans(policy: Policy, present: Collection[str]) -> list[dict[str, float]]:
    """What to try, best first. A plan gives each of its versions a share of the traffic."""
    if policy.pin is not None:
        return [{str(policy.pin): 1.0}]
    if policy.weights is not None:
        return [{version: weight / sum(policy.weights.values()) for version, weight in policy.weights.items()}]
    newest_first = sorted(present, key=_age, reverse=True)
    return [{version: 1.0} for version in newest_first if version != policy.shadow_version]


def settled(wanted: dict[str, float], loaded: Collection[str], serving: dict[str, float]) -> dict[str, float]:
    """What serves next. Nothing changes until all that is wanted has loaded, unless nothing serves at all."""
    ready = {version: share for version, share in wanted.items() if version in loaded}
    total = sum(ready.values())
    if not total or (serving and len(ready) < len(wanted)):
        return serving
    return {version: share / total for version, share in ready.items()}


def _age(version: str) -> tuple[list[int], str]:
    """By number, so that 10 is newer than 9."""
    return [int(number) for number in re.findall("[0-9]+", version)], version
