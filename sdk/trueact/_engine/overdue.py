"""A sync attempt that outlives `Retry.timeout` is still running on its thread.

The caller may go, but the claim stays until the attempt ends, so it is never overlapped.
"""

import contextlib
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from trueact._engine import attempt, check, intent
from trueact._engine.claim import Overtaken, Stopped
from trueact._engine.decide import Situation
from trueact._engine.outcomes import Answer, Attempt, Outcome, Seen, Why
from trueact._ledger.record import Ending, State

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall


class CallerLeft(Exception):
    """Answer the caller now. The rest of the call has moved to the background."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


async def outwait(call: "ToolCall", running: Future[Attempt], is_repair: bool) -> Attempt:
    """The attempt, if it ends before its effect shows or the deadline comes."""
    claim, runtime, now = call.claim, call.runtime, call.runtime.clock.monotonic
    is_worth_waiting = check.is_possible(call) or call.resend_is_safe()
    pauses, reading = check.pauses(call.tool.settle), await check.once(call)
    while is_worth_waiting and reading.seen is not Seen.HOLDS and now() < call.deadline:
        if await runtime.wait(running, max(0.0, min(next(pauses), call.deadline - now()))):
            return attempt.with_steps(call, running.result())
        reading = await check.once(call)
    if reading.seen is Seen.HOLDS and reading.pending is None:
        claim.record.caller_told = claim.record.checked = True
        claim.keep(claim.result or reading.result)
        told = Outcome(
            Answer.RESULT, replace(claim.record, state=State.APPLIED), result=claim.result
        )
    else:
        claim.hold_rewordings()
        told = replace(call.outcome(Answer.IN_DOUBT, Why.STILL_RUNNING), record=claim.record.copy())
    is_noted = await _note_leaving(call)

    async def await_its_end() -> Situation:
        pauses, is_over = check.pauses(None), is_noted
        while not is_over:
            is_over = await _note_leaving(call) or await runtime.wait(running, next(pauses))
        await runtime.wait(running, None)
        late = attempt.with_steps(call, running.result())
        call.deadline = now() + call.tool.deadline
        claim.log_late(late.ending)
        situation, record = call.after(late, is_repair), claim.record
        if not record.was_told_early:
            return situation
        if await intent.may_be_undone(call, record):
            return Situation.MAYBE_UNDONE
        # The attempt may have rolled its effect back, and then a person must hear.
        record.is_expected = record.doubt = True
        return situation if late.ending is Ending.RETURNED else Situation.AMBIGUOUS

    claim.is_attended = False
    runtime.carry_on(lambda _: call.conclude(call.tool.deadline, await_its_end))
    raise CallerLeft(told)


async def _note_leaving(call: "ToolCall") -> bool:
    """Until this is on disk, other conversations take the call for a healthy one and go ahead."""
    try:
        with contextlib.suppress(Overtaken):  # Finishing will deal with that.
            await call.claim.save(durable=True)
    except Stopped:
        return False
    return True
