import copy
import itertools
import json
import tracemalloc

import pytest

from tests.support.command import command
from trueact._failures.results import is_error as reads_as_error
from trueact._traces.actions import actions
from trueact._traces.read import read_traces
from trueact.campaign import Campaign

PROMPT, SCHEMA = "Follow the policy.", {"type": "object", "required": ["item"]}
ASKED = [("a", {"item": "tea"}), ("b", {"item": "cake"})]
SYSTEM, USER = {"role": "system", "content": PROMPT}, {"role": "user", "content": "Both."}
DONE = {"role": "assistant", "content": "Tea only."}


def function(arguments):
    return {"name": "buy", "arguments": json.dumps(arguments)}


def asking(calls):
    return {"role": "assistant", "content": "Buying.", "tool_calls": calls}


def logged(message):
    return {"type": message["role"], "sessionId": "s", "message": message}


CHAT = [
    SYSTEM,
    USER,
    asking([{"id": name, "type": "function", "function": function(a)} for name, a in ASKED]),
    {"role": "tool", "tool_call_id": "b", "content": "Error: sold out"},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "bought"}]},
    DONE,
]
WITHOUT_IDS = [
    *CHAT[:2],
    asking([{"function": {"name": "buy", "arguments": a}} for _, a in ASKED]),
    {"role": "tool", "content": "bought"},
    {"role": "tool", "content": {"error": "sold out"}},
    DONE,
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Both."}]},
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"text": "Buying."}]},
    *({"type": "function_call", "id": "fc", "call_id": name, **function(a)} for name, a in ASKED),
    {"type": "function_call_output", "call_id": "a", "output": "bought"},
    {"type": "function_call_output", "call_id": "b", "output": '{"ok": false}'},
]
BLOCKS = [
    USER,
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": "Buying."},
            *({"type": "tool_use", "id": name, "name": "buy", "input": a} for name, a in ASKED),
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": "bought"},
            {"type": "tool_result", "tool_use_id": "b", "content": "sold out", "is_error": True},
        ],
    },
    DONE,
]
LANGCHAIN = [
    {"type": "human", "content": "Both."},
    {
        "type": "ai",
        "content": "Buying.",
        "tool_calls": [{"id": name, "name": "buy", "args": a} for name, a in ASKED],
    },
    {"type": "tool", "tool_call_id": "a", "content": "bought"},
    {"type": "tool", "tool_call_id": "b", "content": "sold out", "status": "error"},
    {"type": "ai", "data": {"content": "Tea only."}},
]
SIMULATION = {
    "task_id": "1",
    "reward_info": {"reward": 1.0},
    "messages": [
        {**USER, "tool_calls": [{"id": "a", "name": "restart_phone", "arguments": {}}]},
        {"role": "tool", "id": "a", "content": "Error: off", "requestor": "user", "error": True},
        asking([{"id": name, "name": "buy", "arguments": a} for name, a in ASKED]),
        {"role": "tool", "id": "a", "content": "bought", "error": False},
        {"role": "tool", "id": "b", "content": "sold out", "error": True},
        DONE,
    ],
}
SETTING = {"policy": PROMPT, "tool_defs": {"buy": {"name": "buy", "params": SCHEMA}}}
RESULT = {
    "metadata": {
        "toolCallRounds": [
            {
                "response": "Buying.",
                "toolCalls": [{"id": f"{name}__vscode-1", **function(a)} for name, a in ASKED],
            },
            {"response": "Tea only.", "toolCalls": []},
        ],
        "toolCallResults": {
            "a__vscode-1": {
                "content": [{"value": {"node": {"children": [{"text": "bou"}, {"text": "ght"}]}}}]
            },
            "b__vscode-1": {"content": [{"value": "sold out"}]},
        },
    }
}
SHOWN = [{"kind": "toolInvocationSerialized", "toolCallId": "b", "resultDetails": {"isError": 1}}]
REQUEST = {"message": {"text": "Both."}, "response": SHOWN, "result": RESULT}
TOOL = {"name": "buy", "parameters": SCHEMA}

