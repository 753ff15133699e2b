"""How one try of a tool ended, and what may safely follow it whatever a rule says."""

import json
from dataclasses import dataclass
from functools import cached_property

from pydantic_core import to_jsonable_python

from trueact import _failures
from trueact._core.errors import TrueactError
from trueact._core.policy import Policy
from trueact._engine.context import active_run
from trueact._engine.outcomes import Call, Delivery
from trueact._failures.conventions import is_pause
from trueact.recovery._families import classify
from trueact.recovery._rules import Family

# The service said no. Any other error may have come after the write.
_REJECTIONS = ("auth_permission", "not_found", "invalid_input", "business_rule")


@dataclass(frozen=True)
class Ending:
    delivery: Delivery
    calls: list[Call]  # The tool's own is the last, after any that it made.
    policy: Policy | None

    @property
    def is_write(self) -> bool:
        return self.policy is None or self.policy.kind not in ("read", "idempotent")

    @property
    def worked(self) -> bool:
        if self.delivery.error is not None or not self.calls:
            return False
        return self.calls[-1].outcome in ("success", "silent")

    @property
    def is_open_to_rules(self) -> bool:
        """Trueact's own answers and a framework's pauses are final, even inside another error."""
        if self.worked or not self.calls or self.calls[-1].outcome is None:
            return False
        return not _is_final(self.delivery.error)

    @cached_property
    def message(self) -> str:
        error, value = self.delivery.error, self.delivery.value
        try:
            if error is not None:
                return f"{_failures.label(error)}: {error}"
            if isinstance(value, str):
                return value
            return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
        except Exception:
            return type(value if error is None else error).__name__

    @cached_property
    def family(self) -> Family:
        return classify(self.message if self.delivery.error is None else self.delivery.error)

    @property
    def is_rejection(self) -> bool:
        return self.family in _REJECTIONS

    @property
    def may_have_written(self) -> bool:
        """Whether a second try, or another way, could double an effect."""
        *steps, own = self.calls
        if any(step.reference and step.effect != "absent" for step in steps):
            return True
        if not self.is_write:
            return False
        if own.effect != "absent" and (own.outcome == "reported" or own.reference):
            return True
        run, error = active_run(), self.delivery.error
        is_ambiguous = error is not None and _failures.is_ambiguous(error)
        if self.policy is not None:
            return not (is_ambiguous or self.is_rejection)  # The protocol settled the former.
        earlier = (call for call in (run.calls if run else ()) if call._subject == own._subject)
        return is_ambiguous or not self.is_rejection or any(c.effect == "unknown" for c in earlier)

    @property
    def may_be_resent(self) -> bool:
        """A write needs proof: a second request, or a bug, can say no after the first landed."""
        if self._would_verify_a_repeat:
            return True
        error = self.delivery.error
        is_settled = self.policy is not None and error is not None and _failures.is_ambiguous(error)
        return (is_settled or not self.is_write) and not self.may_have_written

    @property
    def _would_verify_a_repeat(self) -> bool:
        """Whether the very same call, made again, would be sent only once proven absent."""
        policy, effects = self.policy, {call.effect for call in self.calls if call.reference}
        can_check = policy and policy.postcondition and policy.settle is not None
        return bool(can_check and active_run()) and effects == {"absent"}


def _is_final(error: BaseException | None) -> bool:
    """Not by `_failures.chain`, which leaves out Trueact's own errors."""
    pending, seen = [error], set()
    while pending:
        if (link := pending.pop()) is None or id(link) in seen:
            continue
        if isinstance(link, TrueactError) or is_pause(link):
            return True
        seen.add(id(link))
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        pending += [link.__cause__ or link.__context__, *members]
    return False
