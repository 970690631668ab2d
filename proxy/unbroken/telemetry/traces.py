"""OpenTelemetry traces: a span for each request, joined to the caller's, with one for each attempt."""

import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from unbroken import __version__
from unbroken.telemetry.record import AttemptRecord, Observer, Outcome, Record

LAST_EXPORT = 3.0
_OWN_FIELDS = ("dialect", "outcome", "reason", "sealed", "unprotected", "unknown_event")


class Traces(Observer):
    """Spans are made from the finished record, so a running stream pays nothing for them."""

    def __init__(self) -> None:
        ours = Resource.create({"service.name": "unbroken", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # the OTEL_* variables win
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("unbroken", __version__)
        self._parents: dict[str, str] = {}

    def started(self, record: Record, traceparent: str | None) -> None:
        if traceparent:
            self._parents[record.id] = traceparent

    def finished(self, record: Record) -> None:
        caller = TraceContextTextMapPropagator().extract({"traceparent": self._parents.pop(record.id, "")})
        attributes = _present(
            {
                "http.request.method": record.method,
                "http.response.status_code": record.status,
                "gen_ai.request.model": record.model,
                "gen_ai.usage.input_tokens": record.usage.input_tokens if record.usage else None,
                "gen_ai.usage.output_tokens": record.usage.output_tokens if record.usage else None,
                "unbroken.request_id": record.id,
                "unbroken.caller": record.caller,
            }
            | {f"unbroken.{key}": getattr(record, key) for key in _OWN_FIELDS}
        )
        name, start = f"{record.method} /{record.route}", _nanoseconds(record.time)
        span = self._tracer.start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=start)
        for attempt in record.attempts:
            self._attempt(attempt, span, record.time)
        if record.outcome is Outcome.FAILED:
            span.set_status(trace.StatusCode.ERROR, record.reason)
        span.end(_nanoseconds(record.time + record.duration))

    def close(self) -> None:
        """Blocks while the last spans are exported, but a collector that is down cannot hold up the exit."""
        exporting = threading.Thread(target=self._provider.shutdown, daemon=True)
        exporting.start()
        exporting.join(LAST_EXPORT)

    def _attempt(self, attempt: AttemptRecord, request: trace.Span, began: float) -> None:
        fields = ("upstream", "cause", "phase", "code", "bytes", "probe", "continuation", "hedge", "lost")
        attributes = {f"unbroken.{key}": getattr(attempt, key) for key in fields}
        span = self._tracer.start_span(
            "attempt",
            trace.set_span_in_context(request),
            trace.SpanKind.CLIENT,
            _present(attributes | {"http.response.status_code": attempt.status}),
            start_time=_nanoseconds(began + attempt.start),
        )
        if attempt.cause:
            span.set_status(trace.StatusCode.ERROR, attempt.cause)
        span.end(_nanoseconds(began + attempt.start + attempt.age))


def _present(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: str(value) if isinstance(value, str) else value for key, value in attributes.items() if value
    }


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
