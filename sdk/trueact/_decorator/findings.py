"""What observe mode makes of a write: from its own requests, and from the calls before it."""

import contextlib
import inspect
import os
import re
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from trueact._core.forking import in_child
from trueact._core.limits import MAX_LONG_TEXT, MAX_SHORT_TEXT
from trueact._decorator.repeats import Memory, Past
from trueact._engine.call import ToolCall
from trueact._engine.outcomes import Attempt, Call, Fate, Finding, Sent
from trueact._ledger.record import Ending
from trueact._values.deeds import deed, is_write
from trueact._values.digest import digest
from trueact._values.names import subjects
from trueact._values.secrets import redacted
from trueact._wire import writes as wire
from trueact._wire.attempt import Wire

_ADMITS_FAILURE = re.compile(
    r"(?i)\b(?:sorry|fail|error|exception|declin|refus|reject|denied|unable|timed? ?out"
    r"|cannot|(?:could|can|did|was)(?: not|n?'t)|went wrong|try again|unavailable"
    r"|invalid|not (?:found|allowed|permitted|sent)|no such|forbidden|unauthori|bad request"
    r"|insufficient|too many|(?:http|status|code|returned)\W{1,3}[45]\d\d\b)"
)
_POLL = re.compile(r"(?i)(?:status|poll|progress|results?|heartbeat|keep.?alive|typing|\bping)/?$")
_REASON = re.compile(r"(?i)reason|memo$|justification|explanation")
_TWICE = ("duplicate", "resend", "hidden_retry", "sent_twice", "rerun")
_MISLEADING = (*_TWICE, "false_success", "swallowed")
_UNSURE = (wire.Fate.UNKNOWN, None)


class _Compared(wire.Writes):
    has_read = False

    def note_read(self, request: Hashable) -> None:
        super().note_read(request)
        self.has_read = True


class Onlooker(Wire):
    """Judges an attempt's requests as enforcing would, and holds none of them back."""

    writes_type = _Compared

    def ending(self, attempt: Attempt) -> Attempt:
        attempt = super().ending(attempt)
        attempt.watched = self._writes
        return attempt


