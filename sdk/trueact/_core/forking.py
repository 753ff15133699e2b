"""Keeping locks, connections and threads sound across `os.fork`."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class _Connected(Protocol):
    def disconnect(self) -> None: ...


_locks: weakref.WeakKeyDictionary[_Connected, threading.RLock] = weakref.WeakKeyDictionary()
_registry_lock = threading.RLock()
_held: list[threading.RLock] = []


def hold_across_fork(resource: _Connected, lock: threading.RLock) -> None:
    """Before each fork, take `lock` and disconnect, so that the child inherits neither in use."""
    with _registry_lock:
        _locks[resource] = lock


def in_child(reset: Callable[[], None]) -> None:
    """Run `reset` in every forked child, where the parent's threads do not exist."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _before_fork() -> None:
    _registry_lock.acquire()
    _held.append(_registry_lock)
    for resource, lock in list(_locks.items()):
        lock.acquire()
        _held.append(lock)
        resource.disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
