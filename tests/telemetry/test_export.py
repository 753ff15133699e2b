"""Export and logs, in new interpreters: both depend on state that is global to a process."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import trueact
from tests.support.bank import Bank
from tests.support.telemetry import run_fresh, run_script, spans_in, start_script

pytest_plugins = ["tests.support.telemetry"]

TOOL = """
    import trueact

    @trueact.verified
    def charge(order):
        return order
"""
ONE_RUN = """
    with trueact.run():
        charge("a")
"""
PROVIDER = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
"""
NAMES = ["execute_tool charge", "invoke_agent"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new folder" / "spans.jsonl"


class TestSpanFile:
    def test_processes_share_it_with_no_provider(self, file):
        work = """
            with trueact.run():
                for n in range(30):
                    charge(str(n) * 5000)
        """
        content = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"}
        processes = [start_script(TOOL, work, TRUEACT_SPANS=file, **content) for _ in range(2)]
        assert [each.communicate(timeout=120) for each in processes] == [("", "")] * 2
        spans = spans_in(file)
        assert len({span["context"]["span_id"] for span in spans}) == len(spans) == 62
        assert {span["attributes"]["trueact.outcome"] for span in spans} == {"success"}
        assert file.stat().st_mode & 0o077 == 0

    def test_beside_the_applications_provider(self, flavour, telemetry, file, monkeypatch):
        monkeypatch.setenv("TRUEACT_SPANS", str(file))
        with telemetry.tracer.start_as_current_span("request"):
            Bank().tool(flavour)("a")
        assert spans_in(file) == [json.loads(telemetry.span().to_json())]

    def test_a_provider_keeps_the_processor_that_it_came_with(self, telemetry, file, monkeypatch):
        class Replacing(TracerProvider):
            def add_span_processor(self, span_processor):
                replaced.append(span_processor)

        replaced, telemetry.provider = [], Replacing(shutdown_on_exit=False)
        monkeypatch.setenv("TRUEACT_SPANS", str(file))
        with trueact.run():
            pass
        assert (len(spans_in(file)), replaced) == (1, [])

    def test_has_calls_inside_the_span_of_a_private_provider(self, flavour, file, monkeypatch):
        monkeypatch.setenv("TRUEACT_SPANS", str(file))
        tracer = TracerProvider(shutdown_on_exit=False).get_tracer("framework")
        with tracer.start_as_current_span("execute_tool charge"):
            Bank().tool(flavour)("a")
        assert len(spans_in(file)) == 1

    def test_an_unwritable_path_warns_once(self, flavour, tmp_path, monkeypatch, caplog):
        monkeypatch.setenv("TRUEACT_SPANS", str(tmp_path))
        charge = Bank().tool(flavour, key="order")
        assert [charge("a"), charge("b")] == ["receipt-1", "receipt-2"]
        assert caplog.text.count("Cannot write TRUEACT_SPANS") == 1

    def test_a_provider_set_after_the_first_call_wins(self, file):
        report = """
            assert trace.get_tracer_provider() is provider
            print([span.name for span in exporter.get_finished_spans()])
        """
        output = run_script(TOOL, ONE_RUN, PROVIDER, ONE_RUN, report, TRUEACT_SPANS=file)
        assert output == (f"{NAMES}\n", "")
        assert [span["name"] for span in spans_in(file)] == NAMES * 2


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.metrics = [], []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [s for scope in resource.scope_spans for s in scope.spans]
        elif self.path == "/v1/metrics":
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.server.metrics += [
                    m for scope in resource.scope_metrics for m in scope.metrics
                ]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def outcome_of(span):
    return next(a.value.string_value for a in span.attributes if a.key == "trueact.outcome")


class TestOtlp:
    def test_a_short_script(self, receiver):
        assert run_fresh(TOOL, ONE_RUN) == ("", "")
        call, run = receiver.spans
        assert ([call.name, run.name], outcome_of(call)) == (NAMES, "success")
        assert call.parent_span_id == run.span_id
        assert {metric.name for metric in receiver.metrics} == {
            "gen_ai.execute_tool.duration",
            "gen_ai.invoke_agent.duration",
            "trueact.call.attempts",
            "trueact.calls.pending",
            "trueact.calls.pending.age",
            "trueact.calls.unresolved",
            "trueact.calls.unresolved.age",
        }

    def test_a_short_script_in_observe_mode(self, receiver):
        script = """
            import trueact
            with trueact.run():
                trueact.verified(postcondition=lambda: False, settle=0.3)(lambda: "OK")()
        """
        run_script(script, TRUEACT_MODE="observe", OTEL_METRICS_EXPORTER="none")
        assert [outcome_of(span) for span in receiver.spans] == ["silent", "silent"]
        assert receiver.metrics == []

    def test_the_applications_provider_alone_decides_where_spans_go(self, receiver):
        run_script(PROVIDER, TOOL, ONE_RUN, "assert len(exporter.get_finished_spans()) == 2")
        assert receiver.spans == []

    @pytest.mark.parametrize(
        ("set_up", "exporter", "said"),
        [
            ("trace.set_tracer_provider(trace.NoOpTracerProvider())", "otlp", ""),
            ("", "NONE", ""),
            ("", " Console", "execute_tool charge"),
            ("", "zipkin", "set a global provider"),
        ],
    )
    def test_nothing_is_sent_against_the_applications_word(self, receiver, set_up, exporter, said):
        scripts = "from opentelemetry import trace", set_up, TOOL, ONE_RUN
        out, err = run_script(*scripts, OTEL_TRACES_EXPORTER=exporter)
        assert (receiver.spans, out, said in err, bool(err)) == ([], "", True, bool(said))

    def test_a_missing_extra_is_named_once(self, receiver, file):
        uninstall = "import sys; sys.modules['opentelemetry.exporter.otlp.proto.http'] = None"
        _, err = run_fresh(uninstall, TOOL, ONE_RUN, ONE_RUN, TRUEACT_SPANS=file)
        assert err.count("trueact[otlp]") == 1
        assert (len(spans_in(file)), receiver.spans) == (4, [])

    def test_an_exporter_that_cannot_start_is_named(self, receiver, file):
        fatal = {  # The first to newer exporters, the second to older ones.
            "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "not-installed",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "unknown",
        }
        _, err = run_script(TOOL, ONE_RUN, TRUEACT_SPANS=file, **fatal)
        assert "Check OTEL_EXPORTER_OTLP_*" in err
        assert len(spans_in(file)) == 2


class TestLogs:
    JSON = "processors=[structlog.processors.JSONRenderer()]"
    BYTES = "processors=[lambda _, __, event: repr(event).encode()]"
    STDLIB = "logger_factory=structlog.stdlib.LoggerFactory()"
    WARN = 'charge("outside a run")'

    @pytest.mark.parametrize(
        "set_up",
        [
            "",
            "structlog.configure()",
            "sys.stdout = io.TextIOWrapper(sys.stdout.buffer); structlog.configure()",
            f"structlog.configure({JSON}, logger_factory=structlog.WriteLoggerFactory())",
            "structlog.configure(logger_factory=structlog.PrintLoggerFactory(open(1, 'w')))",
            f"structlog.configure({BYTES}, logger_factory=structlog.BytesLoggerFactory())",
            f"logging.basicConfig(); structlog.configure({STDLIB})",
        ],
        ids=["unconfigured", "default", "rewrapped", "write", "reopened", "bytes", "stdlib"],
    )
    def test_never_on_standard_output(self, set_up):
        unchanged = "assert configuration == (structlog.is_configured(), structlog.get_config())"
        remember = "configuration = structlog.is_configured(), structlog.get_config()"
        imports = "import io, logging, structlog, sys"
        run = run_script if set_up else run_fresh  # The import must not configure it either.
        out, err = run(imports, set_up, remember, TOOL, self.WARN, self.WARN, unchanged)
        assert (out, err.count("trueact.no_run")) == ("", 1)

    def test_the_applications_processors_level_and_file_are_used(self, tmp_path):
        set_up = f"""
            import structlog
            from structlog.contextvars import merge_contextvars
            structlog.configure(
                processors=[merge_contextvars, structlog.processors.JSONRenderer()],
                wrapper_class=structlog.make_filtering_bound_logger(30),
                logger_factory=structlog.WriteLoggerFactory(open({str(tmp_path / "log")!r}, "w")),
            )
            structlog.contextvars.bind_contextvars(request="r1")
        """
        assert run_script(set_up, TOOL, self.WARN) == ("", "")
        (event,) = spans_in(tmp_path / "log")
        assert (event["event"], event["request"]) == ("trueact.no_run", "r1")

    def test_levels(self, flavour, telemetry, run):
        charge = Bank("ok", ValueError(), "lost_reply").tool(flavour)
        charge("a")
        for order in "bc":
            with pytest.raises((ValueError, trueact.InDoubt)):
                charge(order)
        calls = telemetry.events("trueact.call")
        assert [event["log_level"] for event in calls] == ["debug", "info", "warning"]
        assert [event["reference"] for event in calls] == [call.reference for call in run.calls]