class Sighting:
    """One observed attempt. It is made as the attempt ends, and its verdict may come later."""

    def __init__(self, call: ToolCall, attempt: Attempt, is_assumed_a_read: bool = False) -> None:
        self._call, self._attempt, self._is_assumed_a_read = call, attempt, is_assumed_a_read
        watched: _Compared | None = attempt.watched
        self._writes = list(zip(watched.all, attempt.writes, strict=False)) if watched else []
        self._effective = [pair for pair in self._writes if not pair[0].did_nothing]
        self._has_other_effects = watched is not None and watched.has_other_effects
        self._has_read = watched is not None and watched.has_read
        self._batches = self._batch_targets()
        value = attempt.result.value if attempt.result else None
        has_returned = attempt.ending is Ending.RETURNED or attempt.is_swallowed
        self._looks_fine = has_returned and not (self._failed() and _admits_failure(value))
        self._earlier: tuple[Past, str] | None = None
        self._past = None if call.is_probe else self._as_past()
        if self._past is not None:
            self._earlier = _memory.meet(call, self._past)

    def label(self, entry: Call, is_checked: bool = False) -> Call:
        """`entry` with its findings. `is_checked` says that a postcondition gave its effect."""
        if is_checked and entry.effect == "absent" and self._past is not None:
            self._past.is_absent = True
        findings = (*self._repeats(), *self._failures(entry, is_checked))
        entry = replace(entry, _findings=findings, _is_observed=True, _where=_place_of(self._call))
        if self._attempt.is_swallowed and not (is_checked and entry.effect == "applied"):
            entry = replace(entry, outcome="reported", error="tool_error")
        worst = next((each.kind for each in findings if each.kind in _MISLEADING), None)
        if worst is None or not self._looks_fine or self._is_assumed_a_read:
            return entry
        fate: Fate | None = None
        if worst in _TWICE:  # No later success makes this good.
            fate, entry = "twice", replace(entry, _subject=os.urandom(8).hex())
        elif worst == "swallowed" and entry.effect == "applied":
            fate = "partial"
        error = "refuted" if entry.error == "refuted" else worst
        return replace(entry, outcome="silent", error=error, _fate=fate)

    def _batch_targets(self) -> set[Hashable]:
        """Where each request is a job of its own, and not another try at the one before."""
        fates = {(write.target, write.content): write.fate for write, _ in self._writes}
        if len(fates) < 2:
            return set()
        sent = Counter(target for target, _ in fates)
        landed = Counter(target for (target, _), fate in fates.items() if fate is wire.Fate.LANDED)
        given = self._call.arguments.values.values()
        sizes = {len(each) for each in given if type(each) in (list, tuple)} - {1}
        return {target for target in sent if landed[target] > 1 or sent[target] in sizes}

    def _job(self, write: wire.Write) -> Hashable:
        return write.target, write.content if write.target in self._batches else None

    def _failed(self) -> list[tuple[wire.Write, Sent]]:
        """Those that no later request to the same place made good."""
        last = {self._job(write): (write, shown) for write, shown in self._writes}
        return [
            (write, shown)
            for write, shown in last.values()
            if write.fate not in (wire.Fate.LANDED, None)
            and not (write.may_be_expected or write.is_redirected)
        ]

    def _as_past(self) -> Past | None:
        call, ending = self._call, self._attempt.ending
        if call.tool.policy.kind in ("read", "idempotent"):
            return None
        if self._effective:
            is_sure = any(write.fate is wire.Fate.LANDED for write, _ in self._effective)
        elif self._attempt.is_pause or (self._writes and not self._has_other_effects):
            return None
        elif ending in (Ending.RETURNED, Ending.AMBIGUOUS, Ending.SLIP, Ending.CUT_OFF):
            if not (call.is_protected or is_write(call.tool.name)):
                return None
            is_sure = ending is Ending.RETURNED
        else:
            return None
        about, gist = {}, None
        with contextlib.suppress(Exception):  # Arguments need not be data here.
            given = redacted(call.arguments.given(), limit=MAX_LONG_TEXT)
            about = subjects(call.tool.name, given)
            rest = {name: value for name, value in given.items() if not _REASON.search(name)}
            gist = digest(rest) if about and rest != given and call.tool.scope != "call" else None
        risky = [write for write, _ in self._effective if not write.is_idempotent]
        return Past(
            call.tool.name,
            call.run.id if call.run else None,
            call.run.conversation if call.run else None,
            call.outer and call.outer.id,
            time.monotonic(),
            about,
            frozenset((write.target, write.content) for write in risky),
            frozenset(write.key for write in risky) if self._effective else frozenset({None}),
            is_sure,
            gist,
            is_blank=not (self._writes or self._has_other_effects),
            is_batch=bool(self._batches),
            is_paused=self._attempt.is_pause,
        )

    def _is_likely_harmless(self) -> bool:
        """To do twice, by a guess that a decorator overrules."""
        if self._call.is_protected:
            return False
        if self._effective:
            risky = [write for write, _ in self._effective if not write.is_idempotent]
            is_patch = all(write.method == "PATCH" for write in risky)
            return self._is_assumed_a_read or (is_patch and not self._has_other_effects)
        has_only_read = self._has_read and not self._has_other_effects
        return self._is_assumed_a_read or has_only_read or deed(self._call.tool.name) == "set"

    def _repeats(self) -> Iterator[Finding]:
        shown = next((shown for write, shown in self._effective if not write.is_idempotent), None)
        if self._earlier is not None and not self._earlier[0].is_absent:
            past, kind = self._earlier
            assert self._past is not None
            if kind == "duplicate" and not self._past.is_sure:
                kind = "resend"
            key = next(iter(past.about), "").lstrip(".").partition(".")[0]
            yield Finding("repeat" if self._is_likely_harmless() else kind, shown, key=key)
        if self._call.tool.policy.kind in ("read", "idempotent"):
            return
        unsure: dict[Hashable, wire.Write] = {}
        landed: dict[Hashable, wire.Write] = {}
        for write, shown in self._effective:
            same = write.target, write.content
            if (first := landed.get(same)) and write.content and not write.repeats(first):
                if not _POLL.search(write.path):
                    yield Finding("sent_twice", shown)
            elif (first := unsure.pop(self._job(write), None)) and not write.repeats(first):
                yield Finding("hidden_retry", shown)
            if write.fate is wire.Fate.LANDED:
                landed[same] = write
            elif write.fate is wire.Fate.UNKNOWN:
                unsure[self._job(write)] = write

    def _failures(self, entry: Call, is_checked: bool) -> Iterator[Finding]:
        failed = self._failed()
        shown = failed[-1][1] if failed else None
        if self._attempt.is_pause:
            return
        if not self._looks_fine:
            if self._past is not None and not self._past.is_absent and not self._is_assumed_a_read:
                unsure = (shown for write, shown in self._effective if write.fate in _UNSURE)
                yield Finding("in_doubt", next(unsure, None) or self._last_effective())
        elif entry.error == "refuted":
            yield Finding("false_success", shown)
        elif failed and not (is_checked and entry.effect == "applied"):
            did_nothing = self._attempt.ending is Ending.NO_EFFECT
            yield Finding("false_success" if did_nothing else "swallowed", shown)

    def _last_effective(self) -> Sent | None:
        return self._effective[-1][1] if self._effective else None


def cut_off(call: ToolCall, entry: Call, is_assumed_a_read: bool = False) -> Call:
    """A call that was cancelled, as by a time limit, may have had its effect."""
    if call.cut_short is None or not call.is_observed:
        return entry
    return Sighting(call, call.cut_short, is_assumed_a_read).label(entry)


def _admits_failure(value: object, depth: int = 3) -> bool:
    if isinstance(value, str):
        return _ADMITS_FAILURE.search(value[:MAX_SHORT_TEXT]) is not None
    if isinstance(value, int):
        return value is False or 400 <= value < 600
    if isinstance(value, dict):
        if {each for each in value.values() if type(each) is bool} == {False}:
            return True
        parts = [each for each in value.values() if not isinstance(each, int)]
    else:  # A framework's message, or a response, whose `content` may be a stream to be read.
        parts = [inspect.getattr_static(value, name, None) for name in ("content", "status_code")]
    return depth > 0 and any(_admits_failure(each, depth - 1) for each in parts if each is not None)


def _place_of(call: ToolCall) -> str:
    """Where the user would put the decorator. It is empty for a tool that is not theirs."""
    is_from_policy = str(call.tool.function.__module__).startswith("trueact.")
    function = call.frameworks_function if is_from_policy else call.tool.function
    with contextlib.suppress(Exception):
        code = inspect.unwrap(function).__code__  # type: ignore[arg-type]
        if "site-packages" not in code.co_filename:
            return f"{os.path.relpath(code.co_filename)}:{code.co_firstlineno}"
    return ""


def forget() -> None:
    global _memory
    _memory = Memory()


_memory = Memory()
in_child(forget)
