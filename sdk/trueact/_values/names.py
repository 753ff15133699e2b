"""What a value's name says of it: that it names a subject or a person, or is made up each time.

These are guesses, so each caller uses them where a wrong one is loud.
"""

import contextlib
import functools
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from trueact._values.telltales import is_secret_name

_PEOPLE = "user username customer account tenant org organization member owner email principal"
_SUBJECTS = f"""{_PEOPLE} id ids uuid key number no ref reference code sku slug handle name
    to recipient recipients payee address phone channel path file filename folder url uri host
    zip postcode repo bucket table database region order invoice ticket booking reservation"""
_FREE_TEXT = "memo note notes text body message subject title description reason comment summary"
_AMOUNTS = "amount cents price quantity qty total count balance limit"
# A model that "tries another way" changes these, and still means the same.
_MEANS = "from sender currency coupon template provider gateway"
_MEANS_OF_PAYING = f"{_MEANS} card method methods source wallet"
_PAYING = "pay payment charge refund transfer purchase buy checkout bill"
_MONEY = "amount cents price total"
_TIMES = "time timestamp ts at now date when created sent"
_WORDING = f"{_FREE_TEXT} {_AMOUNTS} {_TIMES}"
_PASSING = f"""{_TIMES} run request trace span thread session checkpoint task job call invocation
    attempt attempts retry retries step steps nonce correlation idempotency pid worker hostname
    last previous next status count counter access refresh version tmp temp message event"""
_MADE_UP = "idempotency nonce correlation trace dedup dedupe deduplication request attempt"
_ON_REQUESTS = "request requests approve reject deny accept decline cancel close resolve complete"
_LOGINS = """access auth authorization bearer api apikey refresh session oauth jwt id cookie cookies
    credential credentials client private signing"""
_NO_LOGINS = "card new old device push fcm apns payment source invite reset ssn social"
_INCIDENTAL = "reference ref transaction"
_PASSING_IN_OBJECTS = f"""{_TIMES} run request trace span session attempt nonce correlation pid
    worker hostname last previous next status count counter version tmp temp"""

_RANDOM = re.compile(
    r"""^[0-9a-f]{8,}$ | (?=\d{0,7}[a-f])[0-9a-f]{8} | [0-9A-Fa-f]{8}-[0-9A-Fa-f]{4}-  # Hex, a UUID
    | ^(?=.*[a-z])(?=.*[A-Z])[\w-]{16,}$ | [0-9A-Z]{26}  # Base 64, a ULID""",
    re.VERBOSE,
)
_LIKE_AN_ID = re.compile(r"(?=.*[^\W\d_])(?=.*\d|.+[@/].)\S+")
_LIKE_A_TIME = re.compile(r"(?i)\d{4}-\d\d-\d\d|\d{1,2}(:\d\d)?[ap]m")
_JUST_NOW = 5.0


@functools.lru_cache(maxsize=4096)
def has_word(name: str, words: str, only_last: bool = False) -> bool:
    parts = [each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return not set(words.split()).isdisjoint(parts[-1:] if only_last else parts)


def names_a_person(name: str) -> bool:
    """As `user` and `customer_id` do, and `user_message` does not."""
    return has_word(name, _PEOPLE) and names_a_subject(name) and not is_passing(name)


def names_a_subject(name: str) -> bool:
    return has_word(name, _SUBJECTS, only_last=True)


def is_passing(name: str) -> bool:
    """Whether it may well change between two tries of one call."""
    return has_word(name, _PASSING)


def is_passing_in_an_object(name: str) -> bool:
    """An object's task, thread or token may well be its target."""
    return has_word(name, _PASSING_IN_OBJECTS) and not is_secret_name(name)


def is_credential(name: str) -> bool | None:
    """Whether this secret says who is calling, or what is wanted. A bare `token` may be either."""
    if has_word(name, _NO_LOGINS):
        return False
    return has_word(name, _LOGINS) or None


Subjects = dict[str, set[str]]  # By path.


def subjects(tool: str, arguments: dict[str, Any]) -> Subjects:
    """The ids, addresses and paths in a call's arguments, which are plain JSON."""
    is_paying = has_word(tool, _PAYING) or any(has_word(name, _MONEY) for name in arguments)
    found: Subjects = {}
    for path, name, value in _leaves(arguments, "", ""):
        text = str(value).strip()
        if has_word(path, _MEANS_OF_PAYING if is_paying else _MEANS):
            continue
        if has_word(name, _WORDING, only_last=True) or _is_made_up(name, tool):
            continue
        if names_a_subject(name):
            # "Ann" and "Ann Lee" may be one person, but a path may have spaces.
            is_subject = " " not in text or has_word(name, "path file filename folder")
        else:
            is_subject = bool(_LIKE_AN_ID.fullmatch(text)) and not _LIKE_A_TIME.match(text)
        if is_subject and (plain := re.sub(r"[\W_]", "", text).casefold()):
            found.setdefault(path, set()).add(plain)
    # Beside an order, a payment's own reference says nothing of what is being paid for.
    main = {path: each for path, each in found.items() if not has_word(path, _INCIDENTAL)}
    return main if is_paying and main else found


def differ(ours: Subjects, theirs: Subjects) -> bool:
    return any(ours[path].isdisjoint(theirs[path]) for path in ours.keys() & theirs.keys())


def _is_made_up(name: str, tool: str) -> bool:
    """The `request_id` of `approve_request` is its subject."""
    return has_word(name, _MADE_UP) and not (
        has_word(name, "request") and has_word(tool, _ON_REQUESTS)
    )


def may_be_generated(name: str) -> bool:
    return has_word(name, _MADE_UP) or has_word(name, _TIMES, only_last=True)


def without_generated(form: Any, tool: str, name: str = "") -> Any:
    """A canonical form, with `None` for each id or time that looks made up for this very call."""
    if isinstance(form, dict) and "map" in form and isinstance(form["map"], list):
        return {"map": [[key, without_generated(v, tool, str(key))] for key, v in form["map"]]}
    if isinstance(form, dict):
        return {key: without_generated(each, tool, key) for key, each in form.items()}
    if isinstance(form, list):
        return [without_generated(each, tool) for each in form]
    if has_word(name, _TIMES, only_last=True):
        return None if _is_just_now(form) else form
    is_an_id = _is_made_up(name, tool) and isinstance(form, str)
    return None if is_an_id and (has_word(name, "nonce") or _RANDOM.search(form)) else form


def _is_just_now(value: object) -> bool:
    moments: list[float] = []
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if isinstance(value, int | float):
            moments = [value / unit for unit in (1, 1e3, 1e6, 1e9)]
        elif isinstance(value, str):
            moment = datetime.fromisoformat(value)
            moments = [moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]
    return any(0 <= time.time() - moment < _JUST_NOW for moment in moments)


def _leaves(value: Any, path: str, name: str) -> Iterator[tuple[str, str, str | int]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, f"{path}.{key}", key)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, path, name)
    elif type(value) in (str, int):
        yield path, name, value
