import json
from importlib.util import find_spec

import pytest

from tests.support.command import command
from trueact._traces import spans as _spans
from trueact._traces.actions import actions
from trueact._traces.read import read_traces

TEA, CAKE = {"item": "tea"}, {"item": "cake"}
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}


def read(path, *records):
    if records:
        path.write_text("\n".join(map(json.dumps, records)))
    return list(read_traces([path], pytest.fail))


def said(trace):
    return [(message.role, message.text) for message in trace.messages]


def typed(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": [typed(item) for item in value]}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def pairs(attributes):
    return [{"key": key, "value": typed(value)} for key, value in attributes.items()]


def span(number, attributes, parent=99, trace=1, events=(), **fields):
    return {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "startTimeUnixNano": str(number * 10**9),
        "endTimeUnixNano": str(100 * 10**9),
        "attributes": pairs(attributes),
        "events": [{"name": n, "timeUnixNano": "1", "attributes": pairs(a)} for n, a in events],
        **fields,
    }


def export(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def chat(number, shown, reply, **fields):
    def listed(*messages):
        return [{"role": role, "parts": [{"type": "text", "content": t}]} for role, t in messages]

    attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": listed(*shown)}
    attributes["gen_ai.output.messages"] = listed(("assistant", reply)) if reply else []
    return span(number, attributes, **fields)


def tool(number, name="price", more=(), **fields):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return span(number, attributes | dict(more), **fields)


@pytest.mark.filterwarnings("ignore:Instrumentation format versions")
def test_what_real_frameworks_export(tmp_path, monkeypatch):
    if not all(map(find_spec, ("pydantic_ai", "google", "google.adk"))):
        pytest.skip("needs ADK and Pydantic AI")
    from tests.traces.exporting import export_cases

    export_cases(tmp_path, monkeypatch)
    paths = sorted(tmp_path.glob("*.jsonl"))
    assert len(paths) == 12
    for path in paths:
        (trace,) = read(path)
        calls, name = actions(trace), path.stem
        assert [step.kind[0] for step in trace.steps] == list("mttmtm"), name
        assert (trace.outcome is not None) == ("trueact" in name), name
        if "logs" not in name:
            (dumped,) = read(path.with_suffix(".dump.json"))
            assert said(dumped) == said(trace), name
        if "hidden" in name:
            assert [(call.tool, call.arguments) for call in calls] == [("price", None)] * 3, name
            continue
        assert trace.prompt.startswith("Be brief."), name
        assert [(c.arguments, c.succeeded, json.loads(c.result), c.asked_at) for c in calls] == [
            (TEA, True, {"price": 3}, 2),
            (CAKE, False, {"error": "sold out"}, 2),
            (TEA, True, {"price": 3}, 5),
        ], name
        assert said(trace)[1::6] == [("user", "Price tea and cake."), ("assistant", "Tea is 3.")]
        assert len(trace.messages) == 8, name
        assert "logs" in name or trace.tools["price"].parameters["required"] == ["item"], name


def flat(prefix, value):
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flat(f"{prefix}.{key}", item).items()}


def open_inference(number, shown, reply):
    def wrapped(message):
        calls = [{"tool_call": call} for call in message.get("tool_calls", [])]
        return {"message": message | {"tool_calls": calls}}

    offered = {"type": "function", "function": {"name": "price", "parameters": SCHEMA}}
    llm = {"input_messages": [*map(wrapped, shown)], "output_messages": [wrapped(reply)]}
    llm["tools"] = [{"tool": {"json_schema": json.dumps(offered)}}]
    return span(number, {"openinference.span.kind": "LLM", **flat("llm", llm)})


def indexed(number, shown, reply):
    llm = {"type": "chat", "functions": [{"name": "price", "parameters": json.dumps(SCHEMA)}]}
    attributes = flat("gen_ai", {"prompt": shown, "completion": [reply]})
    return span(number, attributes | flat("llm.request", llm))


OFFER = {
    "gen_ai.request.model": "m",
    "gen_ai.tool.definitions": [{"name": "price", "parameters": SCHEMA}],
}


def an_event_each(number, shown, reply):
    events = [(f"gen_ai.{message['role']}.message", message) for message in shown]
    return span(number, OFFER, events=[*events, ("gen_ai.choice", {"message": json.dumps(reply)})])


def two_events(number, shown, reply):
    both = {"prompt": shown, "completion": [reply]}
    events = [(f"gen_ai.content.{k}", {f"gen_ai.{k}": json.dumps(v)}) for k, v in both.items()]
    return span(number, OFFER, events=events)


@pytest.mark.parametrize("has_tool_spans", [True, False])
@pytest.mark.parametrize("write", [open_inference, indexed, an_event_each, two_events])
def test_older_attributes_with_a_reused_id_and_a_repeated_call(tmp_path, write, has_tool_spans):
    call = {"id": "same", "function": {"name": "price", "arguments": json.dumps(TEA)}}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tea?"}]
    spans = []
    for turn in range(6):  # Past ten messages, which do not sort as text.
        messages.append({"role": "assistant", "tool_calls": [call]})
        spans.append(write(2 * turn + 1, messages[:-1], messages[-1]))
        messages.append({"role": "tool", "tool_call_id": "same", "content": str(turn)})
        ran = {"openinference.span.kind": "TOOL", "tool.name": "price", "output.value": str(turn)}
        spans += [span(2 * turn + 2, ran)] * has_tool_spans
    messages.append({"role": "assistant", "content": "It varies."})
    spans.append(write(20, messages[:-1], messages[-1]))
    (trace,) = read(tmp_path / "t.jsonl", *map(export, reversed(spans)))

    assert said(trace) == [(message["role"], message.get("content", "")) for message in messages]
    assert [(a.arguments, a.result) for a in actions(trace)] == [(TEA, str(n)) for n in range(6)]
    assert (trace.prompt, trace.tools["price"].parameters) == ("Be brief.", SCHEMA)


YES, SURE, DONE = ("user", "Yes"), ("assistant", "Sure?"), ("assistant", "Done")


@pytest.mark.parametrize(
    "spans",
    [
        [chat(1, [YES], "Sure?"), chat(2, [YES, SURE, YES], "Done")],
        [chat(1, [YES], "Sure?"), chat(2, [SURE, YES], "Done")],
        [chat(1, [YES], None), chat(2, [YES, SURE, YES], "Done")],
        [chat(2, [YES, SURE, YES], "Done")] * 2,
        [chat(1, [], None), chat(2, [YES, SURE, YES], "Done", parent=1)],
    ],
    ids=["repeated", "trimmed", "reply not captured", "sent twice", "wrapped"],
)
def test_each_message_comes_once(tmp_path, spans):
    (trace,) = read(tmp_path / "t.json", export(*spans))

    assert said(trace) == [YES, SURE, YES, DONE]


def test_a_wrapper_is_the_same_call_and_another_tool_is_a_step(tmp_path):
    ours = {"trueact.outcome": "reported", "trueact.attempts": 2}
    spans = [tool(1), span(2, {}, parent=1), tool(3, more=ours, parent=2), tool(4, "tax", parent=3)]
    (trace,) = read(tmp_path / "t.json", export(*spans))

    steps = [(step.name, step.attempts, step.is_nested) for step in trace.steps]
    assert steps == [("price", 2, False), ("tax", 1, True)]
    assert [action.is_error for action in actions(trace)] == [True, False]


def test_a_wrapper_that_numbers_the_messages_differently(tmp_path):
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in "ab"]
    outer = open_inference(1, [], {"tool_calls": calls[:1]})
    outer["attributes"] += pairs({"llm.output_messages.1.message.tool_calls.0.name": "b"})
    inner = open_inference(2, [], {"tool_calls": calls}) | {"parentSpanId": outer["spanId"]}
    boxed = {"output.value": json.dumps({"type": "tool", "data": {"content": "Error: no"}})}
    (trace,) = read(tmp_path / "t.json", export(outer, inner, tool(3, "a", boxed)))

    assert [(a.tool, a.result) for a in actions(trace)] == [("a", "Error: no"), ("b", "")]


