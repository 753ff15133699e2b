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
    failures: int = 1  # Of this very call in this run, this one included.
    succeeded: Collection[str] = ()  # The tools that have worked so far in this run.


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Condition(_Table):
    """Holds if all that it gives holds."""

    tool: str | None = None  # A glob.
    family: Family | None = None
    message: str | None = None  # Words in the error, in any case. `*` stands for anything.
    is_write: bool | None = None
    failures: Annotated[int, Field(ge=1)] | None = None  # At least this many.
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
    places: tuple[str, ...] = ()  # Some of them, each as "file:trace:message".


class Evidence(_Table):
    """Runs that met the error and took this action: those that went well, and the others."""

    model_config = ConfigDict(populate_by_name=True)

    for_: Side = Field(Side(), alias="for")
    against: Side = Side()


class Rule(_Table):
    id: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
    when: Condition
    unless: tuple[Condition, ...] = ()  # Any one of them sets the rule aside.
    action: Remedy
    tool: str | None = None  # For `call_first` and `switch_tool`.
    arguments: tuple[str, ...] = ()  # Those to look at, or to ask the user about.
    wait: Annotated[float, Field(ge=0, le=300)] | None = None  # For `retry`, in seconds.
    max_age: Annotated[float, Field(gt=0)] | None = None  # For `use_cached`, in seconds.
    changes: tuple[Change, ...] = ()  # If any, a person must agree first.
    advice: str = ""  # For the model.
    verdict: Literal["helpful", "harmful", "unproven"] | None = None  # From `recovery test`.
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
