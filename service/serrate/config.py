"""Every setting, declared once. Its flag, its `SERRATE_*` variable and its help text follow from here."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from serrate.errors import ConfigError
from serrate.rules import OutOfRange


def setting(default: Any, help: str, *, least: float | None = None, most: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def variable_of(name: str) -> str:
    return "SERRATE_" + name.rstrip("_").upper()


@dataclass(frozen=True)
class Settings:
    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    port: int = setting(8000, "The port to listen on; 0 picks a free one.", least=0, most=65535)
    device: str = setting("auto", "Where the model runs: auto, cpu, cuda or cuda:N.")
    threads: int | None = setting(
        None, "Threads that one batch may use. By default, all usable cores but one.", least=1
    )
    cache_dir: Path | None = setting(None, "Where laid-out tables are kept. By default the user's cache.")  # noqa: RUF009
    import_: tuple[str, ...] = setting((), "A module that registers operators which the model uses. Repeatable.")
    out_of_range: OutOfRange = setting(  # noqa: RUF009
        OutOfRange.REJECT, "What an id outside its table gets, unless the model's config file says; fallback is id 0."
    )

    max_body_bytes: int = setting(64 * 2**20, "The largest request body, before and after gunzip.", least=1)
    max_rows: int = setting(100_000, "The most rows in a request.", least=1)
    max_ids: int = setting(32_000_000, "The most ids that a request may have looked up.", least=1)
    max_depth: int = setting(32, "The deepest nesting in a request body.", least=8, most=200)
    stall_seconds: float = setting(10.0, "How long a caller may stall in sending or in reading.", least=0.1)
    max_queue: int = setting(4096, "The most requests that may wait for a model; more get 429.", least=1)

    batch_rows: int = setting(512, "A batch ends at this many rows.", least=1)
    batch_ids: int = setting(262_144, "A batch ends at this many ids.", least=1)
    inline_ms: float = setting(
        5.0, "A batch expected to be quicker than this runs on the event loop, which saves a thread hop.", least=0
    )
    drain_seconds: int = setting(25, "How long accepted requests may take to finish after SIGTERM.", least=1)

    def __post_init__(self) -> None:
        if self.out_of_range not in list(OutOfRange):
            raise ConfigError(f"out_of_range must be one of {', '.join(OutOfRange)}, not {self.out_of_range!r}")
        object.__setattr__(self, "out_of_range", OutOfRange(self.out_of_range))  # Python callers give a string
        for declared in fields(self):
            value, least, most = getattr(self, declared.name), declared.metadata["least"], declared.metadata["most"]
            if value is None or least is None:
                continue
            if not (least <= value and (most is None or value <= most)):
                allowed = f"at least {least}" if most is None else f"{least} to {most}"
                names = f"{flag_of(declared.name)} ({variable_of(declared.name)})"
                raise ConfigError(f"{names} must be {allowed}, not {value}")
