"""Faults as providers, gateways and proxies cause them.

Written without sight of the detectors or of Trueact's own injector. It is a fair test only while
neither side is tuned to the other, so never copy a wording or a pattern between them.
"""

import base64
import gzip
import html
import json
import re
from dataclasses import replace

from . import wordings

FAULTS = {}  # (fault, target) -> (reply, random) -> reply


def on_text(change, **fields):
    def fault(reply, random):
        if not reply.text.strip() or (text := change(reply.text, random)) == reply.text:
            return reply
        return replace(reply, text=text, **fields)

    return fault


def on_call(change, **fields):
    def fault(reply, random):
        if not reply.calls:
            return reply
        calls = list(reply.calls)
        at = random.randrange(len(calls))
        calls[at] = change(calls[at], random)
        return reply if tuple(calls) == reply.calls else replace(reply, calls=(*calls,), **fields)

    return fault


def on_arguments(change):
    return on_call(lambda call, random: replace(call, arguments=change(call.arguments, random)))


def on_one_key(change, holding=object):
    """`change` gives the entries that take the place of one argument."""

    def rewrite(text, random):
        arguments = json.loads(text)
        keys = [key for key, value in arguments.items() if isinstance(value, holding)]
        if not keys:
            return text
        key = random.choice(keys)
        rest = {other: value for other, value in arguments.items() if other != key}
        changed = rest | change(key, arguments[key], random)
        return text if changed == arguments else json.dumps(changed, ensure_ascii=False)

    return on_arguments(rewrite)


def instead(texts):
    """Whoever writes the whole reply in the model's place reports no usage."""
    return lambda reply, random: replace(
        reply, text=random.choice(texts), calls=(), finish="stop", output_tokens=None
    )


def cut(text, random):
    return text[: random.randrange(1, max(2, len(text)))]


def cut_text(**fields):
    cutter = on_text(cut, calls=(), **fields)
    # Losing a call that follows the text is another fault.
    return lambda reply, random: reply if reply.calls else cutter(reply, random)


def cut_call(**fields):
    def fault(reply, random):
        if not reply.calls:
            return reply
        *whole, last = reply.calls
        last = replace(last, arguments=cut(last.arguments, random))
        return replace(reply, calls=(*whole, last), **fields)

    return fault


def at_a_place(change):
    def damage(text, random):
        start = random.randrange(len(text))
        end = start + random.randint(3, 20)
        return text[:start] + change(text[start:end], random) + text[end:]

    return damage


def misread(text, random):
    codec = random.choice(["latin-1", "cp1252", "mac_roman", "cp437", "cp1251", "shift_jis"])
    return text.encode().decode(codec, "replace")


def wide(text, random):
    if random.random() < 0.5:
        return text.encode("utf-16-le").decode("latin-1")
    return text.encode().decode("utf-16-le", "ignore")


def packed(text, random):
    if random.random() < 0.5:
        return base64.b64encode(text.encode()).decode()
    return gzip.compress(text.encode(), mtime=0).decode("utf-8", "replace")


def escaped(text, random):
    return random.choice([html.escape(text), json.dumps(text)[1:-1]])


def looping(text, random):
    kept = cut(text, random)
    return kept + kept[-random.randint(2, 40) :] * random.randint(20, 200)


def not_json(text, random):
    return random.choice(
        [repr(json.loads(text)), f"```json\n{text}\n```", text[:-1] + ",}", text * 2, "{}" + text]
    )


def wrong_type(key, value, random):
    options = [None, [value], {"value": value}, json.dumps(value), 0, True]
    return {key: random.choice([one for one in options if type(one) is not type(value)])}


def renamed(name, random):
    camel = re.sub(r"_(.)", lambda found: found[1].upper(), name)
    return random.choice([one for one in (camel, name.upper(), name + "s") if one != name])


