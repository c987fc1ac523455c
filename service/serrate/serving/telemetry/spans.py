"""A request as OpenTelemetry spans. They are made when it ends, from the times that the metrics take anyway."""

import threading
from collections.abc import Mapping
from importlib import import_module
from time import time_ns
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from serrate import __version__
from serrate.serving.telemetry.metrics import Stages

FLUSH_SECONDS = 2.0
_W3C = TraceContextTextMapPropagator()


class Tracer:
    """Spans leave on a thread of their own, through a bounded queue, so no request waits for the collector."""

    def __init__(self, exporters: list[tuple[str, str]]) -> None:
        """Each exporter is a module and a class, which reads its own variables."""
        defaults = {SERVICE_NAME: "serrate", SERVICE_VERSION: __version__}
        resource = Resource.create(defaults | dict(OTELResourceDetector().detect().attributes))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for module, name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(getattr(import_module(module), name)()))
        self._tracer = self._provider.get_tracer("serrate", __version__)

    def record(
        self, headers: dict[bytes, bytes], facts: Mapping[str, Any], seconds: float, stages: Stages | None
    ) -> str:
        """A request that took `seconds` has just ended. `facts` are its fields in the log. Returns its trace id."""
        end = time_ns()
        start = end - int(seconds * 1e9)
        carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in _W3C.fields}
        span = self._tracer.start_span("predict", _W3C.extract(carrier, Context()), SpanKind.SERVER, start_time=start)
        if span.is_recording():
            span.set_attributes({f"serrate.{name}": fact for name, fact in facts.items() if fact is not None})
            if facts["status"] >= 500:
                span.set_status(StatusCode.ERROR, facts["code"])
            # Only their lengths are known. They lie end to end, and what comes before them is mostly the upload.
            parent, until = set_span_in_context(span, Context()), end
            for name, length in reversed(stages._asdict().items()) if stages else ():
                since = max(start, until - int(length * 1e9))
                self._tracer.start_span(name, parent, start_time=since).end(until)
                until = since
        span.end(end)
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Send the last spans. OpenTelemetry itself would wait half a minute for a dead collector."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
