"""Log lines, as text for people or as JSON. They never hold a request's feature values."""

import json
import logging
import sys
from datetime import UTC, datetime

from serrate.config import LogFormat


def configure_logs(kind: LogFormat, process: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json(process) if kind is LogFormat.JSON else _Text(process))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("serrate").setLevel(logging.INFO)


def printable(text: str) -> str:
    """Names come from archives and callers, and must not reach a terminal as its control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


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
