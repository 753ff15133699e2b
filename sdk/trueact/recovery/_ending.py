"""How one try of a tool ended, and what may safely follow it whatever a rule says."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from pydantic_core import to_jsonable_python

from trueact import _failures
from trueact._call import Call
from trueact._conventions import is_pause
from trueact._errors import TrueactError
from trueact._invocation import Delivery
from trueact._policy import Policy
from trueact._run import active_run
from trueact.recovery._families import classify
from trueact.recovery._rules import Family

# The service said no. Any other error may have come after the write.
_REJECTIONS = ("auth_permission", "not_found", "invalid_input", "business_rule")
_ERROR_TEXT = re.compile(r"\s*\w{0,50}Error ?:")


@dataclass(frozen=True)
class Ending:
    delivery: Delivery
    calls: list[Call]  # The tool's own is the last, after any that it made.
    policy: Policy | None

    @property
    def is_read(self) -> bool:
        return self.policy is not None and self.policy.kind == "read"

    @property
    def is_write(self) -> bool:
        return self.policy is None or self.policy.kind not in ("read", "idempotent")

    @property
    def worked(self) -> bool:
        if self.delivery.error is not None or not self.calls:
            return False
        is_recorded = self.calls[-1].reference is not None  # Then the ledger's word stands.
        has_returned = self.calls[-1].outcome in ("success", "silent")
        return has_returned and (is_recorded or not _reads_as_error(self.delivery.value))

    @property
    def is_open_to_rules(self) -> bool:
        """Trueact's own answers and a framework's pauses are final, even inside another error."""
        if self.worked or not self.calls or self.calls[-1].outcome is None:
            return False
        error = self.delivery.error
        links = _failures.chain(error) if error is not None else ()
        return not any(isinstance(link, TrueactError) or is_pause(link) for link in links)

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
    def may_have_written(self) -> bool:
        """Whether a second try, or another way, could double an effect."""
        *steps, own = self.calls
        if any(step.reference and step.effect != "absent" for step in steps):
            return True
        if not self.is_write:
            return False
        if own.outcome == "reported" and own.effect != "absent":
            return True
        policy, error = self.policy, self.delivery.error
        if error is not None and _failures.is_ambiguous(error):
            return policy is None  # Otherwise the protocol has proved it absent.
        if policy and policy.postcondition and policy.settle is not None and active_run():
            return False  # A repeat verifies first.
        return self.family not in _REJECTIONS


def _reads_as_error(value: object) -> bool:
    if isinstance(value, Mapping):
        return isinstance(error := value.get("error"), str) and bool(error)
    return isinstance(value, str) and bool(_ERROR_TEXT.match(value))
