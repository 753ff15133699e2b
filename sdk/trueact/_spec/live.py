"""`instrument(spec=...)`: refusing a model's call that breaks an order or argument rule."""

import contextlib
import functools
import json
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from pydantic_core import to_jsonable_python

from trueact import _failures
from trueact._core.errors import ConfigError, LedgerError, Refused, TrueactError
from trueact._core.logs import log
from trueact._core.policy import Policy, key_of
from trueact._core.settings import is_observing, lenient_settings
from trueact._engine.call import ToolCall
from trueact._engine.context import Dispatch, active_run, asker
from trueact._engine.outcomes import Call, Delivery
from trueact._engine.run import Run
from trueact._engine.tool import Tool
from trueact._failures.conventions import is_pause
from trueact._failures.results import is_error
from trueact._ledger.tally import Stage
from trueact._runtime.runtimes import Blocking, EventLoop, Runtime
from trueact._spec.history import Past, applies, conditions, is_about_one_call, objection
from trueact._spec.rules import Rule, Spec, is_among
from trueact._spec.tallies import Objections, Tallies, named_by
from trueact._telemetry.calls import CallTrace
from trueact._values.digest import digest, to_json

# The tool being let through here. A framework's hook and the MCP client's may both see one call.
_passing: ContextVar[Dispatch | None] = ContextVar("trueact_passing", default=None)
_has_refusal: weakref.WeakKeyDictionary[Run, bool] = weakref.WeakKeyDictionary()
_CARD_CODE = re.compile(r'(?i)cv[cv]2?":"?\d+')  # A thousand guesses would find it in a digest.
_NO_PAST = Past(lambda key: 0, None, None)


class LiveSpec:
    def __init__(self, spec: Spec) -> None:
        self._rules = [rule for rule in spec.rules if is_about_one_call(rule)]
        if others := [rule.id for rule in spec.rules if not is_about_one_call(rule)]:
            advice = "These rules cannot refuse a call. Check them with `trueact audit --spec`."
            log("warning", "trueact.rules_not_enforced", rules=others, advice=advice)

    def admit(
        self, state: Dispatch, given: Mapping[str, Any], call_id: str | None, policy: Policy | None
    ) -> "Admission | contextlib.nullcontext[list[Any]]":
        """Raise `Refused`, or let the block make the call. It appends the result to the list."""
        outer = _passing.get()
        if call_id is None and outer is not None and outer.is_open and outer.tool == state.tool:
            return contextlib.nullcontext([])
        return Admission(self._rules, state, given, call_id, policy)


