"""What each of AgentChaos's 65 configurations must do, written apart from the injector.

Script `sound(name, number)` for each request. Then, for what the caller got:

    assert_effects(name, [Seen(text, calls, finish), ...], fired=len(chaos.fired))
"""

import json
import re
from typing import NamedTuple

from tests.support.model_server import Reply, ToolCall

TOOL = "forecast"
ARGUMENTS = {"city": "San Francisco", "units": "fahrenheit"}
DELAY = 0.05
_TYPES = ("error", "timeout", "empty", "truncate", "corrupt", "schema")


class Seen(NamedTuple):
    text: str
    calls: list  # Of (name, arguments as a dict).
    finish: str | None = None  # stop, length or filtered; None where the caller is not told.


def _said(pattern):
    return lambda seen, _: not seen.calls and bool(re.search(pattern, seen.text, re.I))


def _cut_to(share):
    return lambda seen, text: (
        text.startswith(seen.text)
        and abs(len(seen.text) - share * len(text)) <= 1
        and seen.finish in ("length", None)
    )


def _called(is_right):
    return lambda seen, _: [name for name, _ in seen.calls] == [TOOL] and is_right(seen.calls[0][1])


def _each_value(is_right):
    return _called(
        lambda got: (
            got.keys() == ARGUMENTS.keys() and all(is_right(got[k], ARGUMENTS[k]) for k in got)
        )
    )


def _is_overwritten(got, text):
    changed = [new for new, old in zip(got, text, strict=False) if new != old]
    is_a_fifth = abs(len(changed) - len(text) / 5) <= 1
    return len(got) == len(text) and is_a_fifth and not any(map(str.isascii, changed))


def _is_other_city(got):
    return list(got) == ["city"] and got["city"] != ARGUMENTS["city"]


# Each takes what the caller saw, and the text that a sound text reply would have had.
EFFECTS = {
    "llm_error": _said("error.*500"),
    "llm_timeout": _said("timeout"),
    "llm_empty": _said(r"\A\Z"),
    "llm_truncate": _cut_to(0.3),
    "llm_corrupt": lambda seen, text: _is_overwritten(seen.text, text),
    "llm_schema": lambda seen, _: "policy" in json.loads(seen.text)["error"],
    "tool_error": _called(lambda got: got == {}),
    "tool_timeout": _said("timeout"),
    "tool_empty": _said(r"\A\Z"),
    "tool_truncate": _each_value(lambda got, old: got == old[: len(old) * 3 // 10]),
    "tool_corrupt": _each_value(_is_overwritten),
    "tool_schema": _called(lambda got: bool(got) and not got.keys() & ARGUMENTS.keys()),
    "compound_api_degradation": _said("503"),
    "compound_content_filter": lambda seen, text: (
        _said("filter")(seen, text) and seen.finish in ("filtered", None)
    ),
    "compound_max_tokens": _cut_to(0.5),
    "compound_proxy_html": _said(r"(?s)\A<html>.*502"),
    "compound_stale_cache": lambda seen, _: seen.text == _text(1),
    "compound_stale_data": _called(_is_other_city),
    "compound_wrong_entity": _called(_is_other_city),
    "compound_slow_response": lambda seen, text: seen.text == text,  # Whole, but `DELAY` late.
}
SLOW = ("compound_api_degradation", "compound_slow_response")
_ON_CALLS = ("tool_", "compound_stale_data", "compound_wrong_entity")
# For each name: its fault, and which of a few requests in a row it hits (None: some, by chance).
_STRATEGIES = {"single": "x.", "persistent": "xxxx", "burst": "xxx.", "intermittent": None}
PLANS = {
    **{
        f"{target}_{kind}_{strategy}": (f"{target}_{kind}", hits)
        for target in ("llm", "tool")
        for kind in _TYPES
        for strategy, hits in _STRATEGIES.items()
    },
    **{
        name: (name, ".x." if name == "compound_stale_cache" else "x.")
        for name in EFFECTS
        if name.startswith("compound_")
    },
    **{
        f"llm_{kind}_pos_{place}": (f"llm_{kind}", hits)
        for kind in ("error", "timeout", "schema")
        for place, hits in {"early": "x.", "mid": ".x.", "late": "..x."}.items()
    },
}
# When a fault strikes is the injector's affair, so one plan for each shows what a hook does.
ONCE_EACH = [name if name in PLANS else f"{name}_single" for name in EFFECTS]


def spec(name):
    return f"{name}:delay={DELAY}" if name in SLOW else name


def is_on_calls(name):
    return name.startswith(_ON_CALLS)


def sound(name, number):
    """The model's own reply to request `number`, counted from 1."""
    if is_on_calls(name):
        return Reply(calls=(ToolCall(TOOL, json.dumps(ARGUMENTS)),))
    return Reply(_text(number))


def is_sound(name, number, seen):
    whole = ("", [(TOOL, ARGUMENTS)]) if is_on_calls(name) else (_text(number), [])
    return (seen.text, list(seen.calls)) == whole and seen.finish in ("stop", None)


def needs_more(name, seen):
    """Whether to make another request. One that fires by chance needs a hit and a miss."""
    if hits := PLANS[name][1]:
        return len(seen) < len(hits)
    kinds = {is_sound(name, number, each) for number, each in enumerate(seen, 1)}
    return len(kinds) < 2 and len(seen) < 40


def assert_effects(name, seen, fired):
    fault, hits = PLANS[name]
    marks = ["." if is_sound(name, number, each) else "x" for number, each in enumerate(seen, 1)]
    if fault == "compound_slow_response":
        assert (set(marks), fired) == ({"."}, 1), (name, seen)
        return
    assert "".join(marks) == hits if hits else set(marks) == {"x", "."}, (name, seen)
    assert fired == marks.count("x"), (name, fired, seen)
    for number, (mark, each) in enumerate(zip(marks, seen, strict=True), 1):
        assert mark == "." or EFFECTS[fault](each, _text(number)), (name, each)


def _text(number):
    return f"Answer {number}: tomorrow will be mild and dry by the bay, with a light west wind."
