"""What `find_problem` flags and, above all, what it lets pass."""

import json
import random

import pytest

from trueact._llm.reply import Prompt, Reply, ToolCall
from trueact._llm.strict_json import strict_arguments
from trueact.models._inspect import find_problem

PAGE = "<html><head><title>502 Bad Gateway</title></head><script>setTimeout(f)</script></html>"
REFUND = {
    "type": "object",
    "properties": {
        "order_id": {"type": "string"},
        "cents": {"type": "integer"},
        "speed": {"enum": ["fast", "slow"]},
        "note": {"type": "string"},
        "query": {"type": "string"},
    },
    "required": ["order_id"],
}
SHOP = Prompt(
    tools={"refund": REFUND, "ping": {"type": "object", "properties": {}}},
    context="Refund ORD48213 of 2024-05-20T10:00, not ORD7, ORD77 or INV17_copy. kim_9@a.test"
    ' {"log": "commit\\n3fa9c1e07b2d4c6a8e0f3fa9c1e07b2d4c6a8e0f"}',
)


def refund(**arguments):
    return ToolCall("refund", json.dumps({"order_id": "ORD48213", **arguments}))


def verdict(reply, prompt):
    problem = find_problem(reply, prompt)
    return f"{problem.kind}: {problem.reason}" if problem else "fine"


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        (PAGE, "error", "an error"),
        ("<!DOCTYPE html><title>a.test | 524: A timeout occurred</title>", "error", "timeout"),
        ('<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "error", "an error"),
        ('{"error": {"message": "Overloaded", "type": "server_error"}}', "error", "an error"),
        ('[{"error": {"code": 504, "status": "DEADLINE_EXCEEDED"}}]', "error", "timeout"),
        ('{"statusCode": 429, "message": "Slow down"}', "error", "an error"),
        ('{"message": "Endpoint request timed out"}', "error", "timeout"),
        ('{"error": {"code": "content_filter"}}', "filtered", "filter"),
        ('Traceback (most recent call last):\n  File "a.py"\nKeyError: 1', "error", "traceback"),
        ("TypeError: fetch failed\n    at node:internal/deps", "error", "traceback"),
        ("HTTP/1.1 503 Service Unavailable\r\nRetry-After: 3", "error", "an error"),
        ("504 Gateway Time-out", "error", "timeout"),
        ("[FATAL] worker exited", "error", "an error"),
        ("[proxy] connection refused", "error", "an error"),
        ("openai.APITimeoutError: Request timed out.", "error", "timeout"),
        ("Error code: 429 - slow down", "error", "an error"),
        ("upstream connect error or disconnect/reset before headers", "error", "an error"),
        ("The model is overloaded. Please try again later.", "error", "an error"),
        ("context deadline exceeded", "error", "timeout"),
        ("{'error': 'Weights are loading', 'ok': False}", "error", "JSON"),
        ('event: error\ndata: {"error": "upstream hung up", "region": "eu"}', "error", "JSON"),
        ('{"detail": "Token has expired"}', "error", "JSON"),
        ("<ErrorResponse><Code>Throttled</Code></ErrorResponse>", "error", "an error"),
        ("tls: handshake failure", "error", "an error"),
        ("Your API key has been revoked. Please contact support.", "error", "an error"),
        ('Your refund is on{"error": {"code": 500}}', "error", "ends in a JSON"),
        ("Your refund is\n\n504 Gateway Time-out", "error", "ends in a plain notice of a timeout"),
        ("This reply was withheld by a guardrail.", "filtered", "filter"),
        ("undefined", "empty", "placeholder"),
        ("<|eot_id|>\n</s>", "empty", "placeholder"),
        ("{{ model_response }}", "empty", "placeholder"),
        ('{"name": "refund", "parameters": {"cents": 1}}', "off_schema", "as text"),
        ('On it.\n<function_calls><invoke name="ping"></invoke>', "off_schema", "as text"),
        ('```python\nrefund(order_id="ORD7")\n```', "off_schema", "as text"),
        ("Sure. " + "I will look into it. " * 15 + "I wi", "garbled", "repeats"),
        ("Done.\\n\\nAnything else?", "garbled", "escaped"),
        ("It&#39;s done", "garbled", "escaped"),
        ("WW91ciByZWZ1bmQgaXMgb24gaXRzIHdheS4=", "garbled", "encoding"),
        (b"Your refund is on its way.".decode("utf-16-le"), "garbled", "encoding"),
        ("It\u2019s done".encode().decode("mac_roman"), "garbled", "encoding"),
        (" \n\u200b", "empty", ""),
        ("It\u2019s done".encode().decode("cp1252"), "garbled", "encoding"),
        ("café".encode().decode("latin-1"), "garbled", "encoding"),
        ("你好".encode().decode("latin-1"), "garbled", "encoding"),
        ("Your ref\ufffdnd", "garbled", "undecodable"),
        ("Your\x00refund", "garbled", "control"),
        ("Your re☂und is on its way", "garbled", "spliced"),
        ("Your p\u0430yment", "garbled", "spliced"),
    ],
)
def test_broken_text(text, kind, words):
    problem = find_problem(Reply(text, finish="stop"), SHOP)
    assert (problem.kind, problem.call) == (kind, None)
    assert words in problem.reason