def test_two_runs_in_one_trace(tmp_path):
    run = {"gen_ai.operation.name": "invoke_agent"}
    runs = [span(n, run | {"trueact.run.id": name}) for n, name in enumerate("ab", 1)]
    traces = read(tmp_path / "t.json", export(*runs, tool(3, "x", parent=2), tool(4, parent=1)))

    assert [(trace.id, [*trace.tools]) for trace in traces] == [("a", ["price"]), ("b", ["x"])]


def test_a_long_file_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(_spans, "_ENDED_WINDOW", 2)
    lines = [json.dumps(export(tool(1, parent=None, trace=n))) for n in range(1, 5)]
    (path := tmp_path / "t.jsonl").write_text("\n".join([*lines, "?"]))
    problems = []
    traces = read_traces([path], problems.append)

    assert (next(traces).id, problems) == (f"{1:032x}", [])
    assert len(list(traces)) == 3


def test_a_bad_span_costs_only_itself(tmp_path):
    bad = export(tool(1), tool(2, startTimeUnixNano="soon"), tool(3, status={"code": 2}))
    (path := tmp_path / "t.json").write_text(json.dumps(bad))
    problems = []
    (trace,) = read_traces([path], problems.append)

    assert [step.error for step in trace.steps] == [None, "_OTHER"]
    assert problems == [f"{path}:1: entry 2 is a span with a missing or unreadable time"]


