"""Spans, metrics and log events in memory.

For the `telemetry` fixture, put `pytest_plugins = ["tests.support.telemetry"]` in a test module.

PYTEST_DONT_REWRITE
"""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import structlog
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from structlog.testing import LogCapture

from tests.support.flavours import eventually
from tests.support.python import python

ROOT = Path(__file__).parents[2]


class Telemetry:
    def __init__(self, logs):
        self.logs = logs
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.tracer = self.provider.get_tracer("application")
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def spans(self, prefix=""):
        """The finished spans whose names start with `prefix`, in the order that they ended."""
        return [
            each for each in self._exporter.get_finished_spans() if each.name.startswith(prefix)
        ]

    def span(self, prefix="execute_tool"):
        """The only such span, once it has ended."""
        eventually(lambda: self.spans(prefix))
        (only,) = self.spans(prefix)
        return only

    def points(self, name):
        data = self._reader.get_metrics_data()
        return [
            point
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        ]

    def events(self, name):
        return [each for each in self.logs if each["event"] == name]

    def text(self):
        """Everything that was recorded, for tests of what must stay out."""
        spans = [each.to_json() for each in self.spans()]
        return "\n".join([*spans, repr(self._reader.get_metrics_data()), repr(self.logs)])


@pytest.fixture
def telemetry(monkeypatch):
    # A global provider can be set only once, so the look-up is replaced instead.
    capture, earlier = LogCapture(), structlog.is_configured() and structlog.get_config()
    recorded = Telemetry(capture.entries)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: recorded.provider)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: recorded.meter_provider)
    structlog.configure(processors=[capture])
    yield recorded
    structlog.reset_defaults()
    if earlier:
        structlog.configure(**earlier)


def start_script(*parts, **variables):
    """Start a new interpreter on `parts`, with `variables` added to its environment."""
    return subprocess.Popen(
        [sys.executable, "-c", _joined(parts)],
        env=_environment(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(*parts, status=0, **variables):
    """The standard output and error of a script that must end with `status`. See `python`."""
    done = python("-c", _joined(parts), env=_environment(variables))
    assert done.returncode == status, done.stderr
    return done.stdout, done.stderr


def run_fresh(*parts, **variables):
    """Like `run_script`, in an interpreter that has imported nothing yet."""
    with start_script(*parts, **variables) as process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err


def _joined(parts):
    return "\n".join(map(textwrap.dedent, parts))


def _environment(variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()}


def spans_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
