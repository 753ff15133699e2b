"""A span that is current for a while and may be left, and ended, from anywhere."""

import time
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, StatusCode

from trueact._telemetry import names
from trueact._telemetry.export import tracer
from trueact._telemetry.logs import quietly

Attributes = dict[str, Any]


class Scope:
    span: Span | None = None
    _is_borrowed = False
    _contexts: tuple[context.Context, context.Context] | None = None
    _began = 0.0

    def _open(self, name: str, attributes: Attributes, borrow: Span | None = None) -> None:
        found = tracer()
        if borrow is not None:
            self.span, self._is_borrowed = borrow, True
            known = getattr(borrow, "attributes", None) or {}
            self._set({key: value for key, value in attributes.items() if key not in known})
        elif found is not None:
            self.span = found.start_span(name, attributes=_present(attributes))
            self._contexts = context.get_current(), trace.set_span_in_context(self.span)
            context.attach(self._contexts[1])

    @quietly
    def leave(self) -> None:
        # `detach` logs an error when a generator is closed from another task. This cannot.
        if self._contexts is not None and context.get_current() is self._contexts[1]:
            context.attach(self._contexts[0])

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _is_recording(self) -> bool:
        return self.span is not None and self.span.is_recording()

    def _set(self, attributes: Attributes) -> None:
        if self.span is not None and self.span.is_recording():
            self.span.set_attributes(_present(attributes))

    def _event(self, name: str, attributes: Attributes) -> None:
        if self.span is not None and self.span.is_recording():
            self.span.add_event(name, _present(attributes))

    def _close(self, error: str | None, ended_at: int | None = None) -> None:
        if self.span is None:
            return
        if error is not None and self.span.is_recording():
            # Only the type: an exception's message and stack may hold secrets.
            self.span.set_attribute(names.ERROR_TYPE, error)
            self.span.set_status(StatusCode.ERROR, error)
        if not self._is_borrowed:
            self.span.end(ended_at)


def _present(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}