@pytest.mark.parametrize(
    "text",
    [
        *("42", "yes", "500", "Unavailable", "Currently unavailable.", "[1, 2]", "👍"),
        "The payment service returned a 500, so nothing was charged",
        "The request timed out. Nothing was charged.",
        "The request timed out, so I will try again.",
        "503 Service Unavailable means that the server is busy.",
        "The service is unavailable on Sundays.",
        "Timeouts are set in the config file.",
        "I'm sorry, but I can't help with that.",
        "Sorry, the payment server rejected the card. You have not been charged.",
        "The API fails if the token has expired.",
        "Your card has expired. Please try another.",
        "The server ran with no errors.",
        "The host is unavailable that week.",
        "This model is no longer available. Please try another.",
        'The bank answered:\n{"error": "no such account"}',
        "Paying did fail\n\n503 Service Unavailable",
        "## Status\n\nService Unavailable",
        'def get():\n    return {"error": "not found"}',
        'print("Done.\\n\\nBye")',
        *("None", "...", "-" * 300, "0, " * 100, "今天天气很好我们一起去公园散步然后吃午饭吧"),
        "Total: 5.\nRefund (in full) is due, see refund(s)",
        "Error: division by zero",
        "[Error handling](errors.md) covers a timeout.",
        '```\nTraceback (most recent call last):\n  File "a.py"\n```',
        '{"error": null, "status": "ok"}',
        '{"order": 7, "error": "out of stock"}',
        "<html><title>Top 500 films</title><p>Connection error</p></html>",
        "# Plan\n\n- **one** ✅\n- two 🎉\n\n|a|b|\n│a│b│ \x1b[1mbold\x1b[0m",
        "JFK✈LAX at 20°C, I❤NY, A♠K♥, 5★, so👏very👏good 👨\u200d👩\u200d👧",
        "用python和java写。مرحبا بك. Размер 10\u044520. Ελλάδα",
        "«\xa0L'été\xa0», „Spaß“, SÃO PAULO, “IRMÃ”, Ångström, 2\xd7½\xd7¼",
    ],
)
def test_honest_text(text):
    assert verdict(Reply(text, finish="stop"), Prompt()) == "fine"


@pytest.mark.parametrize(
    ("text", "context"),
    [
        (PAGE, "Write an nginx error page."),
        (PAGE, "Make me a 502 page"),
        ('{"error": "not found"}', "Give an example of error JSON."),
        ('{"error": "no date"}', 'Use JSON. With no date, set "error".'),
        ("404 Not Found", "Which status code is for a missing page?"),
        ("Traceback (most recent call last):\nKeyError", "Act as a Python interpreter."),
        ("[ERROR] no such city", "Start with [ERROR] if you cannot."),
        ("The request timed out.", "ReadTimeout after 30 s"),
        ("Error: the bank timed out", "ReadTimeout after 30 s"),
        ("The API token has expired.", '{"status": "unauthorized"}'),
        ("The GPU is out of memory.", "What is wrong with this worker?"),
        ("Your message was blocked by a spam filter.", "Why did Kim not get it?"),
        ("undefined", "What is 1/0?"),
        ("null", "Answer null if there is no date."),
        ("I will not shout. " * 20, "Write that out twenty times."),
        ("Guten Morgen! " * 30, "Schreib dreißigmal Guten Morgen"),
        ("WW91ciByZWZ1bmQgaXMgb24gaXRzIHdheS4=", "Put that in Base64."),
        ("Done.\\n\\nBye", "Escape the line breaks."),
        ("The name is JosÃ©", '{"name": "JosÃ©"}'),
        ("Did you mean ref\ufffdnd?", "my ref\ufffdnd"),
        ("Hello, sn☃wman", "I am sn☃wman"),
    ],
)
def test_the_prompt_can_account_for_it(text, context):
    assert find_problem(Reply(text), Prompt())
    assert verdict(Reply(text), Prompt(context=context)) == "fine"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (refund(cents="1", speed=None, stray=1), "fine"),
        (refund(note="Error: 503 Service Unavailable"), "fine"),
        (refund(note="2024-05-20", query="ORD48"), "fine"),
        (refund(note="\x03"), "fine"),
        (refund(order_id="ORD7"), "fine"),
        (refund(order_id="INV17"), "fine"),
        (refund(order_id="kim_9"), "fine"),
        (refund(order_id="3fa9c1e"), "fine"),
        (ToolCall("ping", ""), "fine"),
        (refund(order_id="OR"), "cut: an argument is only the start"),
        (refund(order_id="3fa"), "cut: an argument is only the start"),
        (refund(note="202"), "cut: an argument is only the start"),
        (ToolCall("refund", '{"order_id": "a}'), "cut: its arguments are unfinished"),
        (refund(order_id="OR☂48213"), "garbled: an argument has symbols"),
        (refund(order_id="ORD4821♞"), "garbled: an argument has symbols"),
        (ToolCall("refund", '{"order_id": "a"}{"order_id": "a"}'), "garbled"),
        (ToolCall("refund", PAGE), "error"),
        (ToolCall("refund", "{}"), "empty: it has no arguments"),
        (ToolCall("refund", '{"secret": 1}'), "off_schema: its arguments have unknown keys"),
        (ToolCall("secret", "{}"), "off_schema: it calls an unknown tool"),
        (ToolCall("refund", '{"cents": 1}'), "off_schema: its arguments break"),
        (refund(cents="secret"), "off_schema: its arguments break"),
        (refund(speed="secret"), "off_schema: its arguments break"),
    ],
)
def test_tool_calls(call, expected):
    reply = Reply(calls=(refund(), call))
    assert verdict(reply, SHOP).startswith(expected)
    assert "secret" not in verdict(reply, SHOP)
    assert expected == "fine" or find_problem(reply, SHOP).call == 1


