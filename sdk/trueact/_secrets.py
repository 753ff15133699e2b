"""Keeping secrets out of the ledger, spans and logs."""

import json
import re
from collections.abc import Collection, Iterator, Mapping

from pydantic_core import to_jsonable_python

from trueact._values import MAX_DEPTH, fields_of, is_secret

MASK = "**********"
_MAX_SHOWN = 32_000
_SHORTEST_TRACED = 4  # Anything shorter would match by chance.
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|token|(api|access|private|secret)[_-]?key|authorization"
    r"|credentials?|cv[cv])$",
    re.IGNORECASE,
)


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and _SECRET_NAME.search(name) is not None


def secrets_in(value: object, is_named: bool = False, depth: int = 0) -> Iterator[str]:
    """The text of each secret in `value`, known by its type or by a telling name."""
    if isinstance(value, str | int | bytes):
        if is_named and value != "" and not isinstance(value, bool):
            yield value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    elif depth >= MAX_DEPTH:
        return
    elif is_secret(value):
        yield from secrets_in(value.get_secret_value(), True, depth + 1)  # type: ignore[attr-defined]
    elif (fields := value if isinstance(value, Mapping) else fields_of(value)) is not None:
        for name, field in fields.items():
            yield from secrets_in(field, is_named or is_secret_name(name), depth + 1)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from secrets_in(item, is_named, depth + 1)


def reveals(encoded: str, secrets: Collection[str]) -> bool:
    return any(spelling in encoded for spelling in _spellings(secrets))


def redacted_json(value: object, secrets: Collection[str]) -> str:
    """`value` for display, without the given secrets or any of its own."""
    try:
        plain = to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>")
    except Exception:
        plain = f"<{type(value).__name__}>"
    text = json.dumps(_masked(plain), ensure_ascii=False)
    for spelling in _spellings(secrets):
        text = text.replace(spelling, MASK)
    return text[:_MAX_SHOWN]


def _masked(plain: object) -> object:
    if isinstance(plain, dict):
        return {key: MASK if is_secret_name(key) else _masked(item) for key, item in plain.items()}
    return [_masked(item) for item in plain] if isinstance(plain, list) else plain


def _spellings(secrets: Collection[str]) -> Iterator[str]:
    for secret in secrets:
        if len(secret) >= _SHORTEST_TRACED:
            yield json.dumps(secret)[1:-1]
            yield json.dumps(secret, ensure_ascii=False)[1:-1]
