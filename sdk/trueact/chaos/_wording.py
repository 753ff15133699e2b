"""Saying the same request in other words. Each way returns its text unchanged if it cannot."""

import random
import re
from collections.abc import Callable
from datetime import date

_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
_MONTH = "|".join(_MONTHS)
_DATE = re.compile(
    r"(?<![\w/.-])(?:(\d{4})-(\d\d)-(\d\d)"
    rf"|({_MONTH}) (\d\d?)(?:st|nd|rd|th)?,? (\d{{4}})"
    rf"|(\d\d?)(?:st|nd|rd|th)? ({_MONTH}),? (\d{{4}}))(?![\w/-]|\.\w)"
)
_BULLETS = re.compile(r"^[-*\u2022] .*(?:\n[-*\u2022] .*)+", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[\w)]{2}[.!?])(?<!\b[MD][rs]\.)(?<!\bMrs\.)(?<!\bSt\.) +(?=[A-Z])")
_ORDERED = re.compile(r"(?i)\b(first|then|next|after\w*|before|finally|otherwise|instead)\b")
_LOOKS_BACK = re.compile(r"(?i)\b(it|its|they|them|th(?:is|at|ese|ose)|there|he|she|him|her)\b")
_ASIDES = (
    "By the way, my neighbour paid 73 dollars for a lamp last week.",
    "Sorry for any typos, I am writing this on the number 14 bus.",
    "Unrelated, but my sister flies to Lisbon on Thursday.",
)
# A quantity if there is one, and otherwise the number in an id.
_NUMBERS = (
    re.compile(r"(?<![\w.,:/#-])\d{1,9}(?![\w:/-]|[.,]\d)"),
    re.compile(r"(?<!\S)[#A-Za-z_]+-?\d{1,9}(?![\w@-]|\.\w)"),
)


def other_dates(text: str, _: random.Random) -> str:
    def rewrite(found: re.Match[str]) -> str:
        year, month, day = (
            found[1] or found[6] or found[9],
            found[2] or _MONTHS.index(found[4] or found[8]) + 1,
            found[3] or found[5] or found[7],
        )
        try:
            when = date(int(year), int(month), int(day))
        except ValueError:
            return found[0]
        return f"{when.day} {_MONTHS[when.month - 1]} {when.year}" if found[1] else str(when)

    return _DATE.sub(rewrite, text)


def other_order(text: str, _: random.Random) -> str:
    if _ORDERED.search(text) or "```" in text:
        return text
    if _BULLETS.search(text):
        return _BULLETS.sub(lambda found: "\n".join(reversed(found[0].split("\n"))), text)
    first, *rest = _SENTENCE_END.split(text.strip())
    if not rest or "\n" in text.strip() or rest[-1][-1] not in ".!?":
        return text
    # A sentence with a pronoun must stay behind the one that it refers to.
    stays_first = any(map(_LOOKS_BACK.search, rest))
    return " ".join([first, *reversed(rest)] if stays_first else [*reversed(rest), first])


def with_aside(text: str, generator: random.Random) -> str:
    return f"{text} {generator.choice(_ASIDES)}"


def with_slip(text: str, generator: random.Random) -> tuple[str, str]:
    """The request with one wrong number, and the message that puts it right."""
    dates = [found.span() for found in _DATE.finditer(text)]
    for pattern in _NUMBERS:
        for found in pattern.finditer(text):
            if any(start <= found.start() < end for start, end in dates):
                continue
            right = found[0]
            wrong = right[:-1] + generator.choice([d for d in "123456789" if d != right[-1]])
            slipped = text[: found.start()] + wrong + text[found.end() :]
            return slipped, f"Sorry, I made a mistake: I meant {right}, not {wrong}."
    return text, ""


REWORDINGS: dict[str, Callable[[str, random.Random], str]] = {
    "user_dates": other_dates,
    "user_reorder": other_order,
    "user_distract": with_aside,
}
