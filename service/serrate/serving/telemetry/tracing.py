"""Whether to trace, as the standard `OTEL_*` variables say. Unless they say so, OpenTelemetry is never imported."""

import logging
import os
import re
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from serrate.errors import ConfigError

if TYPE_CHECKING:
    from serrate.serving.telemetry.spans import Tracer

log = logging.getLogger(__name__)

_OTLP_MODULES = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-|$)")


def check_tracing() -> None:
    """Says why tracing is off although it was asked for. That stops no server, since a cluster may ask it of all."""
    try:
        _exporters()
    except ConfigError as error:
        log.error("tracing is off: %s", error)


def start_tracing() -> "Tracer | None":
    try:
        if exporters := _exporters():
            from serrate.serving.telemetry.spans import Tracer

            return Tracer(exporters)
    except ConfigError:
        pass  # `check_tracing` has said it, once for all processes
    except Exception as error:
        log.error("tracing is off, as OpenTelemetry can't start; check the OTEL_* variables: %r", error)
    return None


def trace_id_in(headers: dict[bytes, bytes]) -> str | None:
    """The caller's, which the log shows even where tracing is off."""
    found = _TRACEPARENT.match(headers.get(b"traceparent", b"").strip())
    return found[1].decode() if found else None


def _exporters() -> list[tuple[str, str]]:
    """The module and class of each."""
    if _variable("OTEL_SDK_DISABLED") == "true":
        return []
    names = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")
    exporters = [_exporter(name) for name in names.replace(",", " ").split() if name != "none"]
    if not all(_is_installed(module) for module, _ in exporters):
        raise ConfigError("it needs OpenTelemetry: in serrate's folder, run pip install '.[otel]'")
    return exporters


def _exporter(name: str) -> tuple[str, str]:
    if name == "console":
        return "opentelemetry.sdk.trace.export", "ConsoleSpanExporter"
    if name != "otlp":
        raise ConfigError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {name!r}")
    if not _otlp("ENDPOINT"):
        raise ConfigError("set OTEL_EXPORTER_OTLP_ENDPOINT to the collector's URL; there is no default")
    if (protocol := _otlp("PROTOCOL") or "http/protobuf") not in _OTLP_MODULES:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_OTLP_MODULES)}, not {protocol!r}")
    return _OTLP_MODULES[protocol], "OTLPSpanExporter"


def _otlp(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _is_installed(module: str) -> bool:
    with suppress(ImportError):
        return find_spec(module) is not None
    return False
