"""Reads' last good results, and whose they are."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from trueact import _failures
from trueact._core.forking import in_child
from trueact._core.limits import MAX_REMEMBERED, MAX_VALUE_BYTES
from trueact._core.settings import settings
from trueact._engine import registry, traits
from trueact._engine.context import active_run, dispatching, loan
from trueact._failures.conventions import users_part_of
from trueact._failures.fields import status
from trueact._runtime import clock
from trueact._values.codec import Unencodable, decode, encode_or_none
from trueact._values.digest import canonical, digest
from trueact._values.names import is_passing
from trueact._values.secrets import holds_secret
from trueact.recovery._dated import Dated, is_within

# Whatever else the error says, old data would undo a revocation or a deletion.
_WITHDRAWN = {401, 403, 404, 410}


class LastGood:
    """Copies of reads' results, in this process. Those stored longest ago are dropped first."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._kept: OrderedDict[str, tuple[float, str]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def keep(self, key: str | None, value: object, began: float) -> None:
        """`began` is by `clock.current.now`. Only plain, live data with no secret is kept."""
        text = None if key is None or isinstance(value, Dated) else encode_or_none(value)
        self._put(key, began, text if text and not holds_secret(value) else "")

    def forget(self, key: str | None) -> None:
        """After an error that is not passing. A slower, earlier read cannot bring the data back."""
        self._put(key, clock.current.now(), "")

    def find(self, key: str | None, max_age: float) -> Dated[Any] | None:
        began, text = self._kept.get(key or "", (0.0, ""))
        if text and is_within(began, max_age):
            with contextlib.suppress(Unencodable):
                return Dated(decode(text), datetime.fromtimestamp(began, UTC), "an earlier call")
        return None

    def _put(self, key: str | None, when: float, text: str) -> None:
        with self._lock:
            if key is None or (text and self._kept.get(key, (when,))[0] > when):
                return
            self._characters += len(text) - len(self._kept.pop(key, (when, ""))[1])
            self._kept[key] = when, text
            while len(self._kept) > MAX_REMEMBERED or self._characters > MAX_VALUE_BYTES:
                self._characters -= len(self._kept.popitem(last=False)[1][1])


last_good = LastGood()
in_child(last_good.clear)


def key_for(
    tool: str,
    arguments: Mapping[str, Any],
    receiver: object,
    injected: Mapping[str, Any],
    login: str | None,
) -> str | None:
    """Whose result this is, or `None` if that cannot be told, and then nothing is kept.

    `receiver` is the object or closure that reads. Even a tenant's conversations are kept apart,
    since a tool may learn of its user in a way that we cannot see.
    """
    run, lent, dispatch = active_run(), loan.get(), dispatching.get()
    if run is None or (lent is not None and lent.run() is run):  # That thread may serve anyone.
        return None
    target = getattr(receiver, "trueact_id", None)
    if target is None and receiver is not None:
        if not type(receiver).__weakrefoffset__:  # A later object could be taken for it.
            return None
        target = {"object": registry.token_for(receiver), "holds": list(traits.held_by(receiver))}
    try:
        what = canonical([target, arguments])
    except Unencodable:
        return None
    who = run.tenant, run.conversation, dispatch and dispatch.user, login, sorted(_given(injected))
    return digest(settings().namespace, who, tool, what)


def _given(injected: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What the application has put into the context. Unlike a call's traits, with its tokens."""
    for parameter, given in injected.items():
        for name, value in users_part_of(parameter, given):
            for path, text in traits._plain_parts(name, value, 3, bool):
                last = path.rpartition(".")[2]
                if holds_secret(text, last) or not is_passing(last):
                    yield path, text


def is_withdrawn(error: BaseException | None) -> bool:
    return error is not None and any(status(link) in _WITHDRAWN for link in _failures.chain(error))