# Each format's lines, the place of the message that calls, and what else the format holds.
FORMATS = {
    "chat": ([{"messages": CHAT, "tools": [{"function": TOOL}]}], 2, "prompt tools"),
    "chat without ids": ([{"messages": WITHOUT_IDS}], 2, "prompt"),
    "bare list": ([CHAT], 2, "prompt"),
    "list of lists": ([[CHAT]], 2, "prompt"),
    "a message a line": (CHAT, 2, "prompt"),
    "responses": (
        [{"instructions": PROMPT, "input": ITEMS, "output": [DONE], "tools": [TOOL]}],
        2,
        "prompt tools",
    ),
    "an item a line": ([*ITEMS, DONE], 2, ""),
    "anthropic": (
        [
            {
                "system": [{"type": "text", "text": PROMPT}],
                "messages": BLOCKS,
                "tools": [{"name": "buy", "input_schema": SCHEMA}],
            }
        ],
        1,
        "prompt tools",
    ),
    "anthropic with its response": ([{"messages": BLOCKS[:-1], "response": DONE}], 1, ""),
    "request and response": (
        [{"request": {"messages": CHAT[:-1]}, "response": {"choices": [{"message": DONE}]}}],
        2,
        "prompt",
    ),
    "batch": ([{"custom_id": "1", "body": {"messages": CHAT}}], 2, "prompt"),
    "langchain": ([{"messages": LANGCHAIN}], 1, ""),
    "claude code": (
        [
            {"type": "file-history-snapshot", "messageId": "u"},
            logged(USER),
            *(logged({**BLOCKS[1], "id": "m", "content": [b]}) for b in BLOCKS[1]["content"]),
            *(logged({"role": "user", "content": [b]}) for b in BLOCKS[2]["content"]),
            logged({**DONE, "id": "n"}),
        ],
        2,
        "",
    ),
    "tau": ([[{"task_id": 0, "reward": 1, "traj": CHAT}]], 2, "prompt"),
    "tau2": (
        [{"info": {"environment_info": SETTING}, "simulations": [SIMULATION]}],
        2,
        "prompt tools",
    ),
    "vscode": ([{"requests": [REQUEST]}], 1, ""),
    "vscode log": (
        [
            {"kind": 0, "v": {"requests": []}},
            {"kind": 2, "k": ["requests"], "v": [{"message": {"text": "Both."}}, REQUEST]},
            {"kind": 2, "k": ["requests"], "i": 1},
            {"kind": 2, "k": ["requests", 0, "response"], "v": SHOWN},
            {"kind": 1, "k": ["requests", 0, "result"], "v": RESULT},
        ],
        1,
        "",
    ),
}


@pytest.fixture
def save(tmp_path):
    def save(lines, name="traces.json"):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def read(path):
    problems = []
    return list(read_traces([path], problems.append)), problems


@pytest.mark.parametrize(("lines", "place", "holds"), FORMATS.values(), ids=FORMATS)
def test_one_conversation_in_each_format(save, lines, place, holds):
    (trace,), problems = read(path := save(lines))
    made = actions(trace)
    stats = json.loads(command("traces", "stats", path, "--json").stdout)

    assert not problems
    assert [(a.tool, a.arguments, a.asked_at, a.is_error) for a in made] == [
        ("buy", {"item": "tea"}, place, False),
        ("buy", {"item": "cake"}, place, True),
    ]
    assert made[0].result == "bought"
    spoken = [message.text for message in trace.messages if message.role in ("user", "assistant")]
    assert spoken == ["Both.", "Buying.", "Tea only."]
    assert trace.prompt == PROMPT * ("prompt" in holds)
    assert [tool.parameters for tool in trace.tools.values()] == [SCHEMA] * ("tools" in holds)
    assert list(stats.values())[:5] == [1, 2, 1, 1, 1]


def test_responses_items_keep_their_places(save):
    (trace,), _ = read(save([ITEMS]))

    assert [action.answered_at for action in actions(trace)] == [5, 6]


def test_the_older_function_call_and_a_result_of_no_call(save):
    called = {"role": "assistant", "function_call": function({})}
    stray = {"role": "tool", "tool_call_id": "z", "content": "Error"}
    (trace,), _ = read(save([[stray, called, {"role": "function", "content": "bought"}]]))

    assert [(action.tool, action.result) for action in actions(trace)] == [("buy", "bought")]


@pytest.mark.parametrize(
    "bad",
    [7, None, {}, {"messages": "hi"}, {"messages": [USER, 7]}, {"messages": [asking([{}])]}],
    ids=str,
)
@pytest.mark.parametrize(
    ("wrap", "place"),
    [
        (lambda runs: runs, ":2: "),
        (lambda runs: [runs], ":1: item 1 "),
        (lambda runs: [{"simulations": runs}], ":1: simulations[1] "),
    ],
)
def test_a_bad_record_is_named_and_moves_no_other(save, bad, wrap, place):
    traces, (problem,) = read(path := save(wrap([SIMULATION, bad, SIMULATION])))

    assert [trace.index for trace in traces] == [0, 2]
    assert problem.startswith(f"{path}{place}")


