"""Real frameworks on scripted models, exporting to files."""

import asyncio
import os
from pathlib import Path
from unittest.mock import patch

from google.protobuf.json_format import MessageToJson
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import trueact
from tests.integrations.contract import Use

PROMPT, QUESTION, ANSWER = "Be brief.", "Price tea and cake.", "Tea is 3."
CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
OLD = {"ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN": "1"}
OLD_HIDDEN = {**OLD, "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS": "false"}


def script():
    both = [Use("price", {"item": "tea"}), Use("price", {"item": "cake"})]
    return [both, [Use("price", {"item": "tea"})], ANSWER]


def price(item: str) -> dict:
    """Look up a price."""
    return {"price": 3} if item == "tea" else {"error": "sold out"}


async def adk():
    from google.adk.agents import LlmAgent
    from google.adk.runners import InMemoryRunner

    from tests.integrations.adk.scripted import Scripted

    agent = LlmAgent(
        name="shop", model=Scripted(script=script()), instruction=PROMPT, tools=[price]
    )
    await InMemoryRunner(agent).run_debug(QUESTION, quiet=True)


async def pydantic_ai(**settings):
    from pydantic_ai import Agent, InstrumentationSettings

    from tests.integrations.pydantic_ai.adapter import Script

    agent = Agent(Script(*script()).model, instructions=PROMPT, tools=[price])
    agent.instrument = InstrumentationSettings(
        tracer_provider=trace.get_tracer_provider(), **settings
    )
    await agent.run(QUESTION)


CASES = {
    "adk": (adk, {CONTENT: "SPAN_ONLY"}),
    "adk-logs": (adk, {CONTENT: "EVENT_ONLY"}),
    "adk-old": (adk, OLD),
    "adk-old-logs": (adk, {**OLD_HIDDEN, CONTENT: "true"}),
    "adk-hidden": (adk, {}),
    "adk-old-hidden": (adk, OLD_HIDDEN),
    "pydantic": (pydantic_ai, {}),
    "pydantic-old": (lambda: pydantic_ai(version=2), {}),
    "pydantic-hidden": (lambda: pydantic_ai(include_content=False), {}),
    "adk-trueact": (adk, {CONTENT: "SPAN_ONLY"}),
    "adk-old-trueact": (adk, OLD),
    "pydantic-trueact": (pydantic_ai, {}),
}


def export_cases(folder, monkeypatch):
    from tests.integrations.adk.adapter import renew_tracer

    provider, spans = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    renew_tracer(provider)
    loggers, logs = LoggerProvider(shutdown_on_exit=False), InMemoryLogRecordExporter()
    loggers.add_log_record_processor(SimpleLogRecordProcessor(logs))
    monkeypatch.setattr("google.adk.telemetry.tracing.otel_logger", loggers.get_logger("adk"))
    for name, (agent, variables) in CASES.items():
        if name.endswith("trueact"):
            trueact.instrument()
        with patch.dict(os.environ, variables):
            asyncio.run(agent())
        ended = spans.get_finished_spans()
        exports = [encode_spans(ended[at : at + 3]) for at in range(0, len(ended), 3)]
        exports.append(encode_logs(logs.get_finished_logs()))
        lines = [MessageToJson(export, indent=None) for export in exports if export.ByteSize()]
        Path(folder, f"{name}.jsonl").write_text("\n".join(lines))
        Path(folder, f"{name}.dump.json").write_text("\n".join(span.to_json() for span in ended))
        spans.clear()
        logs.clear()
