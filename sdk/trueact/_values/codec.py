"""Values as JSON that remembers their types.

JSON's own types are stored as they are. Anything else becomes `{"$": type name, "v": content}`.
Reading never imports or evaluates anything: a stored name only selects among data classes that
the process has already loaded, and they are filled in without running their validators.

A class that would run other code of its own (`__del__`, a custom constructor of a textual type,
`model_post_init`) must appear in the tool's annotation, unless this process stored it. Private
attributes are not stored, and a subclass of a date or time comes back as its base. `SecretStr` and
unknown subclasses of `dict`, `list` or `str` cannot be stored.
"""

import base64
import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import sys
import weakref
import zoneinfo
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID

import pydantic
from pydantic import BaseModel

from trueact._core.limits import MAX_DEPTH, MAX_VALUE_BYTES

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BINARY: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray)}
_TEXTUAL = (Decimal, Fraction, UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_MOMENTS: dict[str, Any] = {kind.__name__: kind for kind in (datetime, date, time)}

_SLOTTED = frozenset({"langgraph.types:Send"})  # Data, though not declared as such.
_SENTINELS = {"__parent__": "__parent__"}  # LangGraph compares this text by identity.

_ATOMS = frozenset({type(None), bool, int, float})
_JSON_TYPES = _ATOMS | {str, list, dict}
_REAL_COLLECTIONS = (list, tuple, dict, set, frozenset, deque)  # Each item takes up memory.
_PART = 16  # What an item counts for besides its text, since walking it takes time.
_LONG = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself"
_TOO_LARGE = f"it is larger than {MAX_VALUE_BYTES // 2**20} MiB"

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# Classes defined inside functions cannot be found through their module.
_encoded_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Unencodable(Exception):
    """The value has no faithful JSON form. The message names its type, never its content."""


def encode(value: object) -> str:
    if type(value) is int and value.bit_length() < 64:  # As JSON has it, in a fifth of the time.
        return str(value)
    try:
        if type(value) not in _ATOMS and not (type(value) is str and len(value) < 2**20):
            refuse_if_vast(value, MAX_VALUE_BYTES)
        text = _to_json(_pack(value, 0))
    except Unencodable:
        raise
    except Exception as error:
        raise Unencodable(f"encoding it raised {type(error).__name__}") from None
    if len(text) > MAX_VALUE_BYTES:
        raise Unencodable(_TOO_LARGE)
    return text


def encode_or_none(value: object) -> str | None:
    try:
        return encode(value)
    except Unencodable:
        return None


def withheld() -> str:
    """Stored in place of a value that may not be. No two are alike, and none can be decoded."""
    return _to_json({"$": "withheld", "v": os.urandom(8).hex()})


def decode(text: str, annotation: object = None) -> Any:
    """`annotation` finds a class whose module has been renamed since the value was stored."""
    try:
        data = json.loads(text)
        return data if is_plain_json(text) else _unpack(data, list(_classes_in(annotation)))
    except Unencodable:
        raise
    except Exception as error:
        raise Unencodable(f"decoding it raised {type(error).__name__}") from None


def is_plain_json(text: str) -> bool:
    """Whether it encodes only what JSON has, so that `json.loads` alone would decode it."""
    return '"$"' not in text and '"__parent__"' not in text


def is_written_as(value: object, text: str) -> bool:
    try:
        return _to_json(value) == text
    except (TypeError, ValueError, RecursionError):
        return False


def is_secret(value: object) -> bool:
    return type(value) not in _JSON_TYPES and hasattr(type(value), "get_secret_value")


def is_huge(value: object) -> bool:
    """Whether it is an integer that Python may refuse to write or read in decimal."""
    return isinstance(value, int) and value.bit_length() > 2000


def is_textual(kind: type) -> bool:
    """Whether `kind(str(value))` gives the value back."""
    if kind.__module__.startswith("pydantic"):
        return issubclass(kind, pydantic.AnyUrl)
    return issubclass(kind, _TEXTUAL)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a pydantic model, dataclass or named tuple; `None` for anything else."""
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        fields = {name: field for name, field in vars(value).items() if name in declared}
        return fields | (value.model_extra or {})
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if _name_of(type(value)) in _SLOTTED:
        return {name: getattr(value, name) for name in value.__slots__}
    return None


def refuse_if_vast(value: object, most_characters: float = math.inf) -> None:
    """Raise for a value that is small in memory and vast when written out, without writing it out.

    A range is one, and so are lists that share their children, as YAML's aliases give.
    """
    _Scale(most_characters).weigh((value,), 0)


class _Scale:
    __slots__ = ("_characters_left", "_repeated", "_seen")

    def __init__(self, most_characters: float) -> None:
        self._characters_left, self._repeated = most_characters, 0
        self._seen: dict[int, tuple[int, object]] = {}  # Holds each value, so that no id is reused.

    def weigh(self, items: Collection[Any], depth: int) -> int:
        self._characters_left -= len(items)
        if self._characters_left < 0:
            raise Unencodable(_TOO_LARGE)
        weight = _PART * len(items)
        for item in items:
            kind = type(item)
            if kind is str and len(item) < _LONG:
                weight += len(item)
            elif kind not in _ATOMS or (kind is int and item.bit_length() > _LONG):
                if (seen := self._seen.get(id(item))) is None:
                    seen = self._seen[id(item)] = self._weigh_new(item, depth), item
                else:
                    self._repeat(seen[0])
                weight += seen[0]
        return weight

    def _weigh_new(self, value: Any, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise Unencodable(TOO_DEEP)
        if type(value) is dict:
            return self.weigh(value, depth + 1) + self.weigh(value.values(), depth + 1)
        if isinstance(value, _REAL_COLLECTIONS) and not isinstance(value, dict):
            return self.weigh(value, depth + 1)
        if isinstance(value, str | bytes | bytearray):
            self._characters_left -= len(value)
            return len(value) + self.weigh((), depth)
        if isinstance(value, int):
            return value.bit_length() // 4
        if isinstance(value, range):
            return self._repeat(_PART * len(value[:MAX_VALUE_BYTES]))
        if is_secret(value):
            return self.weigh((value.get_secret_value(),), depth + 1)
        if isinstance(value, Mapping | Set):
            if not isinstance(value, dict):  # It may make up its items as it goes.
                self._repeat(_PART * len(value))
            values = value.values() if isinstance(value, Mapping) else ()
            return self.weigh(value, depth + 1) + self.weigh(values, depth + 1)
        fields = fields_of(value) or {}
        is_for_storing = self._characters_left < math.inf  # Only the codec looks at these.
        if is_for_storing and dataclasses.is_dataclass(type(value)):
            fields |= _derived_attributes(value, fields)
        return self.weigh(fields.values(), depth + 1)

    def _repeat(self, weight: int) -> int:
        self._repeated += weight
        if self._repeated > MAX_VALUE_BYTES:
            raise Unencodable(f"{_TOO_LARGE} when its ranges and shared parts are written out")
        return weight


def _pack(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is int and is_huge(value):
        return {"$": "int", "v": hex(value)}
    if value is None or kind in (str, int, float, bool):
        return value
    if depth >= MAX_DEPTH:
        raise Unencodable(TOO_DEEP)
    depth += 1
    if kind is list:
        return [_pack(item, depth) for item in value]
    if kind is dict and {*map(type, value)} <= {str} and "$" not in value:
        return {key: _pack(item, depth) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        pairs = [[_pack(key, depth), _pack(item, depth)] for key, item in value.items()]
        return {"$": kind.__name__, "v": pairs}
    if kind in _COLLECTIONS.values():
        return {"$": kind.__name__, "v": [_pack(item, depth) for item in value]}
    if kind in _BINARY.values():
        return {"$": kind.__name__, "v": base64.b64encode(value).decode()}
    if isinstance(value, date | time | timedelta) and not isinstance(value, enum.Enum):
        return _pack_time(value)
    packed = {"$": _name_of(kind), **_pack_instance(value, depth)}
    _encoded_classes[_name_of(kind)] = kind
    return packed


def _pack_time(value: date | time | timedelta) -> dict[str, Any]:
    if isinstance(value, timedelta):
        return {"$": "timedelta", "v": [value.days, value.seconds, value.microseconds]}
    name, base = next(each for each in _MOMENTS.items() if isinstance(value, each[1]))
    packed = {"$": name, "v": base.isoformat(value)}
    if isinstance(zone := getattr(value, "tzinfo", None), zoneinfo.ZoneInfo) and zone.key:
        packed["zone"] = zone.key
    if getattr(value, "fold", 0):
        packed["fold"] = 1
    return packed


def _pack_instance(value: Any, depth: int) -> dict[str, Any]:
    kind = type(value)
    if is_secret(value):
        raise Unencodable("it holds a secret")
    if isinstance(value, enum.Enum):
        return {"v": _pack(value.value, depth)}
    if is_textual(kind):
        return {"v": str(value)}
    fields = fields_of(value)
    if fields is None:
        raise Unencodable(f"{kind.__name__} is not a data type")
    packed: dict[str, Any] = {"v": _pack(fields, depth - 1)}
    if isinstance(value, BaseModel):
        packed["set"] = sorted(value.model_fields_set)
    elif derived := _derived_attributes(value, fields):
        packed["derived"] = _pack(derived, depth - 1)
    return packed


def _derived_attributes(value: object, fields: dict[str, Any]) -> dict[str, Any]:
    """The public attributes that a dataclass gave itself, as in `__post_init__`."""
    return {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if not (name in fields or name.startswith("_"))
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _unpack(data: Any, annotated: list[type]) -> Any:
    if isinstance(data, list):
        return [_unpack(item, annotated) for item in data]
    if not isinstance(data, dict):
        return _SENTINELS.get(data, data)
    if "$" not in data:
        return {key: _unpack(item, annotated) for key, item in data.items()}
    name, content = data["$"], _unpack(data["v"], annotated)
    if name == "withheld":
        raise Unencodable("it held a secret, and so was not stored")
    if name == "int":
        return int(content, 16)
    if name == "timedelta":
        return timedelta(*content)
    if name in _MOMENTS:
        moment = _MOMENTS[name].fromisoformat(content)
        if "zone" in data:
            moment = moment.replace(tzinfo=zoneinfo.ZoneInfo(data["zone"]))
        return moment.replace(fold=1) if "fold" in data else moment
    if name in _BINARY:
        return _BINARY[name](base64.b64decode(content))
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](content)
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(content))
    kind: Any = _find_class(name, annotated)
    is_expected = kind in annotated or _encoded_classes.get(name) is kind
    if not is_expected and _runs_its_own_code(kind):
        raise Unencodable(f"{kind.__name__} runs code of its own and is not in the annotation")
    if issubclass(kind, enum.Enum) or is_textual(kind):
        return kind(content)
    if issubclass(kind, BaseModel):
        return _rebuild_model(kind, content, data["set"])
    instance = _rebuild(kind, content)
    if "derived" in data:
        vars(instance).update(_unpack(data["derived"], annotated))
    return instance


def _runs_its_own_code(kind: type) -> bool:
    """Whether making one would hand stored data to a hook that the application wrote."""
    if hasattr(kind, "__del__"):
        return True
    if issubclass(kind, BaseModel):
        hook = kind.model_post_init
        return bool(kind.__private_attributes__) and not _is_library(hook.__module__)
    return is_textual(kind) and not issubclass(kind, enum.Enum) and not _is_library(kind.__module__)


def _is_library(module: str) -> bool:
    return (package := module.partition(".")[0]) == "pydantic" or package in sys.stdlib_module_names


def _rebuild_model(kind: type[BaseModel], stored: dict[str, Any], given: list[str]) -> BaseModel:
    # Not `model_construct`, which reads names as aliases and lets a hook change the fields again.
    fields: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        if name in stored:
            fields[name] = stored[name]
        elif field.is_required():
            raise Unencodable(f"the stored value does not fit {kind.__name__}")
        else:
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    extra = {name: value for name, value in stored.items() if name not in fields}
    allows_extra = kind.model_config.get("extra") == "allow"
    model = object.__new__(kind)
    object.__setattr__(model, "__dict__", fields)
    object.__setattr__(model, "__pydantic_fields_set__", set(given))
    if not kind.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_extra__", extra if allows_extra else None)
        object.__setattr__(model, "__pydantic_private__", None)
    if kind.__private_attributes__:
        # They are not stored, and only this hook sets them up. It gets a copy to work on.
        scratch = model.model_copy(deep=True)
        scratch.model_post_init(None)
        object.__setattr__(model, "__pydantic_private__", scratch.__pydantic_private__)
    return model


def _rebuild(kind: Any, stored: dict[str, Any]) -> Any:
    # `__new__` and `__post_init__` ran when the value was made; again, they might change it.
    if issubclass(kind, tuple) and hasattr(kind, "_field_defaults"):
        fields = kind._field_defaults | stored
        return tuple.__new__(kind, [fields[name] for name in kind._fields])
    if _name_of(kind) in _SLOTTED:
        return kind(**stored)
    if not dataclasses.is_dataclass(kind):
        raise Unencodable(f"{kind.__name__} is not a data type")
    instance = object.__new__(kind)  # type: ignore[arg-type]
    for field in dataclasses.fields(kind):
        value = stored.get(field.name, field.default)
        if value is dataclasses.MISSING and callable(field.default_factory):
            value = field.default_factory()
        if value is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, value)
        elif field.init:
            raise Unencodable(f"the stored value does not fit {type(instance).__name__}")
    return instance


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str, annotated: list[type]) -> type:
    module, _, qualname = name.partition(":")
    for kind in annotated:
        if _name_of(kind) == name:
            return kind
    if loaded := _look_up(module, qualname) or _encoded_classes.get(name):
        return loaded
    # The module was renamed, or this is a generic model that nothing has parametrised here yet.
    generic = qualname.partition("[")[0]
    moved = [kind for kind in annotated if kind.__qualname__ == qualname]
    if len(moved) == 1:
        return moved[0]
    if origin := _look_up(module, generic):
        return origin
    moved = [kind for kind in annotated if kind.__qualname__.partition("[")[0] == generic]
    if len(moved) == 1:
        return moved[0]
    raise Unencodable(f"the class {qualname} is not loaded")


def _look_up(module: str, qualname: str) -> type | None:
    """Statically, so that no lazy module or proxy is woken."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = inspect.getattr_static(found, part, None)
    return found if issubclass(type(found), type) else None


def _classes_in(annotation: Any, seen: set[type] | None = None) -> Iterator[type]:
    seen = set() if seen is None else seen
    nested = list(get_args(annotation))
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        yield kind
        if issubclass(kind, BaseModel):
            nested += [field.annotation for field in kind.model_fields.values()]
        elif dataclasses.is_dataclass(kind) or issubclass(kind, tuple | dict):
            with contextlib.suppress(Exception):  # A name that only type checkers import.
                nested += get_type_hints(kind).values()
    for part in nested:
        yield from _classes_in(part, seen)


def as_plain_data(text: str) -> Any:
    """A stored value without its type tags, so that no class of the application is needed."""
    return json.loads(text, object_hook=lambda data: data.get("v") if "$" in data else data)
