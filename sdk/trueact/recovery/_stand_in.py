"""The `use_cached` of a rule: the last good result in place of a failed read's."""

from typing import Any

from opentelemetry import trace

from trueact._engine.context import active_run
from trueact._engine.registry import tool_of
from trueact._engine.requests import Request
from trueact.recovery._dated import Dated, announce
from trueact.recovery._ending import Ending
from trueact.recovery._last_good import is_withdrawn, key_for, last_good
from trueact.recovery._rules import Rule


def cache_key(request: Request) -> str | None:
    tool = tool_of(request.function)
    function = tool.function if tool else request.function
    receiver = getattr(request.function, "__self__", function)
    arguments = {"target": request.target, "given": request.arguments}
    return key_for(request.name, arguments, receiver, request.injected, request.login)


def remember(key: str | None, ending: Ending, began: float) -> None:
    if ending.worked:
        last_good.keep(key, ending.delivery.value, began)
    elif not ending.is_open_to_rules or ending.is_rejection or is_withdrawn(ending.delivery.error):
        last_good.forget(key)  # Old data would undo a revocation or a deletion.


def stand_in(rule: Rule, tool: str, ending: Ending, key: str | None) -> Dated[Any] | None:
    if rule.action != "use_cached" or (ending.policy and ending.policy.fallback):
        return None  # A rule must not get round the `max_age` and `changes` of a tool's own.
    if (dated := last_good.find(key, rule.max_age or 0.0)) is None:
        return None
    announce(dated, tool, "use_cached", trace.INVALID_SPAN)  # The rule has an event of its own.
    if (run := active_run()) is not None:
        # The notice now speaks of the stand-in, and not of a failure.
        run._amend(lambda call: call is ending.calls[-1], outcome="success", error=None)
    return dated
