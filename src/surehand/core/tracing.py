"""OpenTelemetry spans for requests, if the standard OTEL_* variables ask for them.

Only the process that accepts a request exports spans. The engine records plain times, which become
child spans when the request ends. The provider is private, so the global one stays the user's.
"""

from __future__ import annotations

import atexit
import functools
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from surehand.core.errors import RequestError, SetupError, quote, suggest, summarize
from surehand.core.logs import logger

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

    from surehand.core.telemetry import RequestStats

_FLUSH_SECONDS = 3
_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
# These log a warning for each malformed header, and quote it.
_HEADER_PARSERS = ("trace.span", "trace.propagation", "baggage")
_SETTING_UP = threading.Lock()


class RequestTrace:
    """The open span of a request that is sampled."""

    def __init__(self, tracer: Tracer, span: Any, verb: str) -> None:
        self._tracer = tracer
        self._span = span
        self._verb = verb

    @property
    def id(self) -> str:
        return f"{self._span.get_span_context().trace_id:032x}"

    def begin_call(self) -> RequestTrace | None:
        from opentelemetry.trace import set_span_in_context

        span = self._tracer.start_span("call", set_span_in_context(self._span))
        return RequestTrace(self._tracer, span, "call") if span.is_recording() else None

    def end(self, stats: RequestStats, model: str, error: RequestError | None) -> None:
        """An error's message is left out, because it may quote the input."""
        from opentelemetry.trace import StatusCode, set_span_in_context

        span, now = self._span, time.monotonic()
        parent = set_span_in_context(span)

        def nanoseconds(moment: float) -> int:
            return int(span.start_time) + max(0, int((moment - stats.arrival) * 1e9))

        def add_child(name: str, start: float, end: float, error_code: str, **counts: int) -> None:
            attributes = {f"surehand.{key}": count for key, count in counts.items()}
            child = self._tracer.start_span(
                name, parent, attributes=attributes, start_time=nanoseconds(start)
            )
            if error_code:
                child.set_attribute("error.type", error_code)
                child.set_status(StatusCode.ERROR)
            child.end(nanoseconds(end))

        if stats.items:
            add_child("queue", stats.arrival, stats.started or now, "")
        for name, start, end, items, error_code in stats.spans or ():
            counts = {"chunk_size" if name == "predict" else "items": items}
            add_child(name, start, end, error_code, **counts)
        span.update_name(f"{self._verb} {model}".strip())
        span.set_attributes(
            {
                "surehand.model": model,
                "surehand.request_id": stats.id,
                "surehand.items": stats.items,
                "surehand.code": error.code if error else "ok",
            }
        )
        if error and error.status >= 500:  # By convention, a 4xx is no error of the server's.
            span.set_attribute("error.type", error.code)
            span.set_status(StatusCode.ERROR)
        span.end(nanoseconds(now))


def begin_trace(headers: Mapping[str, str]) -> RequestTrace | None:
    """Start a request's span, as a child of the caller's. Return None if it is not sampled."""
    tracer = set_up_tracing()
    if not tracer:
        return None
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind

    span = tracer.start_span("request", extract(headers), SpanKind.SERVER)
    return RequestTrace(tracer, span, "request") if span.is_recording() else None


@functools.cache
def set_up_tracing() -> Tracer | None:
    """Return this process's tracer, or None if tracing is off."""
    with _SETTING_UP:  # On a host with threads, the first requests may come together.
        return _make_tracer()


@functools.cache
def _make_tracer() -> Tracer | None:
    """A fault only gets a warning, since a platform may set the variables for all its programs."""
    if not _exporter_names():
        return None
    try:
        return _make_provider().get_tracer("surehand")
    except ImportError:
        problem = (
            "The OTEL_* variables ask for it, but OpenTelemetry is not installed: run `pip install "
            'opentelemetry-sdk opentelemetry-exporter-otlp`, or install surehand\'s "otel" extra.'
        )
    except SetupError as error:
        problem = str(error)
    except Exception as error:
        problem = f"Check the OTEL_* variables. {summarize(error)}"
    logger.warning("Tracing is off. %s", problem)
    return None


# An exporter's connection does not survive a fork.
os.register_at_fork(after_in_child=set_up_tracing.cache_clear)
os.register_at_fork(after_in_child=_make_tracer.cache_clear)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _otlp_variable(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _exporter_names() -> set[str]:
    if _variable("SDK_DISABLED") == "true":
        return set()
    names = _variable("TRACES_EXPORTER") or ("otlp" if _otlp_variable("ENDPOINT") else "")
    return {name.strip() for name in names.split(",")} - {"", "none"}


def _make_provider() -> TracerProvider:
    import opentelemetry.propagate  # noqa: F401  # Importing it checks OTEL_PROPAGATORS.
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class SystemIds(RandomIdGenerator):
        """The SDK draws from `random`, which a handler may give the same seed in every worker."""

        def generate_span_id(self) -> int:
            return secrets.randbits(64) or 1

        def generate_trace_id(self) -> int:
            return secrets.randbits(128) or 1

    provider = TracerProvider(id_generator=SystemIds(), shutdown_on_exit=False)
    for exporter in list(_exporters()):
        provider.add_span_processor(BatchSpanProcessor(exporter))
    for name in _HEADER_PARSERS:
        logging.getLogger(f"opentelemetry.{name}").setLevel(logging.ERROR)
    _flush_at_exit(provider)
    return provider


def _exporters() -> Iterator[Any]:
    """The SDK's own code for this is private, and would set the global provider."""
    from importlib.metadata import distributions

    installed = {
        entry.name: entry
        for package in distributions()
        for entry in package.entry_points
        if entry.group == "opentelemetry_traces_exporter"
    }
    for name in _exporter_names():
        if name == "otlp":
            protocol = _otlp_variable("PROTOCOL") or "grpc"
            if protocol not in _OTLP_EXPORTERS:
                raise SetupError(
                    "OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, "
                    f"not {quote(protocol)}."
                )
            name = _OTLP_EXPORTERS[protocol]
            if name not in installed:
                raise ImportError(name)
        if name not in installed:
            raise SetupError(
                f"OTEL_TRACES_EXPORTER names {quote(name)}, which is not installed. "
                f"{suggest(name, installed)}"
            )
        yield installed[name].load()()


def _flush_at_exit(provider: TracerProvider) -> None:
    """The SDK's own hook would wait up to 30 seconds for a receiver that is down."""
    exiting = threading.Event()

    def shut_down() -> None:
        exiting.wait()
        provider.shutdown()

    def flush() -> None:
        exiting.set()
        thread.join(_FLUSH_SECONDS)

    # It starts now, because Python 3.12 starts no thread while it exits.
    thread = threading.Thread(target=shut_down, name="flush spans", daemon=True)
    thread.start()
    atexit.register(flush)