def test_any_value_anywhere_is_read_or_named(tmp_path):
    def changed(value):
        yield from (None, [[]], [{}], {"a": 1}, 10**400, float("nan"), "\ud800", "[{")
        if isinstance(value, dict):
            yield from (value | {k: new} for k, old in value.items() for new in changed(old))
        elif isinstance(value, list):
            yield from ([new] for old in value for new in changed(old))

    parts = [{"type": "tool_call", "name": "x"}, {"function_response": {"name": "x"}}]
    shown = [{"role": "assistant", "parts": parts, "tool_calls": [{"function": {"name": "x"}}]}]
    attributes = OFFER | {"gen_ai.input.messages": shown, "gen_ai.output.messages": shown}
    jaeger = {"spanID": "1", "startTime": 1, "duration": 1, "references": [{"spanID": "1"}]}
    jaeger |= {"tags": [{"key": "gen_ai.tool.name", "value": "x"}], "logs": [{"timestamp": 1}]}
    dump = {"context": {"span_id": 1}, "start_time": 1, "end_time": 2, "attributes": attributes}
    records = [
        export(tool(1, events=[("gen_ai.choice", {})])),
        {"spans": [jaeger]},
        {"spans": [dump]},
    ]
    lines = [json.dumps(new) for record in records for new in changed(record)]
    (path := tmp_path / "t.jsonl").write_text("\n".join(lines))

    assert len(list(read_traces([path], lambda problem: None))) > 100
    assert command("diagnose", path).exit_code == 0


def as_jaeger(number, parent, attributes):
    return {
        "traceID": "a1",
        "spanID": f"{number:016x}",
        "references": [{"refType": "CHILD_OF", "spanID": f"{parent:016x}"}] * bool(parent),
        "startTime": number * 10**6,
        "duration": 5 * 10**5 if parent else 10**7,
        "tags": [{"key": key, "value": value} for key, value in attributes.items()],
    }


def as_any_agent(number, parent, attributes):
    return {
        "context": {"trace_id": 161, "span_id": number},
        "parent": {"span_id": parent or None},
        "start_time": number * 10**9,
        "end_time": (number if parent else 10) * 10**9 + 5,
        "attributes": attributes,
    }


CONTAINERS = {
    "jaeger": (as_jaeger, lambda spans: {"data": [{"traceID": "a1", "spans": spans}]}),
    "tempo": (
        lambda number, parent, attributes: span(number, attributes, parent),
        lambda spans: {"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]},
    ),
    "any-agent": (as_any_agent, lambda spans: {"spans": spans, "final_output": "It is 3."}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_one_run_in_each_container(tmp_path, name):
    def asked(request, answer):
        return {
            "gcp.vertex.agent.llm_request": json.dumps(
                {"config": {"system_instruction": "Be brief."}, "contents": request}
            ),
            "gcp.vertex.agent.llm_response": json.dumps({"content": answer}),
        }

    call = {"id": "c1", "name": "price"}
    question = {"role": "user", "parts": [{"text": "How much is tea?"}]}
    calls = {"role": "model", "parts": [{"function_call": call | {"args": TEA}}]}
    result = {"role": "user", "parts": [{"function_response": call | {"response": {"cost": 3}}}]}
    steps = [
        asked([question], calls),
        {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "price",
            "gen_ai.tool.call.id": "c1",
            "gcp.vertex.agent.tool_call_args": json.dumps(TEA),
            "gcp.vertex.agent.tool_response": '{"cost": 3}',
        },
        asked([question, calls, result], {"role": "model", "parts": [{"text": "It is 3."}]}),
    ]
    write, wrap = CONTAINERS[name]
    spans = [write(number, 1, step) for number, step in enumerate(steps, 2)]
    spans.append(write(1, 0, {"gen_ai.operation.name": "invoke_agent"}))

    (trace,) = read(tmp_path / "a.json", wrap(spans))
    assert [role for role, _ in said(trace)] == ["system", "user", "assistant", "tool", "assistant"]
    assert (trace.prompt, trace.messages[-1].text) == ("Be brief.", "It is 3.")
    assert [(a.tool, a.arguments, a.succeeded) for a in actions(trace)] == [("price", TEA, True)]