@pytest.mark.parametrize("messages", [[], None])
def test_a_run_with_only_ticks_is_not_read_as_empty(save, messages):
    duplex = {"messages": messages, "ticks": [{"tick_id": 0}]}
    path, problems = save([{"simulations": [duplex, SIMULATION]}]), []
    assert [trace.index for trace in read_traces([path], problems.append)] == [1]
    assert "simulations[0] is a full-duplex run" in "".join(problems)


def test_a_line_that_is_not_json_keeps_its_place(save):
    traces, _ = read(save(['{"messages": [{"ro', CHAT]))
    (trace,), (problem,) = read(save([SYSTEM, '{"role": "us', *CHAT[2:]]))

    assert [trace.index for trace in traces] == [1]
    assert (actions(trace)[0].asked_at, ":2: is not JSON" in problem) == (2, True)


@pytest.mark.parametrize("name", FORMATS)
def test_any_value_in_any_field_is_read_or_named(save, name):
    values = itertools.cycle([(None, [[]]), ({"a": {}}, 10**400), ("x", None)])

    def spoil(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            kept = node[key]
            for node[key] in next(values):
                yield
            node[key] = kept
            if isinstance(kept, dict | list):
                yield from spoil(kept)

    lines = copy.deepcopy(FORMATS[name][0])
    for _ in spoil(lines):
        traces, problems = read(save(lines))

        assert traces or problems
        assert all(isinstance(a.result + a.tool, str) for each in traces for a in actions(each))


@pytest.mark.parametrize(
    ("result", "is_error"),
    [
        ("Error: order not found", True),
        ("Error executing tool buy: no stock", True),
        ('"error: no stock"', True),
        ("requests.ConnectionError: refused", True),
        ("Traceback (most recent call last):", True),
        ("<tool_use_error>No such file</tool_use_error>", True),
        ("An error occurred while running the tool.", True),
        ("MCP error -32602: bad input", True),
        ("Failed to connect", True),
        ('{"errors": [{"code": 7}]}', True),
        ('{"status": "FAILED"}', True),
        ('{"status_code": 503}', True),
        ('{"error": null, "errors": [], "status": 200, "ok": true}', False),
        ('{"status": "cancelled", "log": [{"error": "old"}]}', False),
        ('["error", "warning"]', False),
        ("Error rate: 0.1%", False),
        ("Errors: 0", False),
        ("The log says:\nError: disk full", False),
        ("", False),
    ],
)
def test_what_reads_as_an_error(result, is_error):
    assert reads_as_error(result) is is_error


def test_stats_keep_the_tasks_of_two_files_apart(save):
    def trials(name, *rewards):
        return save([[{"task_id": 0.0, "reward": each, "traj": CHAT} for each in rewards]], name)

    files = trials("a.json", 1, 1, 0.5), trials("b.json", 1, "1.0")
    stats = json.loads(command("traces", "stats", *files, "--json").stdout)
    table = command("traces", "stats", *files).stdout.splitlines()

    assert stats["pass_hat_k"] == {"1": 0.8333, "2": 0.6667}
    assert stats["files"][0]["pass_hat_k"] == {"1": 0.6667, "2": 0.3333, "3": 0}
    assert [each["tool_calls"] for each in (stats, *stats["files"])] == [10, 6, 4]
    assert table[-1].split() == ["All", "5", "10", "5", "5", "5", "0.833", "0.667"]


def test_memory_does_not_grow_with_the_lines(save):
    def peak(count):
        path = save([CHAT] * count)
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_traces([path], pytest.fail)) == count
            return tracemalloc.get_traced_memory()[1] / path.stat().st_size
        finally:
            tracemalloc.stop()

    assert peak(800) < 0.5


@pytest.mark.parametrize("words", [("diagnose",), ("report",), ("chaos", "profile")])
def test_commands_for_spans_point_messages_to_audit(save, words):
    result = command(*words, save([CHAT, CHAT]))

    assert result.exit_code == 2
    assert result.stderr.count("trueact audit") == 1


def test_a_campaign_is_pointed_to_report(save):
    result = command("traces", "stats", save([Campaign([]).to_json()]))

    assert result.exit_code == 2
    assert "trueact report" in result.stderr


@pytest.mark.parametrize(
    ("result", "error"), [(None, None), ({"errorDetails": {"message": "No."}}, "request_failed")]
)
def test_a_vscode_request_with_no_rounds_gives_what_the_display_shows(tmp_path, result, error):
    shown = [{"value": "It is "}, {"kind": "progressMessage", "value": "..."}, {"value": "3."}]
    request = {"message": {"text": "How much?"}, "response": shown, "result": result}
    (path := tmp_path / "chat.json").write_text(json.dumps({"requests": [request]}))
    (trace,) = read_traces([path], pytest.fail)
    assert ([each.text for each in trace.messages], trace.error) == (
        ["How much?", "It is 3."],
        error,
    )
