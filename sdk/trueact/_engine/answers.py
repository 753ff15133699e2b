"""What the caller gets for each outcome: a result, or an error that a model can act on."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from trueact._core.errors import (
    LedgerError,
    PartlyApplied,
    Repeated,
    ResultLost,
    TrueactError,
)
from trueact._core.logs import Level, is_logged, log
from trueact._engine import intent, wording
from trueact._engine.outcomes import Answer, Attempt, Call, Delivery, Outcome, Repeat, Why
from trueact._engine.tool import Tool
from trueact._ledger.record import Record, State
from trueact._values.codec import Unencodable, decode
from trueact._values.free_text import excerpt, with_bare_urls
from trueact._values.secrets import masked, redacted_json, spellings_of
from trueact._values.telltales import is_secret_field

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall

_E = TypeVar("_E", bound=TrueactError)

_LOGGED = ("tool", "reference", "outcome", "effect", "attempts", "replayed")
_TURNED_AWAY = {
    Answer.KEY_CONFLICT,
    Answer.MAYBE_REWORDED,
    Answer.TOOL_PAUSED,
    Answer.SAGA_OVER,
    Answer.OTHER_OBJECT,
    Answer.OTHER_USER,
    Answer.LEDGER_DOWN,
}


def failure(call: "ToolCall", outcome: Outcome) -> tuple[Delivery, Call]:
    """For any answer but a result."""
    record, state, attempt = outcome.record, outcome.record.state, outcome.attempt
    if outcome.repeat is not None:
        error = _repeated(call, record, outcome.repeat)
        entry = call.entry("reported", state, error, record)
        return Delivery(error=error), replace(entry, _fate="once")
    if outcome.answer is Answer.AS_ATTEMPTED:
        assert attempt is not None
        delivery = Delivery.of(attempt)
        state = State.FAILED if call.tool.policy.kind == "read" else state
    else:
        delivery = Delivery(error=_error(call, outcome))
        state = State.IN_DOUBT if outcome.answer is Answer.IN_DOUBT else state
    if outcome.answer in _TURNED_AWAY:
        entry = call.entry("reported", State.FAILED, delivery.error)
        if outcome.answer is Answer.KEY_CONFLICT:
            entry = replace(entry, _fate="changed")
        elif _may_be_replay(call, outcome):
            entry = replace(entry, _fate="unknown")
        elif outcome.answer is Answer.MAYBE_REWORDED:  # To the user, the two are one wish.
            entry = replace(entry, _fate="unknown", _in_the_way=record.id)
        return delivery, entry
    if attempt is not None and attempt.is_pause:
        return delivery, call.entry(None, state, None, record)
    entry = call.entry("reported", state, delivery.error, record)
    if attempt is not None and attempt.is_swallowed and delivery.error is None:
        warning = (
            f"{call.tool.label} did not work: its request failed ({attempt.writes[-1]}). Do not say"
            f" that it worked.{own_words(call, attempt)}"
        )
        entry = replace(entry, _warning=warning)
    return delivery, entry


def stored_result(call: "ToolCall", outcome: Outcome) -> Delivery:
    """For a call that worked, when this caller has no reply of its own."""
    tool, record = call.tool, outcome.record
    if not (is_withheld := _is_strangers(call, record)):
        if outcome.result is not None:
            return Delivery(outcome.result.value)
        if delivery := _decoded(call, record, outcome.replayed):
            return delivery
    lost = _result_lost(tool, record.id, is_withheld, record.pending is not None)
    return Delivery(error=None if tool.returns_nothing else lost)


def pending(call: "ToolCall", record: Record) -> str:
    detail = f" ({record.pending})" if record.pending else ""
    return (
        f"{call.tool.label} was accepted and is not done yet{detail}. Do not say that it is"
        " finished, and do not start it again another way."
    )


def log_call(call: "ToolCall", entry: Call) -> None:
    error = error_type(entry)
    is_worrying = entry.outcome == "silent" or entry.effect not in ("applied", "absent", "pending")
    level: Level = "warning" if is_worrying else "info" if error else "debug"
    if is_logged(level):
        fields = {name: getattr(entry, name) for name in _LOGGED}
        log(level, "trueact.call", **fields, error=error, **(call.logged_content or {}))


def error_type(entry: Call) -> str | None:
    return entry.error or ("silent_failure" if entry.outcome == "silent" else None)


def _error(call: "ToolCall", outcome: Outcome) -> TrueactError:
    kind, message, note = wording.FAILURES[outcome.answer]
    message = wording.MAYBE_REPLAY if _may_be_replay(call, outcome) else message
    tool, record, attempt = call.tool, outcome.record, outcome.attempt
    cause = attempt.error if attempt else None
    why, remedy = wording.DOUBTS[outcome.why]
    if record.landed and outcome.why is Why.NO_POSTCONDITION:
        why, remedy = wording.AFTER_A_WRITE
    if tool.service and tool.policy.kind == "keyed" and outcome.why is Why.NO_POSTCONDITION:
        why, remedy = wording.UNFINISHED if call.resend_is_safe() else wording.NOT_COVERED
    words = {
        "tool": tool.label,
        "id": record.id,
        "why": why,
        "remedy": remedy,
        "detail": f" ({quotable(call, outcome.detail)})" if outcome.detail else "",
        "fate": "took effect" if record.state == "applied" else "may have taken effect",
        "cause": cause if isinstance(cause, LedgerError) else "",
    }
    text = message.format(**words)
    if attempt is not None and outcome.answer not in _TURNED_AWAY:
        text += own_words(call, attempt)
    error = signed(kind(text), tool, record.id, note.format(**words))
    error.__cause__ = cause
    return error


def _may_be_replay(call: "ToolCall", outcome: Outcome) -> bool:
    is_unread = outcome.answer is Answer.LEDGER_DOWN and not call.sends
    return is_unread and intent.must_be_recognised(call)


def own_words(call: "ToolCall", attempt: Attempt) -> str:
    """What the tool raised or returned, which a model needs if it is to recover."""
    try:
        if attempt.error is not None:
            said = f"{type(attempt.error).__name__}: {attempt.error}".removesuffix(": ")
        elif attempt.result is None or attempt.result.value is None:
            return ""
        elif not isinstance(said := attempt.result.value, str):
            said = redacted_json(said, _secrets(call))
    except Exception:  # Its `__str__` is someone else's code.
        return ""
    return f" It said: {quotable(call, said)!r}."


def quotable(call: "ToolCall", text: str) -> str:
    text = excerpt(with_bare_urls(masked(text, spellings_of(_secrets(call)))))
    return "".join(filter(str.isprintable, text))


def _secrets(call: "ToolCall") -> list[str]:
    from_environment = [text for name, text in os.environ.items() if is_secret_field(name, text)]
    return call.arguments.secret_texts() + from_environment


def _is_strangers(call: "ToolCall", record: Record) -> bool:
    """With no tenant, a business key is all that two strangers need to have in common."""
    draft = call.claim.identity.draft
    is_own_step = record.parent is not None and record.parent == draft.parent
    is_elsewhere = record.conversation != draft.conversation and draft.tenant is None
    return call.tool.is_business and is_elsewhere and not is_own_step


def _decoded(call: "ToolCall", record: Record, takes_a_given_one: bool) -> Delivery | None:
    try:
        if record.result is not None:
            return Delivery(decode(record.result, call.tool.annotations.get("return")))
        if record.given_result is not None and takes_a_given_one:
            return Delivery(call.tool.as_returned(record.given_result))
    except Unencodable as problem:
        call.log("warning", "trueact.result_not_replayed", problem=str(problem))
    return None


def _repeated(call: "ToolCall", record: Record, why: Repeat) -> Repeated:
    words, note = wording.REPEATS[why]
    error = Repeated(
        f"{call.tool.label} was not run now, because the same call was done earlier{words}. Do not"
        f" say that it was done again.{wording.CONFIRM * intent.can_confirm(call, why)}"
    )
    if _is_strangers(call, record):
        note += f" {wording.WITHHELD}"
    elif why not in (Repeat.OTHER_CONVERSATION, Repeat.OTHER_THREAD):
        error.result = (_decoded(call, record, True) or Delivery()).value
    return signed(error, call.tool, record.id, note.format(id=record.id))


def _result_lost(tool: Tool, reference: str, is_withheld: bool, is_pending: bool) -> ResultLost:
    fate = "was accepted" if is_pending else "succeeded"
    text = f"{tool.label} {fate}, but its result is not available. Do not repeat it."
    note = (
        "A postcondition that returns Applied(result) recovers a lost reply. A result is stored"
        " only if it is plain data that holds no secret, and only until its retention is over."
    )
    return signed(ResultLost(text), tool, reference, wording.WITHHELD if is_withheld else note)


def stopped_partway(tool: Tool, step: ResultLost | Repeated) -> PartlyApplied:
    fate, note = "its result was lost", "Have that step's postcondition return Applied(result)."
    if isinstance(step, Repeated):
        fate, note = "that was earlier, and it was not run now", " ".join(step.__notes__)
    error = PartlyApplied(
        f"{tool.label} stopped partway: its step {step.tool} took effect, but {fate}."
        " Do not start again; tell the user that it is unfinished."
    )
    error.__cause__ = step
    return signed(error, tool, step.reference or "", note)


def signed(error: _E, tool: Tool, reference: str, note: str) -> _E:
    error.args = (f"{error.args[0].rstrip()} Reference: {reference}",)
    error.tool, error.reference = tool.label, reference
    if note:
        error.add_note(note.strip())
    return error
