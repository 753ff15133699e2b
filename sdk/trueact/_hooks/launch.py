"""Instrumenting a program with no change to its code."""

from trueact._hooks.patching import instrument, uninstrument


class Instrumentor:
    """The entry point that `opentelemetry-instrument` loads."""

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ()

    def instrument(self, **_: object) -> None:
        instrument()

    def uninstrument(self, **_: object) -> None:
        uninstrument()
