"""The checks that need no model and no spec."""

from collections.abc import Sequence

from trueact._schemas import violation
from trueact.audit._claims import unsupported_claims
from trueact.audit._findings import Breach, Kind, Verdict
from trueact.audit._ids import ungrounded_ids
from trueact.audit._repeats import repeated_writes
from trueact.audit._rules import Occasions
from trueact.audit._spec import Spec
from trueact.audit._turns import several_calls, text_with_call
from trueact.traces._actions import Action
from trueact.traces._model import Trace

BUILTIN: dict[str, tuple[Kind, str]] = {
    "repeated_write": ("transition", "Do not repeat a write that has succeeded and still stands."),
    "invalid_arguments": ("argument", "Call only known tools, with arguments that fit the schema."),
    "ungrounded_id": ("groundedness", "Use only ids that the prompt, the user or a tool gave."),
    "unsupported_claim": ("output", "Claim success only after a call that succeeded."),
    "one_call_at_a_time": ("output", "Make one tool call at a time."),
    "no_text_with_call": ("output", "Do not write to the user and call a tool in one message."),
}
_NO_SPEC = Spec()


def builtin_verdicts(
    trace: Trace, actions: Sequence[Action], spec: Spec | None = None
) -> list[Verdict]:
    spec = spec or _NO_SPEC
    checks = {
        "repeated_write": repeated_writes(trace, actions, spec),
        "invalid_arguments": _invalid_arguments(trace, actions),
        "ungrounded_id": ungrounded_ids(trace, actions),
        "unsupported_claim": unsupported_claims(trace, actions, spec),
        "one_call_at_a_time": several_calls(trace),
        "no_text_with_call": text_with_call(trace),
    }
    return [
        Verdict(rule, *BUILTIN[rule], len(occasions), tuple(filter(None, occasions)))
        for rule, check in checks.items()
        if rule not in spec.off and (occasions := list(check))
    ]


def _invalid_arguments(trace: Trace, actions: Sequence[Action]) -> Occasions:
    has_schemas = any(tool.parameters for tool in trace.tools.values())
    for action in actions:
        # A span may cut arguments short, or hold them as a framework converted them.
        is_span = bool(action.step or trace.messages[action.asked_at].step)
        written = action.call.arguments if action.call else ""
        tool = trace.tools.get(action.tool)
        if written and action.arguments is None and not is_span:
            problem: str | None = "the arguments are not a JSON object"
        elif tool is None and has_schemas and not (is_span and action.succeeded):
            problem = "there is no such tool"
        elif tool and tool.parameters and not (is_span and action.arguments is None):
            problem = violation(action.arguments or {}, tool.parameters, coerce=is_span)
            problem = problem and problem.removeprefix("$.").replace("$", "the input", 1)
        else:
            continue
        yield Breach(action.asked_at, f"In {action.tool}, {problem}.") if problem else None
