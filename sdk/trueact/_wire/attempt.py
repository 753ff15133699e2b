"""Watching one attempt, and what its writes mean for the call."""

from dataclasses import replace
from typing import Any

from trueact import _failures
from trueact._core import patches
from trueact._core.policy import Watch
from trueact._engine.call import ToolCall
from trueact._engine.outcomes import Attempt, Sent
from trueact._engine.plugins import Listener, Watcher
from trueact._failures.witness import running
from trueact._ledger.record import Ending
from trueact._runtime.runtimes import Job
from trueact._values.free_text import path_for_display
from trueact._values.secrets import Spellings, masked, spellings_of
from trueact._wire import sql, unwatched_clients
from trueact._wire.writes import Fate, HeldBack, Write, Writes


class Wire(Watcher):
    """With a call that is neither enforced nor observed, it only lets chaos at the requests."""

    _has_held_back = False
    writes_type = Writes

    def __init__(self, call: ToolCall) -> None:
        policy = call.tool.policy
        if patches.on_loan:
            patches.mend()
        self._call, self._is_write = call, policy.kind == "write"
        reads = policy.watch.reads if type(policy.watch) is Watch else ()
        self._writes = self.writes_type(reads, holds_back=call.is_enforced and self._is_write)
        self._token = running.set(self._writes)

    async def attempt(self, send: Job[Any]) -> Any:
        try:
            return await send()
        except BaseException as error:
            if not _was_held_back(error):
                raise
            self._has_held_back = True
            raise _in_place_of(error) from None
        finally:
            self._writes.is_open = False

    def ending(self, attempt: Attempt) -> Attempt:
        seen, call = self._writes, self._call
        try:  # noqa: SIM105
            running.reset(self._token)  # Only now, since `unsent` has had to ask.
        except ValueError:  # A dropped coroutine is closed in another context.
            pass
        if attempt.ending is Ending.RETURNED:
            # After a failure, steps are replayed and a transaction is rolled back.
            has_steps = call.steps is not None and call.steps.had_effect
            seen.has_other_effects |= has_steps or bool(seen.notes and sql.is_pending(seen))
        seen.is_open, seen.sabotage = False, None  # A connection's context may keep `seen`.
        seen.notes = {}
        if not (call.is_enforced or call.is_observed):
            return attempt
        if not seen.all:
            return self._with_none_seen(attempt)
        writes = seen.settled()
        attempt = self._meaning(attempt, writes)
        secrets = spellings_of(call.arguments.secret_texts())
        shown: dict[object, Sent] = {}  # A batch is worded once.
        for write in writes:
            if (look := (write.method, write.host, write.path, write.fate)) not in shown:
                shown[look] = _shown(write, secrets)
        sent = (shown[each.method, each.host, each.path, each.fate] for each in writes)
        return replace(attempt, writes=tuple(sent))

    def _with_none_seen(self, attempt: Attempt) -> Attempt:
        call, error = self._call, attempt.error
        if self._writes.has_other_effects:
            return attempt
        if attempt.result is not None and attempt.result.value is False:
            is_unjudged = attempt.ending is Ending.RETURNED and call.tool.policy.failed is None
            attempt.is_provisional = is_unjudged and not unwatched_clients.are_in_reach(call)
        is_a_steps = error is not None and call.steps and error is call.steps.absent_error
        is_doubted = attempt.ending is Ending.AMBIGUOUS and self._is_write
        if is_a_steps and is_doubted and not self._is_doubted_elsewhere(attempt):
            # It looks ambiguous, but that step's requests were seen to do nothing.
            return replace(attempt, ending=Ending.ERROR, retryable=False)
        return attempt

    def _meaning(self, attempt: Attempt, writes: list[Write]) -> Attempt:
        """The table in docs/watching.md."""
        fates, last = {write.fate for write in writes}, writes[-1]
        returned = attempt.ending is Ending.RETURNED
        is_unsure = Fate.UNKNOWN in fates or None in fates or self._is_doubted_elsewhere(attempt)
        is_unsure |= self._writes.was_stopped_from_starting_over  # A thread may swallow that.
        has_landed = Fate.LANDED in fates or (self._writes.has_other_effects and not is_unsure)
        if attempt.is_pause:
            return replace(attempt, ending=Ending.AMBIGUOUS) if is_unsure else attempt
        if attempt.ending is Ending.CUT_OFF:
            return replace(attempt, landed=self._is_write and Fate.LANDED in fates)
        if attempt.ending is Ending.NO_EFFECT and self._bears_out_no_effect(attempt, writes):
            return attempt
        maybe = replace(attempt, ending=Ending.AMBIGUOUS, retryable=True, rejected=False)
        maybe.retry_after = max(attempt.retry_after or 0.0, last.retry_after or 0.0) or None
        maybe.is_swallowed, maybe.label = returned, attempt.label or "swallowed"
        if not self._is_write:  # Running it again is safe, so only a missed failure matters.
            if has_landed or not (returned or is_unsure):
                return maybe if attempt.ending is Ending.NO_EFFECT else attempt
        elif has_landed:
            if returned:
                is_lost = Fate.UNKNOWN in fates
                return replace(
                    attempt, landed=is_unsure, is_unconfirmed=is_unsure, lost_a_reply=is_lost
                )
            return replace(maybe, landed=True, retryable=False)
        if returned and Fate.UNKNOWN not in fates and None in fates:
            return replace(attempt, is_unconfirmed=True)  # It left a request to finish by itself.
        if is_unsure:
            return maybe
        # An undo that gets "409: already shipped" has not worked.
        is_excused = self._call.undoes is None or last.finds_it_done
        if returned and is_excused and _may_all_be_expected(writes):
            return attempt
        if unwatched_clients.are_in_reach(self._call):  # It may have done its work that way.
            return replace(attempt, is_unconfirmed=returned)
        return replace(
            maybe,
            ending=Ending.NO_EFFECT,
            retryable=last.fate is Fate.UNSENT,
            rejected=True,
            needs_check=_failures.unsent not in self._call.tool.no_effect,
        )

    def _bears_out_no_effect(self, attempt: Attempt, writes: list[Write]) -> bool:
        """An author knows the tool's own requests, but not what a client did behind its back."""
        if self._has_held_back or any(each.fate in (Fate.UNKNOWN, None) for each in writes[:-1]):
            return False
        # A transport error is about one request, and that cannot be one that landed.
        return not (attempt.retryable and any(each.fate is Fate.LANDED for each in writes))

    def _is_doubted_elsewhere(self, attempt: Attempt) -> bool:
        if attempt.error is None or attempt.ending is not Ending.AMBIGUOUS:
            return False
        return _failures.is_unwatched_doubt(attempt.error, self._call.outside_error)


