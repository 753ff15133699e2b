"""A read that keeps failing gives another function's result, or its own last good one."""

from dataclasses import replace
from typing import Any

from trueact import _failures
from trueact._core.errors import ConfigError
from trueact._core.logs import log, log_once
from trueact._core.policy import Fallback, to_seconds
from trueact._engine.attempt import consult
from trueact._engine.call import ToolCall
from trueact._engine.outcomes import Answer, Outcome, Value
from trueact._engine.plugins import Interceptor
from trueact._failures.conventions import is_pause
from trueact._ledger.record import State
from trueact._runtime import clock
from trueact._values.codec import encode_or_none
from trueact.recovery._approval import require_approval
from trueact.recovery._dated import Dated, announce, is_within
from trueact.recovery._last_good import is_withdrawn, key_for, last_good


class Standby(Interceptor):
    """The fallback of one call."""

    _key: str | None = None

    def __init__(self, call: ToolCall, fallback: Fallback) -> None:
        self._call, self._tool, self._arguments = call, call.tool, call.arguments
        self._fallback, self._max_age = fallback, to_seconds(fallback.max_age)
        self._began = clock.current.now()

    def refusal(self) -> None:
        """By now its caller is known, and the tool has yet to change its arguments."""
        self._key = self._find_key() if self._tool.fallback is None else None

    async def outcome(self, outcome: Outcome) -> Outcome:
        if (dated := await self._stand_in(outcome)) is None:
            return outcome
        done = replace(outcome.record, state=State.APPLIED)
        return Outcome(Answer.RESULT, done, result=Value(dated, None))

    async def _stand_in(self, outcome: Outcome) -> Dated[Any] | None:
        """What to give in place of the call's own answer, if anything."""
        attempt = outcome.attempt
        if outcome.answer is Answer.RESULT and outcome.result is not None:
            last_good.keep(self._key, outcome.result.value, self._began)
            return None
        if attempt is not None and attempt.is_pause:
            return None
        error = attempt.error if attempt is not None and attempt.retryable else None
        if error is None or is_withdrawn(error):
            last_good.forget(self._key)
            return None
        is_cached = self._tool.fallback is None
        dated = await (self._cached(error) if is_cached else self._switched(error))
        if dated is not None:
            announce(dated, self._tool.label, "use_cached" if is_cached else "switch_tool")
        return dated

    async def _cached(self, error: BaseException) -> Dated[Any] | None:
        find = last_good.find
        dated = find(self._key, self._max_age)
        if dated is not None and self._fallback.changes:
            await self._ask("use an earlier result")
            dated = find(self._key, self._max_age)  # A person takes time.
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
            dated = await consult(self._call, other, self._arguments.snapshot())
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
            if is_within(dated.as_of.timestamp(), self._max_age):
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
            self._call.runtime,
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
        personal = {name: self._arguments.values.get(name) for name in tool.personal}
        key = key_for(tool.name, given, receiver, personal or self._call.injected, self._call.login)
        if key is None:
            log_once(
                "trueact.result_not_kept",
                tool=tool.label,
                advice="To fall back on its last result, a read needs `with trueact.run(...)`"
                " on its own thread, plain data for arguments, and a trueact_id on an object with"
                " __slots__.",
            )
        return key
