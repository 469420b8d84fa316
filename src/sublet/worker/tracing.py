"""OpenTelemetry traces. FastAPI makes a gateway's spans, and this makes the workers'.

With no endpoint set, nothing of OpenTelemetry is imported here, and no command names a parent.
"""

import atexit
import os
import threading
from typing import TYPE_CHECKING

from sublet.errors import InvalidInput
from sublet.protocol.events import (
    Embedded,
    Finish,
    Generated,
    Outcome,
    RequestEvent,
    Start,
    is_last,
)
from sublet.protocol.requests import Add, Command, Input, Offer, decode_input

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span

PROTOCOL = "http/protobuf"
FLUSH_S = 2.0

_provider: "TracerProvider | None" = None
_is_ending, _is_flushed = threading.Event(), threading.Event()


def start(role: str) -> None:
    """Export this process's spans, if the standard variables say where to."""
    global _provider
    is_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_off or os.environ.get("OTEL_TRACES_EXPORTER") == "none" or not _option("ENDPOINT"):
        return
    if _option("PROTOCOL") not in (None, PROTOCOL):
        raise InvalidInput(f"Traces are sent as {PROTOCOL}. Set the OTLP protocol to that.")
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME") or f"sublet-{role}"
    resource = Resource.create({"service.name": name})
    _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(_provider)
    # The SDK's flush ignores its timeout, and no thread can be started during an exit.
    threading.Thread(target=_flush_at_the_end, args=(_provider,), daemon=True).start()
    atexit.register(flush)


def flush() -> None:
    """At the process's end. A gateway calls it itself, as uvicorn ends that by a signal."""
    if _provider and not _is_ending.is_set():
        _is_ending.set()
        _is_flushed.wait(FLUSH_S)


def name_request(id: str) -> None:
    """The route stands for the URL, where a caller may have put a key."""
    if _provider:
        from opentelemetry import trace

        trace.get_current_span().set_attributes(
            {"sublet.request_id": id, "url.path": "REDACTED", "url.query": "REDACTED"}
        )


def parent() -> str | None:
    """The current span as a `traceparent`, if it is being recorded."""
    if not _provider:
        return None
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    if trace.get_current_span().is_recording():
        TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


class Spans:
    """Those of one session: one for each offer of a choice. The step loop has no part in them."""

    def __init__(self) -> None:
        self._open: dict[str, Span] = {}

    def begin(self, commands: list[Command]) -> None:
        for command in commands if _provider else ():
            if isinstance(command, Add) and command.trace_parent:
                input = decode_input(command.input)
                for offer in command.offers:
                    self._open[offer.id] = _begin(input, offer, command.trace_parent)

    def follow(self, events: list[RequestEvent]) -> None:
        for event in events if self._open else ():
            if event.id not in self._open:
                continue
            if isinstance(event, Generated | Embedded) and event.start:
                _note_start(self._open[event.id], event.start)
            if is_last(event):
                _end(self._open.pop(event.id), event.finish if isinstance(event, Outcome) else None)

    def close(self) -> None:
        while self._open:
            _, span = self._open.popitem()
            span.set_attribute("sublet.outcome", "disconnected")
            span.end()


def _flush_at_the_end(provider: "TracerProvider") -> None:
    _is_ending.wait()
    provider.force_flush()
    _is_flushed.set()


def _option(name: str) -> str | None:
    specific, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return os.environ.get(specific) or os.environ.get(general) or None


def _begin(input: Input, offer: Offer, trace_parent: str) -> "Span":
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract({"traceparent": trace_parent})
    attributes: dict[str, str | int | float] = {
        "sublet.request_id": offer.id.partition(".")[0],
        "sublet.choice": offer.choice,
        "sublet.worker": os.environ.get("SUBLET_WORKER_NAME", ""),
        "sublet.tenant_id": input.tenant.id,
        "sublet.tier": input.tier,
        "sublet.waited_ms": round(1000 * offer.waited_s, 2),
        "sublet.resumed_tokens": len(offer.generated),
    }
    kind = trace.SpanKind.SERVER
    return trace.get_tracer("sublet").start_span("generate", context, kind, attributes)


def _note_start(span: "Span", start: Start) -> None:
    for name in start.__struct_fields__:
        span.set_attribute(f"sublet.{name}", getattr(start, name))
    span.add_event("first token")


def _end(span: "Span", finish: Finish | None) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("sublet.outcome", finish.reason if finish else "declined")
    if finish:
        for name in ("input_tokens", "cached_tokens", "output_tokens", "slo_met"):
            span.set_attribute(f"sublet.{name}", getattr(finish, name))
    if finish and finish.failure:  # its message may quote the request
        span.set_attribute("error.type", finish.failure.code)
        span.set_status(StatusCode.ERROR)
    span.end()
