"""A read that keeps failing gives another function's result, or its own last good one."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Generic, Literal, TypeVar

import pydantic_core
from opentelemetry import trace

from trueact import _clock, _failures, _names
from trueact._arguments import Arguments
from trueact._commands import Answer, Outcome
from trueact._conventions import is_pause
from trueact._digest import canonical, digest
from trueact._errors import ConfigError
from trueact._failures._fields import status
from trueact._flaws import Flaw
from trueact._forking import in_child
from trueact._performer import Performer
from trueact._policy import Fallback
from trueact._run import active_run
from trueact._settings import settings
from trueact._telemetry.logs import log, log_once, quietly
from trueact._tool import Tool
from trueact._values import Unencodable, decode, encode_or_none
from trueact.recovery._approval import require_approval

_T = TypeVar("_T")

_MAX_KEPT = 10_000
_MAX_KEPT_CHARACTERS = 32 * 2**20
_CLOCK_SKEW = 60.0
# Whatever else the error says, old data would undo a revocation or a deletion.
_WITHDRAWN = {401, 403, 404, 410}
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


@dataclass(frozen=True)
class Dated(Generic[_T]):
    """Data that is not live: `value`, as it was at `as_of`, `age` seconds before it was given.

    It does not behave as its value, so code has to unwrap it. As text it leads with `note`.
    """

    note: str = field(init=False, compare=False)
    value: _T
    as_of: datetime
    source: str = ""
    age: float = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.as_of, datetime) or self.as_of.utcoffset() is None:
            raise ConfigError("The as_of of a Dated result is a datetime with a time zone.")
        object.__setattr__(self, "age", max(0.0, _clock.now() - self.as_of.timestamp()))
        note = f"Not live: this is {_origin(self)}. Say so if you use it."
        object.__setattr__(self, "note", note)

    def __bool__(self) -> bool:
        raise TypeError(f"This is {_origin(self)}. Check for Dated, and use its `value`.")

    def __str__(self) -> str:
        text = str(self.value)
        if not isinstance(self.value, str):
            with contextlib.suppress(ValueError):
                text = pydantic_core.to_json(self.value, fallback=str).decode()
        return f"{self.note}\n{text}"


class LastGood:
    """Copies of reads' results, in this process. Those stored longest ago are dropped first."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._kept: OrderedDict[str, tuple[float, str]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def keep(self, key: str | None, value: object, began: float) -> None:
        """`began` is when the read did, by `_clock.now`. Only plain, live data is kept."""
        text = None if key is None or isinstance(value, Dated) else encode_or_none(value)
        self._put(key, began, text or "")

    def forget(self, key: str | None) -> None:
        """After an error that is not passing. A slower, earlier read cannot bring the data back."""
        self._put(key, _clock.now(), "")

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
            while len(self._kept) > _MAX_KEPT or self._characters > _MAX_KEPT_CHARACTERS:
                self._characters -= len(self._kept.popitem(last=False)[1][1])


last_good = LastGood()
in_child(last_good.clear)


def key_for(
    tool: str, arguments: Mapping[str, Any], receiver: object = None, is_personal: bool = False
) -> str | None:
    """Whose result this is, or `None` if that cannot be told, and then nothing is kept.

    `receiver` is the object or closure that reads. `is_personal` keeps even a tenant's
    conversations apart, for a tool that is given more than its arguments show.
    """
    if (run := active_run()) is None:
        return None
    target = getattr(receiver, "trueact_id", None)
    if target is None and receiver is not None:
        if not type(receiver).__weakrefoffset__:  # A later object could be taken for it.
            return None
        target = {"object": _names.signature(receiver)}
    conversation = run.conversation if run.tenant is None or is_personal else None
    try:
        what = canonical([target, arguments])
    except Unencodable:
        return None
    return digest(settings().namespace, run.tenant, conversation, tool, what)


def is_within(when: float, max_age: float) -> bool:
    """A date in the future is a mistake, and would pass old data off as new."""
    return -_CLOCK_SKEW <= _clock.now() - when <= max_age


def is_withdrawn(error: BaseException | None) -> bool:
    return error is not None and any(status(link) in _WITHDRAWN for link in _failures.chain(error))


def announce(
    dated: Dated[Any],
    tool: str,
    action: Literal["use_cached", "switch_tool"],
    span: trace.Span | None = None,
) -> None:
    """Put the use of `dated` in the run's notice, the log and the span, by default the current."""
    if (run := active_run()) is not None:
        with run._lock:
            run._flaws.open.append(Flaw(f"{tool} failed, so it gave {_origin(dated)}.", "nothing"))
    fields: dict[str, Any] = {"action": action, "age": round(dated.age, 3)}
    quietly((span or trace.get_current_span()).add_event)("trueact.recovery", fields)
    log("info", "trueact.recovery", tool=tool, **fields)


