"""Which of a run's failures still stand, and the words for them that its user gets."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trueact._core.logs import log
from trueact._core.settings import configured
from trueact._engine.flaws import Flaw
from trueact._engine.outcomes import Call, Fate
from trueact._values.names import differ

SHORT_REFERENCE = 8
_ENTRY_POINT = re.compile(r"\.(?:_a?run|__call__)$")  # A tool that is a class goes by its name.
_PHRASES: dict[Fate, str] = {
    "absent": "did not go through",
    "partial": "went through only in part",
    "conflict": "ran into a conflict and needs a person to look",
    "unknown": "may or may not have gone through",
    "applied": "went through",
    "undone": "was undone",
    "error": "went through, but ended in an error",
    "once": "was done once, and not a second time",
    "twice": "may have gone through more than once",
    "changed": "was asked for again with other details, and that did not go through",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice:
    """One line of what a user is told, as `configure(wording=...)` gets it.

    `text` is the line in English. `title` is empty for a line that is about no one tool.
    `another_worked` says that another call to this tool went through in the run.
    `is_news` says that it is about an earlier run's call, which has been settled since.
    """

    text: str
    fate: Fate
    title: str = ""
    reference: str | None = None
    another_worked: bool = False
    is_news: bool = False


def unrecovered(calls: Sequence[Call], doubted: str | None = None) -> dict[int, Call]:
    """By position, the failures that no later success has made good.

    `doubted` is the reference of a replay that may have been meant as a new call.
    """
    failures: dict[int, Call] = {}
    recovered: set[str | None] = set()  # Subjects and references.
    sent: set[str | None] = set()
    keys: dict[str, str | None] = {}  # By subject, of the last success that was sent.
    later: dict[str, list[Call]] = {}  # By tool, its successes.
    for position, call in reversed(list(enumerate(calls))):
        if doubted and call.reference == doubted and call.replayed:
            call, doubted = replace(call, _fate="once"), None
        names = {call._subject or call.reference}
        # Replaying a wrong result, or the call that was in the way, puts nothing right.
        needs_a_send = call.outcome == "silent" or call._fate in ("once", "changed")
        is_made_good = not names.isdisjoint(sent if needs_a_send else recovered)
        # The call that it repeats ran beside it, and may well have ended last.
        is_made_good &= not (call._is_once and keys.get(call._subject) == call.key)
        if call._is_correctable:
            is_made_good |= any(_corrects(each, call) for each in later.get(call.tool, ()))
        if call._is_once or call.outcome == "success":
            recovered |= {call._subject, call.reference}
        if call.outcome == "success" and not call._is_once:
            if not call.replayed:
                sent |= {call._subject, call.reference}
                keys.setdefault(call._subject, call.key)
            later.setdefault(call.tool, []).append(call)
        elif call.outcome is not None and not is_made_good and not _is_handled(call):
            failures[position] = call
    return dict(reversed(failures.items()))


def notice_of(
    failures: Iterable[Call],
    flaws: Iterable[Flaw] = (),
    calls: Iterable[Call] = (),
    news: Iterable[Call] = (),
) -> str:
    worked = {call.tool for call in calls if call.outcome == "success"}
    notices = [_of_call(call, call.tool in worked) for call in _one_a_subject(failures)]
    # A request that never ran adds nothing to what is said of one that did.
    said = {each.title for each in notices if each.fate == "absent"}
    notices += (_of_flaw(flaw, worked) for flaw in flaws if flaw.title not in said)
    earlier = (_of_call(call, False) for call in news)
    updates = [replace(each, text=f"An update: {each.text}", is_news=True) for each in earlier]
    return "\n".join(dict.fromkeys(map(_worded, updates + notices)))


def fate_of(call: Call) -> Fate:
    match call.effect:
        case "applied" | "unverified" | "pending":
            return call._fate or "error"
        case effect:
            return call._fate or effect


def _corrects(success: Call, failure: Call) -> bool:
    """A call of the same reply was made before the error was seen."""
    is_later = not failure._reply or success._reply != failure._reply
    return is_later and not differ(success._about, failure._about)


def _is_handled(call: Call) -> bool:
    """A step that plainly failed is for its outer call to report or work around."""
    return call._is_step and call.outcome == "reported" and call.effect == "absent"


def _one_a_subject(failures: Iterable[Call]) -> Iterator[Call]:
    """The last word on each. A repeat that was turned away says nothing of the call before it."""
    last: dict[str, Call] = {}
    subjects: dict[str, str] = {}  # By reference.
    for call in failures:
        subject = call._subject or call.reference or call.tool
        if (reference := call._in_the_way or call.reference) is not None:
            subject = subjects.setdefault(reference, subject)
        before = last.get(subject)
        is_news = call.key is not None or call.attempts > 0 or call._is_once
        if before is None or is_news or fate_of(before) in ("absent", "once"):
            last[subject] = call
    return iter(last.values())


def _of_call(call: Call, another_worked: bool) -> Notice:
    title, fate = call._title or _ENTRY_POINT.sub("", call.tool), fate_of(call)
    reference = (call._in_the_way or call.reference or "")[:SHORT_REFERENCE] or None
    text = f"{title} {_PHRASES[fate]}" + (f" (reference {reference})" if reference else "")
    # The other call may be this one put right, and then a user who tries again doubles it.
    if another_worked and fate == "absent":
        text = f"{text}; another did" if call._title else f"One call to {text}; another did"
    return Notice(
        text=f"{text}.", fate=fate, title=title, reference=reference, another_worked=another_worked
    )


def _of_flaw(flaw: Flaw, worked: set[str]) -> Notice:
    if not flaw.title:
        return Notice(text=flaw.words or "", fate="unfinished")
    another_worked = any(tool.rpartition(".")[2] == flaw.tool for tool in worked)
    text = (flaw.words or "").removesuffix(".") + "; another did" * another_worked
    return Notice(text=f"{text}.", fate="absent", title=flaw.title, another_worked=another_worked)


def _worded(notice: Notice) -> str:
    if (wording := configured.get("wording")) is None:
        return notice.text
    try:
        if isinstance(text := wording(notice), str) and text.strip():
            return text
        problem = "returned no text"
    except Exception as error:  # The user must be told all the same.
        problem = f"raised {type(error).__name__}"
    log("error", "trueact.callback_failed", callback="wording", problem=problem)
    return notice.text
