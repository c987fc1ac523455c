"""What came of offering one rate."""

import math
import re
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from serrate.cli.replay.connections import Failure, Response
from serrate.serving.telemetry.metrics import Stages

STAGE = re.compile(rb"(%s);dur=(\d+(?:\.\d+)?)" % "|".join(Stages._fields).encode())
RANKS = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
LATE_SECONDS, LATE_SHARE, BUSY_SHARE = 0.002, 0.25, 0.9


class _Error(msgspec.Struct):
    code: str
    error: str


def _doubles() -> "array[float]":
    return array("d")


@dataclass
class Outcome:
    """Times are in seconds, from the start of the run."""

    rate: float
    seconds: float
    late: "array[float]" = field(default_factory=_doubles)
    """For each request that was sent, how long after it was due."""
    due: "array[float]" = field(default_factory=_doubles)
    latencies: "array[float]" = field(default_factory=_doubles)
    """These two have an entry for each request that was scored."""
    failed_due: "array[float]" = field(default_factory=_doubles)
    stage_ms: "defaultdict[bytes, array[float]]" = field(default_factory=lambda: defaultdict(_doubles))
    errors: Counter[str] = field(default_factory=Counter)
    first_messages: dict[str, str] = field(default_factory=dict)
    invalid: int = 0
    """Errors that no lower rate would cure."""
    ended: float = 0.0
    cpu_share: float = 0.0
    held_back: int = 0
    unsent: int = 0

    def add(self, due: float, now: float, end: Response | Failure) -> None:
        self.ended = now
        if isinstance(end, Response) and end.status == 200:
            self.due.append(due)
            self.latencies.append(now - due)
            for stage, milliseconds in STAGE.findall(end.timing):
                self.stage_ms[stage].append(float(milliseconds))
            return
        self.invalid += isinstance(end, Response) and end.status <= 500 and end.status not in (408, 429)
        code, message = _explain(end) if isinstance(end, Response) else end
        self.failed_due.append(due)
        self.errors[code] += 1
        self.first_messages.setdefault(code, message)

    @property
    def in_flight(self) -> int:
        return len(self.late) - len(self.latencies) - len(self.failed_due)

    def holds(self, p99_ms: float) -> bool:
        """Whether 99% of all requests were scored in that time. One that failed was not."""
        in_time = np.count_nonzero(np.array(self.latencies) <= p99_ms / 1000)
        return bool(in_time >= math.ceil(0.99 * (len(self.late) + self.unsent)))

    @property
    def warning(self) -> str | None:
        """Why the figures may say more about this program than about the server."""
        late = float(np.percentile(self.late, 99)) if self.late else 0.0
        latency = float(np.percentile(self.latencies, 99)) if self.latencies else 0.0
        if self.unsent or self.cpu_share > BUSY_SHARE or late > max(LATE_SECONDS, LATE_SHARE * latency):
            unsent = f" and about {self.unsent:,} not at all" if self.unsent else ""
            return (
                f"the generator is the bottleneck: it used {self.cpu_share:.0%} of a core, and sent 1% of requests "
                f"over {late * 1e3:.1f} ms late{unsent}; give it a core of its own, or run several with different seeds"
            )
        if self.held_back:
            return f"the generator held back {self.held_back:,} requests for want of a connection; raise --connections"
        return None

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "rate": self.rate,
            "seconds": self.seconds,
            "sent": len(self.late),
            "scored": len(self.latencies),
            "scored_per_second": round(len(self.latencies) / max(self.seconds, self.ended), 2),
            "latency_ms": _percentiles(self.latencies, 1e3),
            "errors": {code: {"count": n, "first": self.first_messages[code]} for code, n in self.errors.most_common()},
            "stages_ms": {stage.decode(): _percentiles(times, 1) for stage, times in self.stage_ms.items()},
            "generator": {"late_ms": _percentiles(self.late, 1e3), "cpu_share": round(self.cpu_share, 3)},
            "warning": self.warning,
        }


def _percentiles(samples: "array[float]", scale: float) -> dict[str, float] | None:
    if not samples:
        return None
    found = [np.mean(samples), *np.percentile(samples, list(RANKS.values()))]
    return {name: round(float(value) * scale, 3) for name, value in zip(("mean", *RANKS), found, strict=True)}


def _explain(reply: Response) -> Failure:
    try:
        error = msgspec.json.decode(reply.body, type=_Error)
    except (msgspec.DecodeError, UnicodeError):  # a proxy's, perhaps
        return Failure(f"http_{reply.status}", reply.body[:200].decode(errors="replace"))
    return Failure(error.code[:40], error.error[:200])
