"""`instrument(rules=...)`: acting on a tool's error as the first rule that applies says."""

import random
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from trueact import _failures
from trueact._core.errors import Refused
from trueact._core.logs import log
from trueact._core.policy import Policy
from trueact._core.settings import is_observing
from trueact._engine.context import Dispatch, active_run, open_frame
from trueact._engine.outcomes import Delivery
from trueact._engine.requests import Request, Response
from trueact._engine.run import Run
from trueact._runtime import clock
from trueact._runtime.runtimes import EventLoop, Raised, Runtime, running_loop
from trueact._telemetry.spans import Scope
from trueact._values.secrets import redacted_json, secrets_in
from trueact.recovery._approval import require_approval
from trueact.recovery._ending import Ending
from trueact.recovery._rules import Rule, Situation
from trueact.recovery._stand_in import cache_key, remember, stand_in

RETRIES = 3
_LONGEST_WAIT = 300.0
_MESSAGE_SHOWN = 2000
_URL_SECRETS = re.compile(r"(://)(?:[^\s/]*@)?([^\s?]*)(?:\?[^\s'\"]*)?")  # Login and query.

DOUBT = (
    "It may have taken effect. Do not say that it worked, repeat it or try it another way. Check"
    " whether it did, or tell the user that the outcome is unknown."
)
_TELL = "Do not say that it worked; tell the user that it failed."
ADVICE = {
    "retry": "Try the same call later, or tell the user that it failed.",
    "fix_arguments": "Correct {arguments}, then call it again.",
    "call_first": "Call {tool} first, then call this again.",
    # Only the framework knows whether this agent has that tool, and who must approve its use.
    "switch_tool": "Use {tool} instead.",
    "use_cached": "No earlier result can stand in for it. " + _TELL,
    "ask_user": "Ask the user how to go on.",
    "stop": "Do not call it again. " + _TELL,
}
# For the person who is asked: "May it ...?" To stop or to ask the user needs nobody's leave.
_PLANS = {
    "retry": "try again",
    "fix_arguments": "change its arguments",
    "call_first": "call {tool}",
    "switch_tool": "use {tool}",
    "use_cached": "use an earlier result",
}


@dataclass(slots=True)
class _Memory:
    """Of one run."""

    failures: Counter[str] = field(default_factory=Counter)
    succeeded: set[str] = field(default_factory=set)
    stopped: dict[str, Rule] = field(default_factory=dict)

    def stop(self, name: str, rule: Rule, ending: Ending) -> bool:
        """Not if the model was told to repeat an earlier call of this tool, to settle it."""
        run, tool = active_run(), ending.calls[-1].tool
        failures = run._unrecovered().values() if run else ()
        if run is None or any(
            c.tool == tool and c.reference and c.effect != "absent" for c in failures
        ):
            return False
        self.stopped[name] = rule
        return True


class LiveRules:
    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules
        self._memories: weakref.WeakKeyDictionary[Run, _Memory] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    async def carry(
        self,
        request: Request,
        state: Dispatch,
        policy: Policy | None,
        once: Callable[[], Any],
        runtime: Runtime,
    ) -> Response | Delivery:
        """Make the call with `once`. A `Delivery` is the tool's own answer, untouched."""
        if open_frame() is not None:  # A protected call must see its parts' errors as they are.
            return await _try(once, runtime)
        name, memory = request.name, self._memory()
        if (rule := memory.stopped.get(name)) is not None:
            _note(rule, name, "applied")
            return Response(error=f"{name} was refused. Nothing was sent. {ADVICE['stop']}")
        is_cached = policy is not None and policy.kind == "read" and self._may_cache(name)
        key = cache_key(request) if is_cached else None
        retries, approved = 0, set()
        while True:
            state.calls.clear()
            began = clock.current.now()
            ending = Ending(await _try(once, runtime), list(state.calls), policy)
            if key is not None:
                remember(key, ending, began)
            if ending.worked:
                memory.succeeded.add(name)
            if not ending.is_open_to_rules or not (rule := self._match(request, ending, memory)):
                return ending.delivery
            if is_observing():
                _note(rule, name, "observed")
                return ending.delivery
            has_stopped = rule.action == "stop" and memory.stop(name, rule, ending)
            is_safe = (
                ending.may_be_resent if rule.action == "retry" else not ending.may_have_written
            )
            if not is_safe:
                _note(rule, name, "applied" if has_stopped else "overruled")
                return _with_error(request, ending, DOUBT)
            if rule.id not in approved and (refusal := await _ask(rule, request, ending, runtime)):
                memory.stop(name, rule, ending)
                _note(rule, name, "not_approved")
                return _with_error(request, ending, str(refusal))
            approved.add(rule.id)
            if rule.action == "retry" and (wait := _wait(rule, ending, retries, runtime)) >= 0:
                _note(rule, name, "applied")
                await runtime.sleep(wait)
                retries += 1
                continue
            if (dated := stand_in(rule, name, ending, key)) is not None:
                _note(rule, name, "applied")
                return Response(str(dated), dated=dated)
            if rule.tool in memory.stopped or (rule.action == "stop" and not has_stopped):
                _note(rule, name, "advised")
                return _with_error(request, ending, _TELL)
            _note(rule, name, "applied" if has_stopped else "advised")
            return _with_error(request, ending, _advice(rule, ending))

    def _may_cache(self, tool: str) -> bool:
        return any(
            rule.action == "use_cached" and fnmatchcase(tool, rule.when.tool or "*")
            for rule in self.rules
        )

    def _memory(self) -> _Memory:
        if (run := active_run()) is None:
            return _Memory()
        with self._lock:
            return self._memories.setdefault(run, _Memory())

    def _match(self, request: Request, ending: Ending, memory: _Memory) -> Rule | None:
        call = repr((request.name, request.target, sorted(request.arguments.items())))
        with self._lock:
            memory.failures[call] += 1
            so_far = memory.failures[call], tuple(memory.succeeded)
        situation = Situation(request.name, ending.family, ending.message, ending.is_write, *so_far)
        return next((rule for rule in self.rules if rule.applies(situation)), None)


