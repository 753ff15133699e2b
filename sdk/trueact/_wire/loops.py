"""Why a tool has come back to a write that landed: to retry it, or on purpose.

Python keeps nothing of an exception once it is handled. But if the running function that made
both writes has no way from the first to the second except through a handler, there was one.
"""

import bisect
import dis
import functools
import itertools
import sys
from collections.abc import Container, Iterable
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_NEVER_FALL_THROUGH = (*_RETURNS, "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_LOOP_HEADS = ("FOR_ITER", "GET_ANEXT")
# These loop in C, so their caller seems to have come round while it has not moved.
_HIDDEN_LOOPS = frozenset({"map", "starmap", "filter", "reduce", "run_until_complete"})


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
    CAUGHT = auto()  # Round to the same place, and only through a handler.
    HANDLING = auto()  # On to another place, and only through a handler of the first.
    EITHER = auto()  # Round, through a handler or not.
    COUNTED = auto()  # Either, in a `for` that goes on whether or not the write worked.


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
    return Way.CAUGHT if way is not Way.PLAIN and _is_tenacity_retrying(way, frame) else way


def is_plain_loop(place: Place, frame: FrameType) -> bool:
    visit, offset = place
    return frame.f_trace is visit and _way(frame.f_code, offset, offset) is Way.PLAIN


def _is_tenacity_retrying(way: Way, frame: FrameType) -> bool:
    """Its loops go round after a success too, so their code shows nothing."""
    if way is Way.EITHER and frame.f_globals.get("__name__") in ("tenacity", "tenacity.asyncio"):
        return "result" not in frame.f_locals  # Or else it is waiting for another result.
    if way is not Way.COUNTED or "tenacity" not in sys.modules:
        return False
    kind = sys.modules["tenacity"].AttemptManager
    states = [each.retry_state for each in frame.f_locals.values() if type(each) is kind]
    return any(state.attempt_number > 1 and state.outcome is None for state in states)


@functools.lru_cache(256)
def _way(code: CodeType, start: int, end: int) -> Way:
    if not code.co_exceptiontable:
        return Way.PLAIN
    flow = _Flow(code)
    start, end = flow.instruction_at(start), flow.instruction_at(end)
    guards = flow.guards(start)
    is_guarded = end in flow.reach(guards, may_raise=True)
    if end in flow.reach(flow.steps[start]):
        if start != end or not is_guarded:
            return Way.PLAIN
        stops = flow.loop_heads | flow.returns
        ends = flow.reach([*flow.steps[start], *guards], stops) & stops
        return Way.COUNTED if len(ends) == 1 and ends <= flow.loop_heads else Way.EITHER
    if start == end:
        if end not in flow.reach([*flow.steps[start], *guards], may_raise=True):
            return Way.PLAIN
        return Way.CAUGHT if _HIDDEN_LOOPS.isdisjoint(code.co_names) else Way.EITHER
    # A handler that cannot return is cleaning up.
    return Way.HANDLING if is_guarded and flow.reach([end]) & flow.returns else Way.PLAIN


class _Flow:
    """Which instruction of a function may follow which, by their offsets."""

    def __init__(self, code: CodeType) -> None:
        listing = dis.Bytecode(code)
        instructions = list(listing)
        self._names = {each.offset: each.opname for each in instructions}
        self.returns = {at for at, name in self._names.items() if name in _RETURNS}
        self.loop_heads = {at for at, name in self._names.items() if name in _LOOP_HEADS}
        self._handlers = {
            at: entry.target
            for entry in listing.exception_entries  # type: ignore[attr-defined]
            for at in range(entry.start, entry.end)
        }
        self.steps: dict[int, list[int]] = {at: [] for at in self._names}
        for each, following in itertools.zip_longest(instructions, instructions[1:]):
            if following and not each.opname.startswith(_NEVER_FALL_THROUGH):
                self.steps[each.offset].append(following.offset)
            # An `await` loops back to its SEND until it is over.
            if each.opcode in dis.hasjrel and self._names[each.argval] != "SEND":
                self.steps[each.offset].append(each.argval)

    def instruction_at(self, offset: int) -> int:
        offsets = list(self._names)
        return offsets[bisect.bisect(offsets, offset) - 1]

    def guards(self, at: int) -> list[int]:
        """The handlers of each `try` and `with` that an instruction is in."""
        found: list[int] = []
        while (at := self._handlers.get(at, -1)) >= 0 and at not in found:
            found.append(at)
        return [at for at in found if self._names[at] == "PUSH_EXC_INFO"]

    def reach(
        self, starts: Iterable[int], stops: Container[int] = (), may_raise: bool = False
    ) -> set[int]:
        pending, seen = list(starts), set()
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                pending += () if at in stops else self.steps[at]
                pending += self.guards(at) if may_raise else ()
        return seen
