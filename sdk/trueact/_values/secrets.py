"""Keeping secrets out of the ledger, spans, logs and requests to models.

`masked` hides them in a text, and `redacted` applies that to a value. Both take linear time.
"""

import enum
import functools
import itertools
import json
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from typing import Any
from urllib.parse import quote, quote_plus

from trueact._core.limits import MAX_DEPTH, MAX_LONG_TEXT, MAX_VALUE_BYTES
from trueact._values.codec import fields_of, is_secret, is_textual
from trueact._values.contents import parsed
from trueact._values.telltales import (
    Span,
    has_signs,
    is_blank,
    is_secret_field,
    last_word,
    secret_fields,
    spans_in,
)
from trueact._values.telltales import is_secret_name as is_secret_name

MASK = "**********"
_SHORTEST_TRACED = 4  # Anything shorter would match by chance.
_SHORT = 8  # Anything shorter would still match inside a longer word or number.
_FEW = 50
# Nothing else is iterated: that could use up a generator or a file that the tool needs.
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_WITHOUT_SHAPES = (int, float, bytes, bytearray, type(None))
# What a reader needs most. If one equals a short secret, that is by chance.
_READABLE = frozenset("amount cents price total quantity currency to recipient payee".split())  # noqa: SIM905
# These are no secret just for being among `credentials`.
_BESIDE = _READABLE.union(
    """user username email name type kind host port region scope domain path at in arn status
    mode""".split()  # noqa: SIM905
)


# What marks a value as a secret: nothing, its name, or else its type or `secrets=`.
_UNMARKED, _BY_NAME, _WHOLLY = range(3)


class Spellings(frozenset[str]):
    """Known secrets, to be found wherever a text repeats one."""

    def spans_in(self, text: str) -> Iterator[Span]:
        found = self._by_search(text) if len(self) <= _FEW else self._by_index(text)
        return (span for span in found if span[1] - span[0] >= _SHORT or _stands_alone(text, *span))

    def _by_search(self, text: str) -> Iterator[Span]:
        for spelling in filter(None, self):
            at = text.find(spelling)
            while at >= 0:
                yield at, at + len(spelling)
                at = text.find(spelling, at + len(spelling))

    def _by_index(self, text: str) -> Iterator[Span]:
        lengths, end = self._lengths, 0
        for at in range(len(text)):
            for length in lengths.get(text[at : at + _SHORTEST_TRACED], ()):
                if at + length > end and text[at : at + length] in self:
                    end = min(at + length, len(text))
                    yield at, end

    @functools.cached_property
    def _lengths(self) -> dict[str, set[int]]:
        lengths: dict[str, set[int]] = {}
        for spelling in self:
            lengths.setdefault(spelling[:_SHORTEST_TRACED], set()).add(len(spelling))
        return lengths


def spellings_of(secrets: Iterable[str]) -> Spellings:
    """Each secret as it is, and as it reads in a URL or in JSON text."""
    spellings = set()
    for secret in set(secrets):
        if len(secret) >= _SHORTEST_TRACED:
            raw = secret.encode(errors="replace")
            spellings |= {secret, json.dumps(secret)[1:-1], quote(raw), quote_plus(raw)}
    return Spellings(spellings)


def masked(text: str, spellings: Collection[str] = ()) -> str:
    """`text` without the known secrets, or any that a name or a shape gives away."""
    spans = list(spans_in(text))
    if spellings:
        known = spellings if isinstance(spellings, Spellings) else Spellings(spellings)
        spans += known.spans_in(text)
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            parts += text[done:start], MASK
        done = max(done, end)
    return "".join([*parts, text[done:]])


def redacted(value: object, secrets: Iterable[str] = (), limit: int = MAX_VALUE_BYTES) -> Any:
    """`value` as plain data of about `limit` characters at most, without any secret."""
    return _Display(spellings_of([*secrets, *secrets_in(value)]), limit).of(value, "", ())


def redacted_json(value: object, secrets: Collection[str]) -> str:
    try:
        text = json.dumps(redacted(value, secrets, MAX_LONG_TEXT), ensure_ascii=False)
    except Exception:
        text = json.dumps(f"<{type(value).__name__}>")
    # A lone surrogate would stop an exporter.
    return text[:MAX_LONG_TEXT].encode(errors="replace").decode()


def secrets_in(value: object, is_named: bool = False, name: str = "") -> Iterator[str]:
    """The text of each secret in `value`, known by its type, its name or its shape."""
    marked = _WHOLLY if is_named else _BY_NAME if is_secret_field(name, value) else _UNMARKED
    for leaf, text, _, is_marked in _leaves(value, name, marked):
        if is_marked and (is_marked == _WHOLLY or not is_blank(text)):
            yield from filter(None, [text])
        if not isinstance(leaf, _WITHOUT_SHAPES) and has_signs(text):
            yield from (text[start:end] for start, end in spans_in(text))