async def _try(once: Callable[[], Any], runtime: Runtime) -> Delivery:
    try:
        return Delivery(await runtime.call(once, is_async=isinstance(runtime, EventLoop)))
    except Exception as error:
        return Delivery(error=error.error if isinstance(error, Raised) else error)


def _wait(rule: Rule, ending: Ending, retries: int, runtime: Runtime) -> float:
    """Seconds until the next try, or -1 if there is to be none."""
    error = ending.delivery.error
    asked = (_failures.retry_after(error) if error is not None else None) or 0.0
    wait = max(asked, random.uniform(0.25, 0.5) * 2**retries if rule.wait is None else rule.wait)
    would_block = wait > 0 and not isinstance(runtime, EventLoop) and running_loop()
    return -1 if retries >= RETRIES or wait > _LONGEST_WAIT or would_block else wait


async def _ask(rule: Rule, request: Request, ending: Ending, runtime: Runtime) -> Refused | None:
    plan = _PLANS.get(rule.action, "").format(tool=rule.tool)
    if not plan:
        return None
    secrets = _secrets(request, ending)
    try:
        await require_approval(
            request.name, request.arguments, plan, rule.changes, runtime, secrets=secrets
        )
    except Refused as refusal:
        return refusal
    return None


def _secrets(request: Request, ending: Ending) -> list[str]:
    named = ending.policy.secrets if ending.policy else ()
    return [s for k, v in request.arguments.items() for s in secrets_in({k: v}, k in named)]


def _advice(rule: Rule, ending: Ending) -> str:
    arguments = ", ".join(rule.arguments) or "its arguments"
    words = ADVICE[rule.action].format(tool=rule.tool or "another tool", arguments=arguments)
    # A rule's own words for a cached result would describe something that did not happen.
    return words if rule.action == "use_cached" else f"{words} {rule.advice}".strip()


def _with_error(request: Request, ending: Ending, advice: str) -> Response:
    error, secrets = ending.delivery.error, _secrets(request, ending)
    message = ending.message[: 4 * _MESSAGE_SHOWN]
    if error is not None:  # Its author did not write it for a model.
        message = _URL_SECRETS.sub(r"\1\2", message)
    text = f"{request.name} failed: {redacted_json(message, secrets)[:_MESSAGE_SHOWN]}\n{advice}"
    return Response(error=text, cause=error if isinstance(error, Exception) else None)


def _note(rule: Rule, tool: str, how: str) -> None:
    """On the run's span, since the call's own has ended."""
    fields = {"rule": rule.id, "action": rule.action, "tool": tool, "how": how}
    log("info", "trueact.recovery", **fields)
    traced = run._listener if (run := active_run()) else None
    if isinstance(traced, Scope) and traced._is_recording():
        return traced._event("trueact.recovery", fields)
    scope = Scope()
    scope._open("trueact.recovery", {})
    scope._event("trueact.recovery", fields)
    scope.leave()
    return scope._close(None)