class Apart(Listener):
    """A call inside a watched attempt: its checks, its ledger and its reads are not that one's."""

    def began(self) -> None:
        self._outer = running.get()
        running.set(None)

    def left(self) -> None:
        running.set(self._outer)


def _may_all_be_expected(writes: list[Write]) -> bool:
    """One "not found" excuses no other refusal. Of several tries, at any host, the last counts."""
    tries = {
        (each.method, each.path, each.detail): each for each in writes if not each.is_redirected
    }
    return writes[-1].may_be_expected and all(each.may_be_expected for each in tries.values())


def _was_held_back(error: BaseException) -> bool:
    if not isinstance(error, BaseExceptionGroup):
        return isinstance(error, HeldBack)
    held, rest = error.split(HeldBack)
    return held is not None and (rest is None or isinstance(rest, Exception))


def _in_place_of(held_back: BaseException) -> Exception:
    """The failure that was being retried, if Python has kept it. Callers expect an `Exception`."""
    first = held_back.__context__
    if isinstance(first, Exception) and _failures.is_ambiguous(first):
        return first
    while isinstance(held_back, BaseExceptionGroup):
        held_back = next(each for each in held_back.exceptions if _was_held_back(each))
    return ConnectionError(str(held_back))


def _shown(write: Write, secrets: Spellings) -> Sent:
    path = path_for_display(masked(write.path, secrets))
    # Requests are users' text, and this goes to terminals and exporters.
    parts = write.method, masked(write.host, secrets), path, str(write.fate or Fate.UNKNOWN)
    return Sent._make(ascii(part)[1:-1] for part in parts)
