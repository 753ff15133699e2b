"""The options of `instrument`, and the part of them that a framework's native form takes."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from trueact._core import application
from trueact._core.errors import ConfigError
from trueact._core.policy import Approve, Policy
from trueact._core.settings import is_observing, variable
from trueact._engine import registry
from trueact.models._guard import Guard
from trueact.recovery import _approval

if TYPE_CHECKING:
    from trueact._spec.live import LiveSpec
    from trueact.recovery._apply import LiveRules

Judge = Callable[[str, str], bool | Awaitable[bool]]


@dataclass(frozen=True, slots=True)
class Options:
    policies: Mapping[str, Policy] = field(default_factory=dict)
    disclose: bool | None = None  # `None` leaves it to `instrument`, and else to the mode.
    judge: Judge | None = None
    guard: Guard | None = None
    spec: "LiveSpec | None" = None
    rules: "LiveRules | None" = None
    approve: Approve | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.policies, Mapping) or not all(
            isinstance(pattern, str) and isinstance(policy, Policy)
            for pattern, policy in self.policies.items()
        ):
            raise ConfigError(
                'policies maps tool names or globs to policies: {"send_*": Policy()}.'
            )
        if not isinstance(self.disclose, bool | None):
            raise ConfigError("disclose is True or False.")
        if self.policies:
            registry.policies_in_use = True
            registry.policies_enforce |= "enforce" in (each.mode for each in self.policies.values())
            application.note()
        if self.judge is not None and not callable(self.judge):
            raise ConfigError("judge is a function of (answer, notice) that returns True or False.")
        if self.approve is not None and not callable(self.approve):
            raise ConfigError("approve is a function of a question that returns True or False.")

    @property
    def discloses(self) -> bool:
        return not is_observing() if self.disclose is None else self.disclose

    def title_of(self, tool: str) -> str | None:
        decorated = registry.tool_named(tool)
        policy = decorated.policy if decorated else self.policy_for(tool)
        return policy.title if policy else None

    def policy_for(self, tool: str) -> Policy | None:
        """The policy under the tool's own name, or else under the first glob that matches it."""
        matching = (policy for glob, policy in self.policies.items() if fnmatchcase(tool, glob))
        return self.policies.get(tool) or next(matching, None)


_instrumented = Options()


def to_options(
    policies: Mapping[str, Policy] | None,
    disclose: bool | None = None,
    judge: Judge | None = None,
    guard: Guard | bool = False,
) -> Options:
    """From the keywords that `instrument` and the native forms share."""
    if not isinstance(guard, Guard | bool):
        raise ConfigError("guard is True, or a trueact.models.Guard.")
    policies = {} if policies is None else policies
    return Options(policies, disclose, judge, Guard() if guard is True else guard or None)


def set_instrumented(options: Options) -> None:
    global _instrumented
    _instrumented, _approval.default_approve = options, options.approve


def in_force(native: Options | None = None) -> Options:
    """A native form's options, over those of `instrument`."""
    if native is None:
        return _instrumented
    rest = {k: v for k, v in _instrumented.policies.items() if k not in native.policies}
    return Options(
        {**native.policies, **rest},
        _instrumented.disclose if native.disclose is None else native.disclose,
        native.judge or _instrumented.judge,
        native.guard or _instrumented.guard,
        _instrumented.spec,
        _instrumented.rules,
        approve=_instrumented.approve,
    )


def to_spec(path: str | os.PathLike[str] | None) -> "LiveSpec | None":
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise ConfigError("spec is the path of a spec file.")
    from trueact._spec.live import LiveSpec
    from trueact._spec.rules import load_spec

    return LiveSpec(load_spec(path))


def to_rules(path: str | os.PathLike[str] | None) -> "LiveRules | None":
    """Those of `TRUEACT_RULES`, or else of `path`."""
    if not isinstance(path, str | os.PathLike | None):
        raise ConfigError("rules is the path of a file of recovery rules.")
    if (path := variable("TRUEACT_RULES") or path) is None:
        return None
    from trueact.recovery._apply import LiveRules
    from trueact.recovery._file import load_rules

    rules = [rule for rule in load_rules(Path(path)) if rule.verdict != "harmful"]
    if (current := _instrumented.rules) and current.rules == rules:
        return current  # Keeps what it remembers.
    return LiveRules(rules) if rules else None