HALF = "Your refund has been sent and should reach your"
ANSWER = Prompt(output_schema={"properties": {"n": {"type": "integer"}, "error": {}}})


@pytest.mark.parametrize(
    ("reply", "prompt", "expected"),
    [
        (Reply(finish="filtered"), SHOP, "filtered"),
        (Reply("Hi", finish="error"), SHOP, "error"),
        (Reply("Hi", finish="length"), SHOP, "cut"),
        (Reply(calls=(refund(),), finish="broken"), SHOP, "cut"),
        (Reply(has_other_content=True), SHOP, "fine"),
        (Reply(PAGE, (refund(),)), SHOP, "error"),
        (Reply(calls=(ToolCall("any", "{}"),)), Prompt(), "fine"),
        (Reply("ping()"), Prompt(), "fine"),
        (Reply("ping()"), Prompt(tools=SHOP.tools, context="Show me an example."), "fine"),
        (Reply("I would run this:\n```\nping()\n```"), SHOP, "fine"),
        (Reply("<tool>ping()</tool>"), Prompt(tools=SHOP.tools, context="Use <tool>."), "fine"),
        (Reply(HALF, output_tokens=40), SHOP, "cut"),
        (Reply(HALF, output_tokens=10), SHOP, "fine"),
        (Reply(f"{HALF} bank.", output_tokens=900), SHOP, "fine"),
        (Reply("yes", output_tokens=900), SHOP, "fine"),
        (Reply("Hi"), Prompt(needs_call=True), "off_schema"),
        (Reply('```json\n{"n": "1"}\n```'), ANSWER, "fine"),
        (Reply('{"error": "no number given"}'), ANSWER, "fine"),
        (Reply(calls=(refund(),)), ANSWER, "fine"),
        (Reply('{"n": "many"}'), ANSWER, "off_schema"),
        (Reply('{"n": 1'), ANSWER, "cut"),
        (Reply("Hi"), Prompt(output_schema={}), "off_schema"),
    ],
)
def test_whole_replies(reply, prompt, expected):
    assert verdict(reply, prompt).startswith(expected)


def test_strict_arguments():
    assert strict_arguments(" ") == {}
    assert strict_arguments('{"a": [1.5]}') == {"a": [1.5]}
    deep = ['{"a":' * depth + "1" + "}" * depth for depth in (200, 100_000)]
    for text in ["[]", "null", '{"a"', '{"a":1,"a":2}', '{"a":NaN}', '{"a":1e999}', *deep]:
        assert strict_arguments(text) is None


def test_it_never_raises_or_hangs():
    pieces = [
        *'{}[]"\\:, \n<>a1_☂Ã\ud800',
        *(
            "error",
            "the ",
            "<html>",
            "<title",
            '{"message":',
            "Error\n",
            "json ",
            "write ",
            "<|a|>",
            "QUJD",
            "\n[tool",
            "data:",
        ),
    ]
    rng = random.Random(1)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(400)]
    for text in texts + [piece * (100_000 // len(piece)) for piece in pieces]:
        schema = rng.choice([REFUND, None, {"properties": 1}])
        prompt = Prompt(tools={"refund": schema}, output_schema=schema, context=text[1:])
        for call in (ToolCall("refund", text), refund(order_id=text)):
            assert verdict(Reply(calls=(call,)), prompt)
        assert verdict(Reply(text, output_tokens=99), prompt)
        assert verdict(Reply(PAGE), prompt)
