"""A tool with no decorator and no policy: it gets a span and chaos, and is run once as it is."""

import functools
from dataclasses import replace

from trueact._core.errors import TrueactError
from trueact._core.logs import log_once
from trueact._decorator.findings import Sighting, cut_off
from trueact._decorator.observe import is_part_of_enforced_work
from trueact._engine import attempt as attempts
from trueact._engine.call import ToolCall
from trueact._engine.claim import Claim
from trueact._engine.context import dispatching
from trueact._engine.identity import unrecorded
from trueact._engine.lookups import is_lookup
from trueact._engine.outcomes import Answer, Call, Delivery
from trueact._ledger.record import Ending, State

_STATES = {
    Ending.RETURNED: State.APPLIED,
    Ending.AMBIGUOUS: State.IN_DOUBT,
    Ending.SLIP: State.IN_DOUBT,
}
_DOUBT = Call(tool="", outcome="reported", effect="unknown")


def note_doubt() -> None:
    """The tool that is running may have had an effect, whatever it goes on to return."""
    if (dispatch := dispatching.get()) is not None:
        dispatch.calls.append(_DOUBT)


class Unprotected(ToolCall):
    is_enforced = is_protected = False

    @functools.cached_property
    def is_observed(self) -> bool:  # type: ignore[override]
        return self.settings.is_observing and not is_part_of_enforced_work()

    async def carry_out(self) -> Delivery:
        # It may be a write, so a success with other arguments makes no failure good.
        self.identity = unrecorded(self.tool, f"{self.tool.name} {self.arguments.outline()}")
        self.claim = Claim(self.identity, self.runtime, None)
        attempt = await attempts.run(self)
        for interceptor in self.interceptors:
            await interceptor.outcome(self.outcome(Answer.AS_ATTEMPTED))
        is_doubted = (dispatch := dispatching.get()) is not None and _DOUBT in dispatch.calls
        state = State.IN_DOUBT if is_doubted else _STATES.get(attempt.ending, State.FAILED)
        if attempt.is_pause:
            entry = self.entry(None, state, None)
        elif state is State.APPLIED:
            entry = self.entry("success", state, None)
        else:
            entry = self.entry("reported", state, attempt.error)
        if self.is_observed and (attempt.writes or not self._has_verified_step()):
            entry = Sighting(self, attempt, is_lookup(self)).label(entry)
        elif isinstance(attempt.error, TrueactError):
            # The verified call inside has its own entry in the run, and knows the effect.
            entry = replace(entry, _is_step=True)
        elif state is not State.FAILED and not attempt.is_pause and not is_lookup(self):
            self._note_write(self.identity.subject)
        delivery = Delivery.of(attempt)
        self.report(replace(entry, key=None), delivery)
        return delivery

    def _interrupted(self, error: BaseException) -> Call:
        return cut_off(self, super()._interrupted(error), is_lookup(self))

    def _note_write(self, subject: str) -> None:
        if self.run is None or self._has_verified_step():
            return
        if subject in self.run._unprotected_writes:
            advice = (
                "It ran twice with the same arguments, and nothing protects it. If it writes, give"
                ' it @verified or a policy. If it only reads, give it Policy(kind="read").'
            )
            log_once("trueact.unprotected_repeat", tool=self.tool.label, advice=advice)
        self.run._unprotected_writes.add(subject)

    def _has_verified_step(self) -> bool:
        dispatch = dispatching.get()
        return dispatch is not None and any(call.key for call in dispatch.calls)
