"""Observe mode: run the tool once, as if undecorated, and check it in the background."""

import atexit
import contextlib
import functools
import time
from concurrent import futures
from dataclasses import replace
from typing import Any

from trueact._call import Call
from trueact._commands import Attempt, Intent, Send, Value
from trueact._digest import provider_key
from trueact._driver import Driver
from trueact._errors import ConfigError
from trueact._forking import in_child
from trueact._identity import unrecorded
from trueact._invocation import Delivery, Invocation
from trueact._record import Ending, State
from trueact._runtimes import Blocking
from trueact._settings import current_ledger
from trueact._telemetry.export import flush

_MAX_BACKGROUND_CHECKS = 256
_EXIT_PATIENCE = 10.0

_checks: set[Any] = set()
in_child(_checks.clear)


class Observed(Invocation):
    async def deliver(self) -> Delivery:
        # A framework would end its own span before the check had a verdict to put on it.
        self._trace.may_borrow = self._tool.postcondition is None
        return await super().deliver()

    async def _carry_out(self) -> Delivery:
        tool, performer = self._tool, self._performer
        performer.timeout, performer.is_recorded = None, False
        self._identity = identity = unrecorded(tool)
        record = identity.intent.draft
        if tool.policy.kind != "read":
            self._identity = replace(identity, subject=f"{tool.name} {self._arguments.outline()}")
            with contextlib.suppress(ConfigError):
                self._arguments.freeze()
        record.key, record.arguments = provider_key(record.id, "", 0), self._arguments.stored
        frame = self._frame
        if frame is not None and tool.policy.kind != "read":
            if frame.steps_done and frame.between_steps is not None:
                frame.between_steps()
            frame.steps_done += 1
        saboteur = self._enlist_chaos(identity.intent)
        if await self._refusal(record.id):
            self._trace.would_refuse()
        if tool.before is not None and isinstance(before := await performer.before(record), Value):
            record.before = before.stored
        record.attempts = 1
        attempt = await performer.send(Send(record))
        if saboteur is not None:
            await saboteur.finish()
        await self._check(attempt, identity.intent)
        return Delivery.of(attempt)

    async def _check(self, attempt: Attempt, intent: Intent) -> None:
        postcondition, result = self._tool.postcondition, Delivery.of(attempt).value
        # A thread outlives the event loop, so use one unless the postcondition needs the loop.
        runtime = self._runtime if postcondition and postcondition.is_async else Blocking()
        self._performer.runtime = runtime
        driver = Driver(self._tool.rules, intent, current_ledger, runtime, self._performer)
        check = functools.partial(driver.run, driver.machine.observe(attempt))
        if postcondition is None:
            self._report(self._describe(attempt, await check()), result)
            return
        returned, ended_at = attempt.ending is Ending.RETURNED, time.time_ns()
        unchecked = self._describe(attempt, State.UNVERIFIED if returned else State.IN_DOUBT)
        if attempt.passes or len(_checks) >= _MAX_BACKGROUND_CHECKS:
            self._report(unchecked, result)
            return
        run = None if self._is_probe else self._run
        revise = run._add_unchecked(unchecked) if run is not None else None

        def conclude(done: Any) -> None:
            failed = done.cancelled() or done.exception() is not None
            call = unchecked if failed else self._describe(attempt, done.result())
            self._trace.end(call, result, ended_at)
            if revise is not None:
                revise(call)
            _checks.discard(done)

        _wait_at_exit()
        started = runtime.start(check)
        _checks.add(started)
        started.add_done_callback(conclude)

    def _describe(self, attempt: Attempt, state: State) -> Call:
        if attempt.passes:
            return self._call(None, State.SUSPENDED, None)
        if attempt.ending is not Ending.RETURNED:
            is_read = self._tool.policy.kind == "read"
            return self._call("reported", State.FAILED if is_read else state, attempt.error)
        if state in (State.APPLIED, State.UNVERIFIED):
            return self._call("success", state, None)
        return replace(self._call("silent", state, None), error="refuted")


@functools.cache
def _wait_at_exit() -> None:
    """A short script would otherwise end before its calls were tagged."""

    @atexit.register
    def wait() -> None:
        give_up = time.monotonic() + _EXIT_PATIENCE
        while time.monotonic() < give_up and any(
            isinstance(check, futures.Future) for check in list(_checks)
        ):
            time.sleep(0.01)
        flush()
