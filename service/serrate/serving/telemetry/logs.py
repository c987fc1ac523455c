"""Log lines, as text for people or as JSON. They never hold a request's feature values."""

import json
import logging
import math
import sys
from datetime import UTC, datetime

from serrate.core.settings import LogFormat

SELDOM = {"seldom": True}
"""As a record's `extra`, for what may happen thousands of times a second."""
SELDOM_SECONDS = 10.0


def configure_logs(kind: LogFormat, process: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json(process) if kind is LogFormat.JSON else _Text(process))
    handler.addFilter(_Seldom())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("serrate").setLevel(logging.INFO)


def printable(text: str) -> str:
    """Names come from archives and callers, and must not reach a terminal as its control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _Seldom(logging.Filter):
    """Limits the rate of each line that is marked `SELDOM`, and of OpenTelemetry's, which callers can set off."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not hasattr(record, "seldom") and not record.name.startswith("opentelemetry."):
            return True
        place = record.pathname, record.lineno
        if due := abs(record.created - self._last.get(place, -math.inf)) >= SELDOM_SECONDS:
            self._last[place] = record.created
        return due


class _Text(logging.Formatter):
    """A record's `fields`, given as `extra`, follow its message."""

    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value!r}" for name, value in getattr(record, "fields", {}).items())
        line = printable(f"{self.formatTime(record)} {record.levelname} {self._process}: {record.getMessage()}{fields}")
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _Json(_Text):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