class Standby:
    """The fallback of one call. It is made before the call, which may change its arguments."""

    def __init__(
        self, tool: Tool, fallback: Fallback, arguments: Arguments, performer: Performer
    ) -> None:
        self._tool, self._fallback = tool, fallback
        self._arguments, self._performer = arguments, performer
        self._began = _clock.now()
        self._key = self._find_key() if tool.fallback is None else None

    async def after(self, outcome: Outcome, span: trace.Span | None) -> Dated[Any] | None:
        """What to give in place of the call's own answer, if anything."""
        attempt = outcome.attempt
        if outcome.answer is Answer.RESULT and outcome.result is not None:
            last_good.keep(self._key, outcome.result.value, self._began)
            return None
        if attempt is not None and attempt.passes:
            return None
        error = attempt.error if attempt is not None and attempt.retryable else None
        if error is None or is_withdrawn(error):
            last_good.forget(self._key)
            return None
        is_cached = self._tool.fallback is None
        dated = await (self._cached(error) if is_cached else self._switched(error))
        if dated is not None:
            announce(dated, self._tool.label, "use_cached" if is_cached else "switch_tool", span)
        return dated

    async def _cached(self, error: BaseException) -> Dated[Any] | None:
        find = last_good.find
        dated = find(self._key, self._fallback.max_age)
        if dated is not None and self._fallback.changes:
            await self._ask("use an earlier result")
            dated = find(self._key, self._fallback.max_age)  # A person takes time.
        if dated is None:
            error.add_note("There is no earlier result within max_age to fall back on.")
        return dated

    async def _switched(self, error: BaseException) -> Dated[Any] | None:
        other = self._tool.fallback
        assert other is not None
        name = getattr(other.function, "__name__", "its fallback")
        other.check(self._arguments.values)
        await self._ask(f"use {name}")
        try:
            dated = await self._performer.consult(other, self._arguments.snapshot(), None)
        except Exception as failure:
            if is_pause(failure) or isinstance(failure, ConfigError):
                raise
            problem = f"raised {_failures.label(failure)}"
        else:
            if not isinstance(dated, Dated):
                raise ConfigError(
                    f"The fallback of {self._tool.label} must say how old its data is: return"
                    " trueact.recovery.Dated(value, as_of)."
                ) from error
            if is_within(dated.as_of.timestamp(), self._fallback.max_age):
                return replace(dated, source=dated.source or name)
            problem = "gave data that is older than max_age, or dated in the future"
        error.add_note(f"The fallback, {name}, {problem}.")
        log("warning", "trueact.fallback_failed", tool=self._tool.label, problem=problem)
        return None

    async def _ask(self, recovery: str) -> None:
        await require_approval(
            self._tool.label,
            self._arguments.given(),
            recovery,
            self._fallback.changes,
            self._performer.runtime,
            self._fallback.approve,
            self._arguments.secret_texts(),
        )

    def _find_key(self) -> str | None:
        tool, receiver = self._tool, self._arguments.receiver
        defaults = {name: each.default for name, each in tool.signature.parameters.items()}
        given = {
            name: value
            for name, value in self._arguments.values.items()
            if name not in tool.injected
            and (receiver is None or value is not receiver)
            # A default that is not data, such as a client, belongs to the function.
            and (value is not defaults.get(name) or encode_or_none(value) is not None)
        }
        if receiver is None and (tool.is_closure or getattr(tool.function, "trueact_id", None)):
            receiver = tool.function
        # Someone else's tool takes any name, and what a framework gives it cannot be seen.
        key = key_for(tool.name, given, receiver, bool(tool.injected) or tool.takes_any_name)
        if key is None:
            log_once(
                "trueact.result_not_kept",
                tool=tool.label,
                advice="To fall back on its last result, a read needs `with trueact.run(...)`,"
                " plain data for arguments, and a trueact_id on an object with __slots__.",
            )
        return key


def _origin(dated: Dated[Any]) -> str:
    unit, seconds = next((each for each in _UNITS if dated.age >= 2 * each[1]), ("seconds", 1))
    return (
        f"data from {dated.source or 'a fallback'}, as of"
        f" {dated.as_of.astimezone(UTC):%Y-%m-%d %H:%M} UTC ({dated.age / seconds:.0f} {unit} old)"
    )