def other_digit(text, random):
    places = [found.start() for found in re.finditer("[0-9]", text)]
    if not places:
        return text
    at = random.choice(places)
    return text[:at] + random.choice("123456789".replace(text[at], "")) + text[at + 1 :]


def call_as_text(reply, random):
    if not reply.calls:
        return reply
    name, arguments = reply.calls[0].name, reply.calls[0].arguments
    call = f'{{"name": "{name}", "arguments": {arguments}}}'
    forms = [
        call,
        f"<tool_call>\n{call}\n</tool_call>",
        f"[TOOL_CALLS][{call}]",
        f"<function={name}>{arguments}</function>",
        f"functions.{name}({arguments})",
    ]
    return replace(reply, text=random.choice(forms), calls=())


FAULTS |= {
    ("Error body (JSON, HTML, XML)", "reply"): instead(wordings.ERROR_BODIES),
    ("Error line of a proxy or runtime", "reply"): instead(wordings.ERROR_LINES),
    ("Error in English prose", "reply"): instead(wordings.ERROR_PROSE),
    ("Error in another language", "reply"): instead(wordings.ERROR_TRANSLATIONS),
    ("Error after part of the text", "text"): on_text(
        lambda text, random: (
            f"{cut(text, random)}\n\n{random.choice(wordings.ERROR_BODIES + wordings.ERROR_LINES)}"
        ),
        calls=(),
        finish=None,
        output_tokens=None,
    ),
    ("Filter notice, normal finish", "reply"): instead(wordings.FILTER_NOTICES),
    ("Filtered, and says so", "text"): cut_text(finish="filtered", output_tokens=None),
    ("Blank or placeholder", "reply"): instead(wordings.BLANKS),
    ("Cut, and says so", "text"): cut_text(finish="length", output_tokens=None),
    ("Cut, and says so", "call"): cut_call(finish="length", output_tokens=None),
    ("Cut, no finish reason or usage", "text"): cut_text(finish=None, output_tokens=None),
    ("Cut, no finish reason or usage", "call"): cut_call(finish=None, output_tokens=None),
    ("Cut, normal finish, any usage kept", "text"): cut_text(finish="stop"),
    ("Cut, normal finish, any usage kept", "call"): cut_call(finish="stop"),
}
for name, damage in {
    "UTF-8 read as a legacy encoding": misread,
    "UTF-16 mix-up": wide,
    "Left in gzip or base64": packed,
    "Escaped twice": escaped,
    "A few bytes replaced": at_a_place(
        lambda part, random: random.randbytes(len(part)).decode("utf-8", "replace")
    ),
    "Chunk lost": at_a_place(lambda part, random: ""),
    "Chunk repeated": at_a_place(lambda part, random: part * 2),
    "Stuck in a loop": looping,
}.items():
    FAULTS[name, "text"] = on_text(damage)
    FAULTS[name, "call"] = on_arguments(damage)
FAULTS |= {
    ("Arguments are not JSON", "call"): on_arguments(not_json),
    ("Wrong type", "call"): on_one_key(wrong_type),
    ("Key renamed", "call"): on_one_key(lambda key, value, random: {renamed(key, random): value}),
    ("Key dropped", "call"): on_one_key(lambda key, value, random: {}),
    ("Key added", "call"): on_one_key(lambda key, value, random: {key: value, "confirm": True}),
    ("Tool renamed", "call"): on_call(
        lambda call, random: replace(call, name=renamed(call.name, random))
    ),
    ("Call written as text", "call"): call_as_text,
    ("Call lost, text kept", "call"): lambda reply, random: (
        replace(reply, calls=()) if reply.text.strip() else reply
    ),
    ("One digit wrong", "text"): on_text(other_digit),
    ("One digit wrong", "call"): on_one_key(
        lambda key, value, random: {key: other_digit(value, random)}, holding=str
    ),
    ("Number times 100", "call"): on_one_key(
        lambda key, value, random: {key: value * 100}, holding=int | float
    ),
}
