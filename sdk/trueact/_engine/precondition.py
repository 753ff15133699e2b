"""Whether a call may start at all."""

import contextlib
from contextvars import ContextVar
from typing import TYPE_CHECKING

from trueact import _failures
from trueact._core.errors import Refused, TrueactError
from trueact._engine import attempt
from trueact._engine.answers import signed
from trueact._engine.context import dispatching, setting
from trueact._engine.outcomes import Attempt
from trueact._failures.conventions import is_pause
from trueact._ledger.record import Ending

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall

# The call whose precondition is running, for one that must know more than the values.
vetted: ContextVar["ToolCall | None"] = ContextVar("trueact_vetted", default=None)
# The same, once it is about to be sent. Until then, it may turn out to be a replay.
sending: ContextVar["ToolCall | None"] = ContextVar("trueact_sending", default=None)


async def last_word(call: "ToolCall") -> Attempt | None:
    """Ask again, now that the call is known to be no replay.

    A person's yes is good for one call, and a spec may have taken this one for a repeat.
    """
    claim, dispatch = call.claim, dispatching.get()
    is_new = call.is_recorded and not (call.outer or claim.record.attempts or claim.was_refuted)
    admit = dispatch.admit_as_new if dispatch and is_new else None
    if not (admit or call.is_approved_by_a_person):
        return None
    await claim.save()  # So that only the caller that will send asks.
    refused: TrueactError | None = None
    try:
        if admit:
            await call.runtime.ask(admit)
    except TrueactError as error:
        refused = error
    if call.is_approved_by_a_person and not refused:
        with setting(sending, call):
            refused = await refusal(call, claim.record.id)
    if refused is None:
        return None
    return Attempt(Ending.NO_EFFECT, error=refused, label=type(refused).__name__)


async def refusal(call: "ToolCall", reference: str) -> Refused | None:
    tool = call.tool
    for interceptor in call.interceptors:
        if words := interceptor.refusal():
            return signed(Refused(words), tool, reference, "")
    if tool.precondition is None:
        return None
    token, cause = vetted.set(call), None
    try:
        verdict = await attempt.consult(call, tool.precondition, call.arguments.snapshot())
    except Refused as refused:
        return refused
    except Exception as error:
        if is_pause(error) or _failures.is_interruption(error):
            raise
        verdict, cause = f"its precondition raised {_failures.label(error)}", error
    finally:
        with contextlib.suppress(ValueError):  # A dropped coroutine closes in another context.
            vetted.reset(token)
    if verdict is True:
        return None
    reason = verdict if verdict and isinstance(verdict, str) else "its precondition is not met"
    refused_here = Refused(
        f"{tool.label} was refused: {reason.rstrip('.')}. Nothing was sent. Do not try to get"
        " around this; tell the user."
    )
    refused_here.__cause__ = cause
    return signed(refused_here, tool, reference, "Its precondition did not return True.")
