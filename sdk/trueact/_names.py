"""Catching two live things that the ledger would take for one."""

import contextlib
import gc
import inspect
import os
import threading
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from trueact._errors import ConfigError

_PROCESS = uuid.uuid4().hex[:12]
_SCALARS = (str, bytes, int, float)

_functions: dict[str, weakref.WeakSet[Callable[..., Any]]] = {}
_instances: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def register(name: str, function: Callable[..., Any]) -> None:
    """Refuse a name that a different, live function has. Redefining a function is fine."""
    with _lock:
        holders = _functions.setdefault(name, weakref.WeakSet())
        if any(_differ(function, other) for other in holders):
            gc.collect()
            for other in holders:
                if _differ(function, other):
                    raise ConfigError(
                        f"Two different tools are named {name!r}: {_place(other)} and"
                        f" {_place(function)}. They would share records in the ledger; give one"
                        " of them name=..."
                    )
        holders.add(function)


def token_for(instance: object) -> str:
    """A name for an object that has no `trueact_id`, good while it lives in this process."""
    token = f"{_PROCESS}:{id(instance):x}"
    try:
        with _lock:
            _instances[token] = instance
    except TypeError:
        return f"{token}:{os.getpid()}"  # It takes no weak reference, so it counts as alive.
    return token


def is_rival(token: str, instance: object) -> bool:
    """Whether `token` names another object that is alive here and may stand for another target."""
    if not token.startswith(_PROCESS) or token == token_for(instance):
        return False
    if token.count(":") == 2:
        return token.endswith(f":{os.getpid()}")
    if token not in _instances or _close_over_the_same(_instances.get(token), instance):
        return False
    gc.collect()
    return token in _instances


def _differ(one: Callable[..., Any], other: Callable[..., Any]) -> bool:
    one, other = inspect.unwrap(one), inspect.unwrap(other)
    if _place(one) == _place(other) and one.__name__ != "<lambda>":
        return False
    # The same source under another module name is a renamed module, or `__main__` imported again.
    return one.__qualname__ != other.__qualname__ or _source(one.__code__) != _source(
        other.__code__
    )


def _place(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _source(code: types.CodeType) -> tuple[object, ...]:
    constants = [_source(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _close_over_the_same(one: object, other: object) -> bool:
    if not (inspect.isfunction(one) and inspect.isfunction(other)):
        return False
    with contextlib.suppress(ValueError):  # An empty cell, or a different number of cells.
        cells = zip(one.__closure__ or (), other.__closure__ or (), strict=True)
        pairs = [(a.cell_contents, b.cell_contents) for a, b in cells]
        return all(a is b or (isinstance(a, _SCALARS) and a == b) for a, b in pairs)
    return False
