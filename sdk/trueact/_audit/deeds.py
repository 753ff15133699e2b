"""What a call does, from all that is known of its tool."""

import json
import re

from trueact._failures.results import tells_of_a_lost_reply
from trueact._spec.rules import Spec, is_among
from trueact._traces.actions import Action
from trueact._values.contents import parsed
from trueact._values.deeds import Deed, deed, is_write, name_words

_SHELLS = {"bash", "shell", "sh", "terminal", "exec", "execute", "run", "command", "powershell"}
_KEYBOARD = {"stdin", "input", "keys", "keystrokes"}
_PAYS_OUT = {"refund", "return", "exchange"}
# What a thing either has or has not, however often it is added.
_MEMBERS = {"member", "participant", "attendee", "collaborator", "reviewer", "assignee", "watcher"}
_MEMBERS |= {"label", "tag", "role", "reaction"}
# Tools with which an agent plans or ends its work. They repeat its claims, and bear none out.
_BOOKKEEPING = re.compile(r"todo_write|write_todos|update_plan|finish|submit|final_answer")
_DECLINED = re.compile(r'(?i)"(?:status|state|result)": ?"(declin|den|reject|fail)\w*"')
# A 503 is seldom sent after a write. That is doubt enough to hold a call, but not to accuse one.
_NEVER_SENT = re.compile(r"(?i)connecttimeout|pooltimeout|connection refused|service unav|\W503\b")
# What a model is told of a protected tool, where a log has only messages.
_HELD_BACK = re.compile(r"which was not run again|was not run, because|Nothing was sent")
_GUARDED_DOUBT = "may or may not have taken effect"


def deed_of(action: Action, spec: Spec) -> Deed | None:
    """The spec has the last word, then `@verified`, then the name."""
    declared = set(action.step.protection if action.step else ())
    is_listed = is_among(action.tool, spec.writes + tuple(spec.undoes))
    if is_among(action.tool, spec.reads) or ("read" in declared and not is_listed):
        return "read"
    if (is_listed or declared & {"write", "keyed", "idempotent"}) and not is_write(action.tool):
        return "send"  # It adds an effect each time, for all that we know.
    words = name_words(action.tool)
    if not is_listed and words[-2:-1] in (("write",), ("send",)) and words[-1] in _KEYBOARD:
        return None  # It types at a shell, or only polls one.
    if not is_listed and _has_path(action) and (action.arguments or {}).get("command") == "view":
        return "read"  # An editor's.
    return deed(action.tool)


def is_bookkeeping(action: Action) -> bool:
    return bool(_BOOKKEEPING.fullmatch("_".join(name_words(action.tool))))


def edits_a_file(action: Action, deed: Deed | None) -> bool:
    is_patch = name_words(action.tool)[-1:] == ("patch",)
    return deed in ("set", "make") and (is_patch or _has_path(action))


def _has_path(action: Action) -> bool:
    return any("path" in name_words(name) for name in action.arguments or ())


def took_effect(action: Action) -> bool:
    """A postcondition knows better than the reply."""
    if (step := action.step) and step.effect in ("applied", "absent"):
        return step.effect == "applied"
    return action.succeeded and not _was_declined(action)


def _was_declined(action: Action) -> bool:
    """A call may return normally and say `{"status": "declined"}`, which it did not ask for."""
    if not _DECLINED.search(action.result) or not isinstance(top := parsed(action.result), dict):
        return False
    said = _DECLINED.search(
        json.dumps({key: top.get(key) for key in ("status", "state", "result")})
    )
    return said is not None and said[1].lower() not in f"{action.tool} {action.arguments}".lower()


def is_in_doubt(action: Action) -> bool:
    """Whether it failed in a way that leaves open if it took effect."""
    if (step := action.step) and step.effect:
        return step.effect == "unknown" and action.is_error
    said = f"{step.error if step else ''} {action.result[:1000]}"
    is_lost = tells_of_a_lost_reply(said) and not _NEVER_SENT.search(said)
    return action.is_error and (is_lost or _GUARDED_DOUBT in said)


def is_guarded(action: Action) -> bool:
    """Whether a ledger decides if it is sent again."""
    return bool(action.step and action.step.ledger_key) or _GUARDED_DOUBT in action.result


def was_sent(action: Action) -> bool:
    """And not answered or refused by a ledger."""
    if (step := action.step) and (step.replayed or not step.attempts):
        return False
    return not _HELD_BACK.search(action.result)


def adds_up(action: Action, deed: Deed | None) -> bool:
    """Whether a second such call has a second effect. Setting a thing twice does not."""
    words = name_words(action.tool)
    if deed in ("set", "remove"):
        return not _PAYS_OUT.isdisjoint(words)
    if deed == "make":
        return not (_joins(words) or _fills_a_path(action, words))
    return deed == "send"


def _joins(words: tuple[str, ...]) -> bool:
    """As `add_user_to_channel` and `add_issue_labels` do, and `add_to_cart` does not."""
    what, to, _ = " ".join(words).partition(" to ")
    noun = what.rpartition(" ")[2].removesuffix("s")
    return "add" in words and (noun in _MEMBERS or (noun == "user" and bool(to)))


def _fills_a_path(action: Action, words: tuple[str, ...]) -> bool:
    """There is only one file or folder at a path."""
    is_filed = "create" in words and words[-1] in ("file", "directory", "dir", "folder")
    return is_filed and _has_path(action)


def command_of(action: Action) -> str:
    """What a call to a shell ran, or nothing."""
    arguments = action.arguments or {}
    given = arguments.get("command", arguments.get("cmd"))
    if _SHELLS.isdisjoint(name_words(action.tool)) or not isinstance(given, str | list):
        return ""
    return given if isinstance(given, str) else " ".join(map(str, given))


def identity_of(action: Action) -> str | None:
    """Blank where a span has only the tool's name: then only a retry counts as the same call."""
    step = action.step
    protection = set(step.protection if step else ())
    key = step.ledger_key if step else None
    if (step and step.is_nested) or "idempotent" in protection or (key and "keyed" in protection):
        return None  # A loop inside a tool, a harmless repeat, or one that the service drops.
    if action.arguments is None:
        return key or step.digest or "" if step else (action.call and action.call.arguments) or "{}"
    return json.dumps(json.loads(json.dumps(action.arguments), parse_float=_number), sort_keys=True)


def _number(written: str) -> float:
    return int(number) if (number := float(written)).is_integer() else number