class Admission:
    """One request's way past the rules. Under `async with`, it waits for the ledger on a thread."""

    def __init__(
        self,
        rules: list[Rule],
        state: Dispatch,
        given: Mapping[str, Any],
        call_id: str | None,
        policy: Policy | None,
    ) -> None:
        self._state, self._given, self._policy = state, given, policy
        self._name, self._run, self._is_observing = state.tool, active_run(), is_observing()
        self._returned: list[Any] = []
        self._runtime = EventLoop()
        arguments = _data(dict(given))
        if len(arguments) == 1:
            # Pydantic AI shows the model a lone parameter's fields as the tool's arguments.
            [inner] = arguments.values()
            arguments = {**inner, **arguments} if isinstance(inner, dict) else arguments
        self._arguments, ignored = arguments, key_of(policy).ignore
        identity = {each: value for each, value in arguments.items() if each not in ignored}
        self._subject = digest("spec", self._name, _CARD_CODE.sub("", to_json(identity)))
        # Any call at all comes between the two ends of a forbidden edge.
        self._remembering = [
            rule
            for rule in rules
            if _needs_history(rule)
            and (rule.to or is_among(self._name, named_by(rule) + rule.requires + rule.result_of))
        ]
        self._objections: Objections = []
        self._tallies: Tallies | None = None
        self._failure: TrueactError | None = None
        if self._run is not None and self._remembering:
            who = asker.get() if call_id is not None else None
            request = self._name, arguments, policy, self._subject, who.name if who else ""
            self._tallies = Tallies(self._remembering, self._run, *request)
        for rule in rules:
            if not applies(rule, self._name) or (_needs_history(rule) and self._run is not None):
                continue
            if _needs_history(rule) and not self._is_observing:
                raise ConfigError(
                    f"The rule {rule.id} needs earlier calls, but no run is open. Nothing was sent."
                    " Make the calls inside `with trueact.run(conversation=...)`."
                )
            if found := objection(rule, self._name, arguments, _NO_PAST):
                self._objections.append((rule, found))

    def __enter__(self) -> list[Any]:
        self._begin()
        return self._let_through()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending(error)()

    async def __aenter__(self) -> list[Any]:
        try:
            await self._aside(self._begin, None)
        except BaseException as cut:  # The thread may count it all the same.
            await self._aside(functools.partial(self._end, None, True, None), cut)
            raise
        return self._let_through()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._aside(self._ending(error), error)

    async def _aside(self, work: Callable[[], None], error: BaseException | None) -> None:
        async def clean_up(runtime: Runtime) -> None:
            work()

        if self._tallies is None or not self._tallies.is_shared:
            work()
        elif error is None or isinstance(error, Exception):
            await self._runtime.ask(work)
        else:
            await self._runtime.let_go(clean_up, not isinstance(error, GeneratorExit))

    def _begin(self) -> None:
        if self._tallies is None:
            return
        try:
            self._objections += self._tallies.begin(bool(self._objections), self._is_observing)
        except TrueactError as error:
            if self._tallies.is_ruled and not self._is_observing:
                self._failure = error
            else:
                self._log_loss(error)

    def _let_through(self) -> list[Any]:
        run, failure = self._run, self._failure
        is_refused = bool(self._objections or failure) and not self._is_observing
        if run is not None and (is_refused or run not in _has_refusal):
            # A resumed run begins with the failures of its earlier passes.
            _has_refusal[run] = is_refused or any(call.error == "Refused" for call in run.calls)
        for rule, _ in self._objections:
            event = "trueact.rule_refused" if is_refused else "trueact.rule_broken"
            log("warning", event, tool=self._name, rule=rule.id)
        if is_refused:
            _report_refusal(self._name, self._given, self._policy, self._subject)
            refusal = _refusal(self._name, self._objections)
            if failure is not None and not self._objections:
                why = f"{refusal} Its rules need the conversation's earlier calls. {failure}"
                raise (LedgerError if isinstance(failure, LedgerError) else ConfigError)(why)
            raise refusal
        if self._tallies and self._tallies.repeats_another and not self._is_observing:
            self._state.admit_as_new = functools.partial(self._admit_as_new, self._tallies)
        self._token = _passing.set(self._state)
        return self._returned

    def _admit_as_new(self, tallies: Tallies) -> None:
        objections = tallies.begin_as_new()
        for rule, _ in objections:
            log("warning", "trueact.rule_refused", tool=self._name, rule=rule.id)
        if objections:
            raise _refusal(self._name, objections)

    def _ending(self, error: BaseException | None) -> Callable[[], None]:
        """Take stock of the call, and give what is left to do on the ledger."""
        with contextlib.suppress(ValueError):  # A dropped coroutine is closed elsewhere.
            _passing.reset(self._token)
        calls, returned, run = self._state.calls, self._returned, self._run
        own = calls[-1] if calls else None
        worked = own.outcome in ("success", "silent") if own else bool(returned)
        if worked and own and run and _has_refusal[run]:
            # A refusal comes before the call has an identity, so it takes that of its success.
            run._amend(lambda call: call._subject == self._subject, _subject=own._subject)
        result = _text(returned[0]) if returned else ""
        # A tool's own `failed` has had the last word already.
        is_judged = own is not None and self._policy is not None and self._policy.failed is not None
        is_good = worked and (is_judged or not any(map(is_error, (*returned, result))))
        stage: Stage | None = None
        if worked or _may_have_had_effect(calls, error):
            stage = "in_doubt" if not worked and (not own or own.effect == "unknown") else "ended"
        # Its resume must not come straight after it.
        is_paused = bool(own and own.outcome is None) or (error is not None and is_pause(error))
        return functools.partial(self._end, stage, is_paused, result if is_good else None)

    def _end(self, stage: Stage | None, is_undone: bool, result: str | None) -> None:
        if self._tallies is None:
            return
        met = []
        if result is not None:
            met = list(conditions(self._remembering, self._name, self._arguments, result))
        try:
            self._tallies.meet(met, is_stale=any(call.replayed for call in self._state.calls[-1:]))
            self._tallies.end(stage, is_undone)
        except TrueactError as error:
            self._log_loss(error)
            if not (self._is_observing or all(is_met for _, _, is_met in met)):
                # The rule would go on trusting an older result.
                words = "ran, but its result is withheld, as the rules could not take note of it."
                raise LedgerError(f"{self._name} {words} {error}") from error

    def _log_loss(self, error: TrueactError) -> None:
        log("error", "trueact.history_forgotten", tool=self._name, problem=str(error))


def _needs_history(rule: Rule) -> bool:
    return rule.kind != "argument" or bool(rule.result_of)


def _may_have_had_effect(calls: list[Call], error: BaseException | None) -> bool:
    if calls:
        return any(call.effect != "absent" for call in calls)
    # Either it never began, as with invalid arguments, or it is still running on some thread.
    if error is None or is_pause(error):
        return False
    return not isinstance(error, Exception) or _failures.is_ambiguous(error)


def _data(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr)


def _text(value: Any) -> str:
    """What the model will read."""
    if isinstance(value, tuple) and len(value) == 2:  # LangChain's content and artifact.
        value = value[0]
    with contextlib.suppress(ValueError, RecursionError):
        if not isinstance(value, Iterator):  # That would use it up.
            value = _data(value)
    blocks = value.get("content") if isinstance(value, dict) else value  # As MCP wraps it.
    if isinstance(blocks, list) and len(blocks) == 1 and isinstance(blocks[0], dict):
        value = blocks[0].get("text", value)
    try:
        return value if isinstance(value, str) else json.dumps(value, default=repr)
    except (ValueError, TypeError, RecursionError):
        return ""


def _report_refusal(
    name: str, given: Mapping[str, Any], policy: Policy | None, subject: str
) -> None:
    """Give the call its span and its entry in the run."""

    def body(**arguments: Any) -> None: ...

    tool = Tool(body, Policy(name=name, secrets=policy.secrets if policy else ()))
    call = ToolCall(tool, functools.partial(body, **given), None, Blocking(), lenient_settings())
    entry = Call(tool=name, outcome="reported", effect="absent", error="Refused", _subject=subject)
    call.listeners = (trace := CallTrace(call),)
    trace.began()
    call.report(entry, Delivery())
    trace.left()


def _refusal(name: str, objections: Objections) -> Refused:
    reasons = (f"Rule {rule.id}: {rule.text} {' '.join(how)}" for rule, how in objections)
    error = Refused("\n".join([f"{name} was refused. Nothing was sent.", *reasons]))
    error.tool = name
    return error
