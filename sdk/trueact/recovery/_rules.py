"""A recovery rule: when it applies, when it does not, and what to do."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Family = Literal[
    "timeout",
    "rate_limit",
    "auth_permission",
    "not_found",
    "invalid_input",
    "server_unavailable",
    "connection",
    "execution_failure",
    "business_rule",
]
# These may pass by themselves.
PASSING: tuple[Family, ...] = ("timeout", "rate_limit", "server_unavailable", "connection")
# These leave a write's effect unknown.
UNSETTLED: tuple[Family, ...] = (*PASSING, "execution_failure")
Remedy = Literal[
    "retry", "fix_arguments", "call_first", "switch_tool", "use_cached", "ask_user", "stop"
]
Change = Literal["cost", "permission", "scope"]


@dataclass(frozen=True, slots=True)
class Situation:
    """A tool's error, as a trace shows it or as it is happening."""

    tool: str
    family: Family
    message: str
    is_write: bool
    failures: int = 1  # How often this same call has failed in the run, counting this time.
    succeeded: Collection[str] = ()  # The tools that have worked so far in this run.


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Condition(_Table):
    """Holds if every field that is set matches the situation."""

    tool: str | None = None  # A glob for the failed tool's name.
    family: Family | None = None
    message: str | None = None  # Text in the error, ignoring case. `*` matches any text.
    is_write: bool | None = None
    failures: Annotated[int, Field(ge=1)] | None = None  # The fewest failures of this call.
    after: str | None = None  # A glob for a tool that has already worked.

    def holds(self, situation: Situation) -> bool:
        return (
            fnmatchcase(situation.tool, self.tool or "*")
            and self.family in (None, situation.family)
            and self.is_write in (None, situation.is_write)
            and situation.failures >= (self.failures or 0)
            and _has_in_order(situation.message.lower(), (self.message or "").lower().split("*"))
            and (not self.after or any(fnmatchcase(t, self.after) for t in situation.succeeded))
        )


class Side(_Table):
    count: int = 0
    places: tuple[str, ...] = ()  # A sample of the runs, each as "file:trace:message".


class Evidence(_Table):
    """The runs that met the error and took this action, split by whether it went well."""

    model_config = ConfigDict(populate_by_name=True)

    for_: Side = Field(default=Side(), alias="for")
    against: Side = Side()


class Rule(_Table):
    id: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
    when: Condition
    unless: tuple[Condition, ...] = ()  # The rule does not apply if any of these holds.
    action: Remedy
    tool: str | None = None  # The other tool, for `call_first` and `switch_tool`.
    arguments: tuple[str, ...] = ()  # The arguments to correct, or to ask the user about.
    wait: Annotated[float, Field(ge=0, le=300)] | None = None  # For `retry`, in seconds.
    # The oldest data that `use_cached` may give, in seconds.
    max_age: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    changes: tuple[Change, ...] = ()  # What the action changes. A person must agree to it first.
    advice: str = ""  # Given to the model with the error.
    verdict: Literal["helpful", "harmful", "unproven"] | None = None  # Set by `recovery test`.
    evidence: Evidence = Evidence()

    def applies(self, situation: Situation) -> bool:
        return self.when.holds(situation) and not any(c.holds(situation) for c in self.unless)


def _has_in_order(text: str, pieces: list[str]) -> bool:
    start = 0
    for piece in pieces:
        if (start := text.find(piece, start)) < 0:
            return False
        start += len(piece)
    return True
