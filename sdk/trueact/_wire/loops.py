"""Why a tool has come back to a write that landed: to retry it, or on purpose.

Python keeps nothing of an exception once it is handled. But if the running function that made
both writes has no way from the first to the second except through a handler, there was one.
Holding back a healthy program is worse than a duplicate, so whatever is unclear is `PLAIN`.
"""

import bisect
import builtins
import dis
import functools
import itertools
import re
import sys
from collections.abc import Container, Iterable
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_NEVER_FALL_THROUGH = (*_RETURNS, "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_CALLS = ("CALL", "PRECALL", "SEND", "BEFORE_WITH")
# These loop in C, so their caller seems to have come round while it has not moved.
_HIDDEN_LOOPS = {
    *dir(builtins),
    *("sort", "join", "extend", "sub", "reduce", "format_map", "writerows", "run_until_complete"),
}
_LAZY = {"map", "starmap", "filter"}  # Any call may be the one that runs these.
_TRIES = re.compile(r"attempt|(?<![a-z])(?:re)?tr(?:y|ies)|delay|backoff")


class Visit:
    """One run of a function. It is kept in its frame, as holding that would keep its locals."""

    __slots__ = ("caller",)

    def __init__(self, caller: "Place | None") -> None:
        self.caller = caller

    def __call__(self, *event: object) -> None:
        """It has the place of a trace function, which a debugger may call."""


Place = tuple[Visit, int]  # With the offset of the instruction that it has got to.


class Way(Enum):
    PLAIN = auto()
    CAUGHT = auto()  # Round a loop of tries, and only through a handler.
    EITHER = auto()  # Round what may be one, or may go round with no failure.
    HANDLING = auto()  # On to another place, and only through a handler of the first.


def way_between(
    earlier: Place | None, now: Place | None, frame: FrameType, held: dict[Any, Any]
) -> Way:
    """`frame` is where `now` is, and `held` has the visits that their frames could not keep."""
    offsets = {}
    while earlier is not None:
        offsets[earlier[0]], earlier = earlier[1], earlier[0].caller
    while now is not None and now[0] not in offsets:
        now = now[0].caller
    if now is None:
        return Way.PLAIN
    visit, offset = now
    while visit is not frame.f_trace and visit is not held.get(frame):
        if frame.f_back is None:  # It has ended, as each turn of an event loop does.
            return Way.PLAIN
        frame = frame.f_back
    way = _way(frame.f_code, offsets[visit], offset)
    try:
        return _ask_tenacity(frame) if way is Way.EITHER else way
    except AttributeError:  # A version that is built otherwise.
        return way


def is_plain_loop(place: Place, frame: FrameType) -> bool:
    visit, offset = place
    return frame.f_trace is visit and _way(frame.f_code, offset, offset) is Way.PLAIN


def _ask_tenacity(frame: FrameType) -> Way:
    """Its loops go round after a success too, when it is waiting for another result."""
    if frame.f_globals.get("__name__") in ("tenacity", "tenacity.asyncio"):
        return Way.PLAIN if "result" in frame.f_locals else Way.CAUGHT
    if "set_result" in frame.f_code.co_names:
        return Way.PLAIN
    kind = getattr(sys.modules.get("tenacity"), "AttemptManager", None)
    states = (each.retry_state for each in frame.f_locals.values() if type(each) is kind)
    is_retrying = any(state.attempt_number > 1 and state.outcome is None for state in states)
    return Way.CAUGHT if is_retrying else Way.EITHER


@functools.lru_cache(256)
def _way(code: CodeType, start: int, end: int) -> Way:
    try:
        return _Flow(code).way(start, end) if code.co_exceptiontable else Way.PLAIN
    except Exception:  # Bytecode changes with each Python, and no request may fail for that.
        return Way.PLAIN


class _Flow:
    """Which instruction of a function may follow which, by their offsets."""

    def __init__(self, code: CodeType) -> None:
        listing = dis.Bytecode(code)
        self._counts_tries = any(map(_TRIES.search, code.co_varnames))
        self._is_lazy = not _LAZY.isdisjoint(code.co_names)
        self._at = {each.offset: each for each in listing}
        self._returns = {at for at, each in self._at.items() if each.opname in _RETURNS}
        self._handlers = {
            at: entry.target
            for entry in listing.exception_entries  # type: ignore[attr-defined]
            for at in range(entry.start, entry.end)
        }
        self._steps: dict[int, list[int]] = {at: [] for at in self._at}
        self._exits: dict[int, int] = {}  # Of each `for`, by its head.
        for (at, each), following in itertools.zip_longest(self._at.items(), list(self._at)[1:]):
            if following and not each.opname.startswith(_NEVER_FALL_THROUGH):
                self._steps[at].append(following)
            if each.opname in ("FOR_ITER", "GET_ANEXT"):  # The second ends by an exception.
                self._exits[at] = each.argval or self._handlers[at]
                self._steps[at].append(self._exits[at])
            elif each.opname == "END_ASYNC_FOR":  # From 3.14 it has a target, but never jumps.
                continue
            # An `await` loops back to its SEND until it is over.
            elif each.opcode in dis.hasjrel and self._at[each.argval].opname != "SEND":
                self._steps[at].append(each.argval)

    def way(self, start: int, end: int) -> Way:
        offsets = list(self._at)
        start, end = (offsets[bisect.bisect(offsets, at) - 1] for at in (start, end))
        onward, guards = self._steps[start], self._guards(start)
        plain, is_guarded = self._reach(onward), end in self._reach(guards, may_raise=True)
        # A first try needs no exception to reach it, and its success can end the function.
        if start not in self._reach([0]) or not plain & self._returns:
            return Way.PLAIN
        if start != end:  # A handler that cannot return is cleaning up.
            is_handling = is_guarded and end not in plain and self._reach([end]) & self._returns
            return Way.HANDLING if is_handling else Way.PLAIN
        heads = [head for head, after in self._exits.items() if head < start < after]
        if self._may_hide_a_loop(start) or not all(map(self._is_over_tries, heads)):
            return Way.PLAIN
        if start not in plain:
            if start not in self._reach(onward + guards, may_raise=True):
                return Way.PLAIN
            # A `while` that counts no tries may be waiting, or failing over.
            return Way.CAUGHT if heads or self._counts_tries else Way.EITHER
        for head in heads:
            if start in self._reach(onward, [head]) | self._reach([self._exits[head]]):
                return Way.PLAIN  # It is in another loop as well.
        return Way.EITHER if is_guarded and self._counts_tries else Way.PLAIN

    def _is_over_tries(self, head: int) -> bool:
        """A `for` over hosts or items may also stop at its first success. Only its words tell."""
        number, _ = _source(self._at[head])
        line = [each for each in self._at.values() if _source(each)[0] == number]
        stores = (each for each in line if each.opname.startswith(("STORE", "UNPACK")))
        name = next((each.argrepr for each in stores if each.offset > head), "").partition(",")[0]
        is_a_count = name in ("_", "i", "n") and all(each.argval != "len" for each in line)
        return is_a_count or bool(_TRIES.search(name))

    def _may_hide_a_loop(self, at: int) -> bool:
        call = self._at[at]
        parts = (each for each in self._at.values() if _source(each) == _source(call))
        callee = {each.argval for each in parts if each.opcode in dis.hasname}
        return self._is_lazy or not call.opname.startswith(_CALLS) or bool(callee & _HIDDEN_LOOPS)

    def _guards(self, at: int) -> list[int]:
        """The handlers of each `try` and `with` that an instruction is in."""
        found: list[int] = []
        while (at := self._handlers.get(at, -1)) >= 0 and at not in found:
            found.append(at)
        return [at for at in found if self._at[at].opname == "PUSH_EXC_INFO"]

    def _reach(
        self, starts: Iterable[int], stops: Container[int] = (), may_raise: bool = False
    ) -> set[int]:
        pending, seen = list(starts), set()
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                pending += () if at in stops else self._steps[at]
                pending += self._guards(at) if may_raise else ()
        return seen


def _source(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """The line and column where its expression starts."""
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
