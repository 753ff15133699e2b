"""Values as JSON that remembers their types.

JSON's own types are stored as they are. Anything else becomes `{"$": type name, "v": content}`.
Reading never imports or evaluates anything: a stored name only selects among data classes that
the process has already loaded.
"""

import base64
import dataclasses
import enum
import functools
import json
import sys
import weakref
import zoneinfo
from collections import OrderedDict, deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any, get_args
from uuid import UUID

import pydantic
from pydantic import BaseModel, TypeAdapter

MAX_DEPTH = 100
MAX_STORED_BYTES = 16 * 1024 * 1024

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict)}
_BINARY: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray)}
_TEXTUAL = (Decimal, Fraction, UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_TEMPORAL = (date, time, timedelta)

# Classes defined inside functions cannot be found through their module.
_encoded_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Unencodable(Exception):
    """The value has no faithful JSON form. The message names its type, never its content."""


def encode(value: object) -> str:
    try:
        text = json.dumps(_pack(value, 0), separators=(",", ":"))
    except Unencodable:
        raise
    except Exception as error:
        raise Unencodable(f"encoding it raised {type(error).__name__}") from None
    if len(text) > MAX_STORED_BYTES:
        raise Unencodable(f"it is larger than {MAX_STORED_BYTES // 2**20} MiB")
    return text


def encode_or_none(value: object) -> str | None:
    try:
        return encode(value)
    except Unencodable:
        return None


def decode(text: str, annotation: object = None) -> Any:
    """`annotation` finds a class whose module has been renamed since the value was stored."""
    try:
        return _unpack(json.loads(text), {kind.__name__: kind for kind in _classes_in(annotation)})
    except Unencodable:
        raise
    except Exception as error:
        raise Unencodable(f"decoding it raised {type(error).__name__}") from None


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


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
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


@functools.lru_cache(maxsize=64)
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _pack(value: Any, depth: int) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if depth >= MAX_DEPTH:
        raise Unencodable(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")
    depth += 1
    if kind is list:
        return [_pack(item, depth) for item in value]
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: _pack(item, depth) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        pairs = [[_pack(key, depth), _pack(item, depth)] for key, item in value.items()]
        return {"$": kind.__name__, "v": pairs}
    if kind in _COLLECTIONS.values():
        return {"$": kind.__name__, "v": [_pack(item, depth) for item in value]}
    if kind in _BINARY.values():
        return {"$": kind.__name__, "v": base64.b64encode(value).decode()}
    name = f"{kind.__module__}:{kind.__qualname__}"
    packed = {"$": name, **_pack_instance(value, depth)}
    _encoded_classes[name] = kind
    return packed


def _pack_instance(value: Any, depth: int) -> dict[str, Any]:
    kind = type(value)
    if is_secret(value):
        raise Unencodable("it holds a secret")
    if isinstance(value, enum.Enum):
        return {"v": _pack(value.value, depth)}
    if is_textual(kind):
        return {"v": str(value)}
    if isinstance(value, _TEMPORAL):
        packed = {"v": _adapter(_temporal_base(kind)).dump_python(value, mode="json")}
        if isinstance(value, datetime) and isinstance(value.tzinfo, zoneinfo.ZoneInfo):
            packed["zone"] = value.tzinfo.key
        return packed
    fields = fields_of(value)
    if fields is None:
        raise Unencodable(f"{kind.__name__} is not a data type")
    packed = {"v": {name: _pack(field, depth) for name, field in fields.items()}}
    if isinstance(value, BaseModel):
        packed["set"] = sorted(value.model_fields_set)
    return packed


def _temporal_base(kind: type) -> type:
    return next(base for base in (datetime, *_TEMPORAL) if issubclass(kind, base))


def _unpack(data: Any, annotated: dict[str, type]) -> Any:
    if isinstance(data, list):
        return [_unpack(item, annotated) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: _unpack(item, annotated) for key, item in data.items()}
    name, content = data["$"], _unpack(data["v"], annotated)
    if name in _BINARY:
        return _BINARY[name](base64.b64decode(content))
    if container := _COLLECTIONS.get(name) or _MAPPINGS.get(name):
        return container(content)
    kind: Any = _find_class(name, annotated)
    if issubclass(kind, enum.Enum) or is_textual(kind):
        return kind(content)
    if issubclass(kind, _TEMPORAL):
        moment = _adapter(_temporal_base(kind)).validate_python(content)
        return moment.astimezone(zoneinfo.ZoneInfo(data["zone"])) if data.get("zone") else moment
    return _rebuild(kind, content, data.get("set", ()))


def _rebuild(kind: Any, fields: dict[str, Any], given: Any) -> Any:
    # Validators and `__post_init__` ran when the value was made; again, they might change it.
    if issubclass(kind, BaseModel):
        model = kind.model_construct(set(given), **fields)
        if kind.model_fields.keys() <= vars(model).keys():
            return model
    elif issubclass(kind, tuple) and hasattr(kind, "_asdict"):
        return kind(**fields)
    elif dataclasses.is_dataclass(kind):
        instance = object.__new__(kind)  # type: ignore[arg-type]
        for field in dataclasses.fields(kind):
            value = fields.get(field.name, field.default)
            if value is dataclasses.MISSING:
                value = field.default_factory()  # type: ignore[operator]
            object.__setattr__(instance, field.name, value)
        return instance
    raise Unencodable(f"the stored value does not fit {kind.__name__}")


def _find_class(name: str, annotated: dict[str, type]) -> type:
    module, _, qualname = name.partition(":")
    declared = annotated.get(qualname.rpartition(".")[2])
    if declared is not None and declared.__module__ == module:
        return declared
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    kind = found if isinstance(found, type) else _encoded_classes.get(name, declared)
    if kind is None:
        raise Unencodable(f"the class {qualname} is not loaded")
    return kind


def _classes_in(annotation: Any, seen: set[type] | None = None) -> Iterator[type]:
    seen = set() if seen is None else seen
    nested = list(get_args(annotation))
    if isinstance(annotation, type) and annotation not in seen:
        seen.add(annotation)
        yield annotation
        if issubclass(annotation, BaseModel):
            nested += [field.annotation for field in annotation.model_fields.values()]
        elif dataclasses.is_dataclass(annotation):
            nested += [field.type for field in dataclasses.fields(annotation)]
    for part in nested:
        yield from _classes_in(part, seen)
