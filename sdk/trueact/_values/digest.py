"""Comparing values by a hash of their canonical form. All of this is stored format."""

import contextlib
import dataclasses
import enum
import hashlib
import json
import uuid
from collections import deque
from collections.abc import Iterable, Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any

from pydantic import BaseModel

from trueact._core.limits import MAX_DEPTH
from trueact._values.codec import (
    TOO_DEEP,
    Unencodable,
    fields_of,
    is_huge,
    is_secret,
    is_textual,
    refuse_if_vast,
)
from trueact._values.secrets import Spellings, masked
from trueact._values.telltales import is_secret_field

to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


def digest(*parts: object) -> str:
    """128 bits of the SHA-256 of `parts` as compact JSON, in hex."""
    return hashlib.sha256(to_json(parts).encode()).hexdigest()[:32]


class LeftOut:
    """Gathers what `canonical` keeps out of a call's identity: secrets, and fields' defaults.

    Given the call's `known` secrets, it also takes those that are part of a text.
    """

    is_any = False

    def __init__(self, takes_secrets: bool = True, known: Spellings | None = None) -> None:
        self.secrets: dict[str, list[Any]] = {}
        self._takes_secrets, self.known = takes_secrets, known

    def takes(self, name: object, value: object, is_named: bool = False) -> bool:
        """Whether this is a secret. If so, it is kept here."""
        is_one = is_named or is_secret_field(name, value) or is_secret(value)
        if value is None or not (is_one and self._takes_secrets):
            return False
        self.secrets.setdefault(str(name), []).append(canonical(value))
        self.is_any = True
        return True

    def rest_of(self, form: Any) -> Any:
        if self.known is None or not isinstance(form, str):
            return form
        if (rest := masked(form, self.known)) != form:
            self.takes("", form, is_named=True)
        return rest


def canonical(value: Any, left_out: LeftOut | None = None, is_weighed: bool = False) -> Any:
    """One JSON form for all the ways of writing a value.

    `1.0` is `1`, a tuple is a list, mappings and sets are sorted, `Decimal("1.50")` is
    `Decimal("1.5")`, an aware `datetime` is in UTC, and an enum is its value. A model or dataclass
    is its class's name and its fields. With `left_out`, fields at their defaults are dropped, and
    so is any scalar that a model's `default_factory` made.
    """
    if not (is_weighed or isinstance(value, (str, int, float, NoneType))):
        refuse_if_vast(value)
    return _canonical(value, 0, left_out)


def _canonical(value: Any, depth: int, left_out: LeftOut | None = None) -> Any:
    if value is None or type(value) is str:
        return value if left_out is None else left_out.rest_of(value)
    if type(value) is list and depth < MAX_DEPTH:  # The usual kinds, ahead of the slow questions.
        return [_canonical(item, depth + 1, left_out) for item in value]
    if type(value) is dict and depth < MAX_DEPTH:
        return _canonical_map(value, depth + 1, left_out)
    if isinstance(value, enum.Enum):
        value = value.value
    if is_huge(value):
        return {"int": hex(value)}
    if value is None or isinstance(value, str | int):
        return value if left_out is None else left_out.rest_of(value)
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if depth >= MAX_DEPTH:
        raise Unencodable(TOO_DEEP)
    depth += 1
    if is_secret(value):
        is_taken = left_out is not None and left_out.takes("", value)
        return None if is_taken else _canonical(value.get_secret_value(), depth)
    if (fields := fields_of(value)) is not None:
        chosen = {name: field for name, field in fields.items() if not _is_generated(value, name)}
        if left_out is not None and (usual := _at_their_defaults(value, chosen)):
            left_out.is_any = True
            chosen = {name: field for name, field in chosen.items() if name not in usual}
        # A generic model's name lists its parameters, modules and all.
        name = type(value).__name__.partition("[")[0]
        return {"object": [name, _canonical(chosen, depth, left_out)]}
    if isinstance(value, list | tuple | deque | range):
        return [_canonical(item, depth, left_out) for item in value]
    if isinstance(value, Mapping):
        return _canonical_map(value, depth, left_out)
    if isinstance(value, Set):
        forms = sorted((_canonical(item, depth) for item in value), key=to_json)
        return {"set": forms if left_out is None else list(map(left_out.rest_of, forms))}
    form = _canonical_scalar(value)
    return form if left_out is None else left_out.rest_of(form)


def _canonical_map(value: Mapping[Any, Any], depth: int, left_out: LeftOut | None) -> Any:
    items: Iterable[tuple[Any, Any]] = value.items()
    if left_out is not None and left_out.known is not None:  # Secrets are compared in order.
        items = sorted(items, key=lambda pair: to_json(_canonical(pair[0], depth)))
    pairs = [
        [_canonical(key, depth), _canonical(item, depth, left_out)]
        for key, item in items
        if left_out is None or not left_out.takes(key, item)
    ]
    # Keys that are all texts settle the order alone, and no value need be written out.
    is_by_key = type(value) is dict and {*map(type, value)} == {str}
    pairs.sort(key=(lambda pair: to_json(pair[0])) if is_by_key else to_json)
    return {"map": pairs}


def _at_their_defaults(owner: Any, fields: dict[str, Any]) -> set[str]:
    defaults: dict[str, Any] = dict(getattr(type(owner), "_field_defaults", ()))
    declared: Any = {}
    if isinstance(owner, BaseModel):
        declared = type(owner).model_fields
    elif dataclasses.is_dataclass(owner):
        declared = {each.name: each for each in dataclasses.fields(owner)}
    for name, each in declared.items():
        is_empty = each.default_factory in (list, dict, set, tuple)
        defaults[name] = each.default_factory() if is_empty else each.default
    return {name for name in defaults.keys() & fields if _are_equal(fields[name], defaults[name])}


def _are_equal(value: object, default: object) -> bool:
    try:
        return value is default or to_json(canonical(default)) == to_json(_canonical(value, 0))
    except Unencodable:  # As is the mark for "no default".
        return False


def _is_generated(model: object, name: str) -> bool:
    """An id or timestamp that the model made up for itself, and would not make again."""
    if not isinstance(model, BaseModel) or name in model.model_fields_set:
        return False
    field = type(model).model_fields.get(name)
    if field is None or field.default_factory is None:
        return False
    return isinstance(vars(model).get(name), str | int | float | date | uuid.UUID)


def _canonical_scalar(value: object) -> Any:
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.hex()}
    if isinstance(value, Decimal) and value.is_finite():
        # `normalize` would round to the context's precision.
        sign, digits, exponent = value.as_tuple()
        significant = "".join(map(str, digits)).rstrip("0")
        shift = int(exponent) + len(digits) - len(significant)
        return {"decimal": f"{'-' * sign}{significant}e{shift}" if significant else "0"}
    if isinstance(value, datetime) and value.utcoffset() is not None:
        with contextlib.suppress(OverflowError):  # Within a day of year 1 or year 9999.
            return value.astimezone(UTC).isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return {"microseconds": value // timedelta(microseconds=1)}
    if is_textual(type(value)):
        return str(value)
    raise Unencodable(f"{type(value).__name__} is not a data type")