def repeats(value: object, spellings: Spellings, name: str = "") -> bool:
    """Whether `value` holds one of these known secrets."""
    return bool(spellings) and any(
        not _is_by_chance(its_name, text) and any(spellings.spans_in(text))
        for _, text, its_name, _ in _leaves(value, name, _UNMARKED)
    )


def holds_secret(value: object, name: str = "") -> bool:
    return any(secrets_in(value, name=name))


def _leaves(value: object, name: object, marked: int) -> Iterator[tuple[object, str, object, int]]:
    """Each with its text, its name and what marks it. A shared part is visited once."""
    pending = [(value, name, marked, 0)]
    seen: dict[tuple[int, int], object] = {}  # Holds each value, so that no id is reused.
    while pending:
        value, name, marked, depth = pending.pop()
        if type(value) is str and len(value) <= _FEW and depth <= MAX_DEPTH and value[:1].isalnum():
            yield value, value, name, marked  # As most are, and it cannot be JSON.
            continue
        if value is None or (id(value), marked) in seen or depth > MAX_DEPTH:
            continue
        text, depth = _text_of(value), depth + 1
        if text is None or len(text) > _FEW:
            seen[id(value), marked] = value
        if text is not None:
            # Tools often answer in JSON, where the structure says more than the text.
            is_json = not marked and text.lstrip()[:1] in ("{", "[") and has_signs(text)
            if is_json and (data := parsed(text)) is not text:
                pending.append((data, name, marked, depth))
                value = None
            yield value, text, name, marked
        elif is_secret(value):
            pending.append((value.get_secret_value(), name, _WHOLLY, depth))  # type: ignore[attr-defined]
        elif (fields := _named_parts(value)) is not None:
            secret = secret_fields(fields, name)
            for key, field in fields.items():
                is_beside = marked == _BY_NAME and last_word(key) in _BESIDE
                own = max(
                    _BY_NAME if key in secret else _UNMARKED, _UNMARKED if is_beside else marked
                )
                pending += (key, "", _UNMARKED, depth), (field, key, own, depth)
        elif isinstance(value, _COLLECTIONS):
            if _is_secret_pair(value):
                pending.append((value[1], value[0], max(marked, _BY_NAME), depth))  # type: ignore[index]
            pending += [(item, name, marked, depth) for item in value]


def _is_secret_pair(value: object) -> bool:
    """As in a list of headers."""
    return type(value) is tuple and len(value) == 2 and is_secret_field(*value)


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Unlike the "1234" in 51234 and 1234.50, or the "test" in latest and test@example.com."""
    before, after = text[max(0, start - 3) : start], text[end : end + 2]
    if before[-2:-1] == "\\" or before[-3:-2] == "%":  # It ends an escape.
        before = ""
    for outer, edge in ((before[-1:], text[start]), (after[:1], text[end - 1])):
        if outer and ((outer + edge).isdigit() or (outer + edge).isalpha()):
            return False
    is_a_fraction = after[:1] == "." and (text[end - 1] + after[1:]).isdigit() and len(after) == 2
    return not is_a_fraction and (after[:1] != "@" or before[-1:] == ":")


def _is_by_chance(name: object, text: str) -> bool:
    return len(text) < _SHORT and last_word(name) in _READABLE


class _Display:
    def __init__(self, spellings: Spellings, limit: int) -> None:
        self._spellings, self._left = spellings, limit

    def of(self, value: object, name: object, within: tuple[int, ...]) -> object:
        self._left -= 1
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.of(value.value, name, within)
        if is_secret(value):
            return MASK
        if (text := _text_of(value)) is not None:
            self._left -= len(text)
            shown = masked(text, () if _is_by_chance(name, text) else self._spellings)
            is_finite = isinstance(value, float) and math.isfinite(value)
            is_number = is_finite or (isinstance(value, int) and not text.startswith(("0x", "-0x")))
            return value if is_number and shown == text else shown
        if len(within) < MAX_DEPTH and id(value) not in within:
            within += (id(value),)
            if (fields := _named_parts(value)) is not None:
                secret = secret_fields(fields, name)
                return {
                    str(self.of(key, "", within)): MASK
                    if key in secret
                    else self.of(fields[key], key, within)
                    for key in self._some(fields)
                }
            if isinstance(value, _COLLECTIONS):
                return [self.of(item, name, within) for item in self._some(value)]
        return f"<{type(value).__name__}>"

    def _some(self, items: Iterable[Any]) -> Iterator[Any]:
        return itertools.takewhile(lambda _: self._left > 0, items)


def _named_parts(value: object) -> Mapping[Any, object] | None:
    return value if isinstance(value, Mapping) else fields_of(value)


def _text_of(value: object) -> str | None:
    if type(value) in (dict, list, bool):
        return None
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, int) and value.bit_length() > 10_000:  # `str` refuses these.
        return hex(value)
    is_plain = isinstance(value, int | float | timedelta) or is_textual(type(value))
    return str(value) if is_plain and not isinstance(value, bool) else None
