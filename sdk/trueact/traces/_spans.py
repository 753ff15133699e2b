"""Trueact's own span files, as `TRUEACT_SPANS` writes them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, cast, get_args

from trueact._call import Outcome
from trueact._telemetry import names
from trueact.models._reply import ToolCall
from trueact.models._strict_json import parse
from trueact.models._wire._json import as_text, at, mapping, objects, string
from trueact.traces._importer import BadRecord, Importer
from trueact.traces._model import Message, Step, ToolSchema, Trace

_MAX_NUMBER = 1e15


@dataclass(frozen=True, slots=True)
class _Call:
    id: str
    parent: str
    step: Step
    message: Message
    description: str


class Spans(Importer):
    """A run's span ends after its calls', so only the runs that are open take memory."""

    def __init__(self) -> None:
        self._open: dict[str, list[_Call]] = {}

    def recognises(self, record: dict[str, Any]) -> bool:
        return "context" in record and "attributes" in record

    def add(self, record: dict[str, Any]) -> Iterator[Trace]:
        attributes = record["attributes"]
        if not isinstance(attributes, dict):
            raise BadRecord("is a span with no attributes")
        if not any(key.startswith("trueact.") for key in attributes):
            return  # The application's own, from an exporter that writes them all.
        group = string(attributes.get(names.RUN)) or string(at(record, "context", "trace_id"))
        operation = attributes.get(names.OPERATION) or string(record.get("name")).partition(" ")[0]
        if operation == "invoke_agent":
            yield _trace(group, self._open.pop(group, []), attributes)
        else:
            call = _call(record, attributes, is_tool=operation == "execute_tool")
            self._open.setdefault(group, []).append(call)

    def finish(self) -> Iterator[Trace]:
        for group, calls in self._open.items():
            yield _trace(group, calls, {})


def _trace(group: str, calls: list[_Call], run: dict[str, Any]) -> Trace:
    calls.sort(key=lambda call: (call.step.start, -call.step.seconds))
    tools = [call for call in calls if call.step.kind == "tool"]
    tool_spans = {call.id for call in tools if call.id}
    return Trace(
        messages=tuple(
            replace(call.message, step=replace(call.step, is_nested=call.parent in tool_spans))
            for call in calls
        ),
        id=group or None,
        tools={call.step.name: ToolSchema(call.description) for call in tools},
        model=next((call.step.name for call in calls if call.step.kind == "model"), None),
        outcome=_outcome(run.get(names.OUTCOME)),
        error=string(run.get(names.ERROR_TYPE)) or None,
        faults=_words(run.get(names.CHAOS_FAULTS))
        or tuple(fault for call in calls for fault in call.step.faults),
    )


def _call(span: dict[str, Any], attributes: dict[str, Any], is_tool: bool) -> _Call:
    def text(name: str) -> str:
        return string(attributes.get(name))

    start, attempts = _time(span.get("start_time")), attributes.get(names.ATTEMPTS, 1)
    if not isinstance(attempts, int | float) or not 0 <= attempts < _MAX_NUMBER:
        raise BadRecord(f"is a span whose {names.ATTEMPTS} is not a count")
    step = Step(
        kind="tool" if is_tool else "model",
        name=text(names.TOOL_NAME if is_tool else names.MODEL)
        or string(span.get("name")).partition(" ")[2],
        start=start,
        seconds=max(0.0, _time(span.get("end_time")) - start),
        outcome=_outcome(attributes.get(names.OUTCOME)),
        first_outcome=_outcome(attributes.get(names.FIRST_OUTCOME)),
        effect=text(names.EFFECT) or None,
        error=text(names.ERROR_TYPE) or None,
        attempts=int(attempts),
        replayed=attributes.get(names.REPLAYED) is True,
        key=text(names.KEY) or None,
        protection=_words(attributes.get(names.PROTECTION)),
        faults=_words(attributes.get(names.CHAOS_FAULTS)),
        events=tuple(
            _event(event)
            for event in objects(span.get("events"))
            if string(event.get("name")).startswith("trueact.")  # Others may quote content.
        ),
    )
    if is_tool:
        asked = ToolCall(step.name, text(names.TOOL_ARGUMENTS), text(names.TOOL_CALL_ID) or None)
        failed = step.outcome in ("reported", "aborted")
        message = Message("tool", text(names.TOOL_RESULT), answers=asked, is_error=failed)
    else:
        message = _reply(text("gen_ai.output.messages"))
    span_id, parent = string(at(span, "context", "span_id")), string(span.get("parent_id"))
    return _Call(span_id, parent, step, message, text(names.TOOL_DESCRIPTION))


def _reply(captured: str) -> Message:
    """A framework may have put the reply on the span that Trueact added to."""
    parts: list[dict[str, Any]] = []
    with contextlib.suppress(ValueError, IndexError):
        parts = objects(objects(parse(captured))[0].get("parts"))
    return Message(
        "assistant",
        "".join(string(part.get("content")) for part in parts if part.get("type") == "text"),
        tuple(
            ToolCall(
                string(part.get("name")),
                as_text(part.get("arguments")),
                string(part.get("id")) or None,
            )
            for part in parts
            if part.get("type") == "tool_call"
        ),
    )


def _event(event: dict[str, Any]) -> dict[str, Any]:
    fields = {
        name: value
        for name, value in mapping(event.get("attributes")).items()
        if isinstance(value, str) or (isinstance(value, int | float) and abs(value) < _MAX_NUMBER)
    }
    return fields | {"name": event["name"], "time": _time(event.get("timestamp"))}


def _time(written: object) -> float:
    try:
        moment = datetime.fromisoformat(string(written))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise BadRecord("is a span with a missing or unreadable time") from None


def _outcome(value: object) -> Outcome | None:
    return cast(Outcome, value) if value in get_args(Outcome) else None


def _words(value: object) -> tuple[str, ...]:
    return tuple(filter(None, map(string, value))) if isinstance(value, list) else ()
