"""Undoing a saga's steps, last first. It stops at one that cannot be settled or undone."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import replace

from trueact._engine import check
from trueact._engine.call import ToolCall
from trueact._engine.claim import Claim
from trueact._engine.identity import fence_of
from trueact._engine.tool import Callback, Tool, label_of
from trueact._ledger.record import DONE, WITHOUT_EFFECT, Record, State
from trueact._undo import step
from trueact._undo.step import Changed, NewCall, NotUndone

_TRIES = 5


class Calls(ABC):
    """The tools and arguments behind records. Either method may raise `NotUndone`."""

    @abstractmethod
    def tool(self, record: Record) -> Tool: ...

    @abstractmethod
    def call(self, record: Record, callback: Callback) -> ToolCall:
        """One with all that `callback` takes."""


class Rollback:
    def __init__(self, claim: Claim, calls: Calls, new_call: NewCall, note: str) -> None:
        self._claim, self._calls, self._new_call, self._note = claim, calls, new_call, note
        self._saga = claim.record.id
        self.without_effect: set[str] = set()  # References.

    async def undo(self, ids: list[str]) -> list[str]:
        """`ids` are in the order that the steps began. Gives the reasons why some still stand."""
        problems, covered = [], []
        try:
            for id in reversed(ids):
                if await self._is_covered(id, ids):
                    covered.append(id)
                elif problem := await self._undo(id, ids):
                    problems.append(problem)
            for id in reversed(covered):
                await self._follow_its_tool(id)
        except NotUndone as problem:
            problems.append(str(problem))
        return problems

    async def _undo(self, id: str, ids: list[str]) -> str | None:
        """Words for a step that stands and need not stop the others."""
        for _ in range(_TRIES):
            found = await self._once_left(id)
            with contextlib.suppress(Changed):
                if found is None or not await self._is_ours_alone(found):
                    return None
                return await self._undo_as_found(found, ids)
        raise NotUndone(f"call {id} keeps changing")

    async def _undo_as_found(self, found: Record, ids: list[str]) -> str | None:
        claim, label = self._claim, label_of(found.tool)
        if found.state is State.RUNNING and not (found.attempts or found.stepped):
            found = await step.store(claim, replace(found, state=State.FAILED), "never sent")
        if found.state not in WITHOUT_EFFECT or found.stepped:
            tool = self._calls.tool(found)
            is_whole = tool.undo is not None and found.state in (*DONE, State.UNDOING)
            if tool.policy.kind == "idempotent" and not is_whole:
                inner = [r for id in ids if (r := await self._read(id)) and r.parent == found.id]
                if inner and all(each.state in WITHOUT_EFFECT for each in inner):
                    found = await step.mark_undone(claim, found, "its steps were undone")
                elif inner:
                    return None  # Those that stand have said why.
            if found.state not in (*WITHOUT_EFFECT, State.APPLIED, State.UNDOING):
                found = await self._settled(found, tool)
            if found.state not in WITHOUT_EFFECT:
                if tool.undo is None:
                    return f"{label} has no undo (call {found.id})"
                call = self._calls.call(found, tool.undo)
                note = "" if found.state is State.UNDOING else self._note
                found = await step.undo(claim, call, found, note, self._new_call)
        if found.state is State.OWED:  # Nobody wants it any more.
            await step.store(claim, replace(found, state=State.ABSENT), "no longer wanted")
        self.without_effect.add(found.id)
        return None

    async def _settled(self, found: Record, tool: Tool) -> Record:
        if tool.postcondition is not None:
            call = self._calls.call(found, tool.postcondition)
            call.runtime = self._claim.runtime
            await check.for_its_owner(call, found, tool.deadline + (tool.settle or 0.0))
            sagas, found = found.sagas, await self._read(found.id) or found
            if found.sagas != sagas:  # Another caller has come by meanwhile.
                raise Changed
        if found.state not in (*WITHOUT_EFFECT, State.APPLIED, State.UNDOING):
            state = found.state if found.pending is None else "pending"
            raise NotUndone(f"{tool.label} is {state}, and must be settled first (call {found.id})")
        return found

    async def _is_covered(self, id: str, ids: list[str]) -> bool:
        """Whether it is a step of a finished tool that has an undo of its own."""
        found = await self._read(id)
        while found and found.parent in ids and (found := await self._read(found.parent or "")):
            if found.state in (*DONE, State.UNDOING, State.UNDONE) and self._calls.tool(found).undo:
                return True
        return False

    async def _follow_its_tool(self, id: str) -> None:
        found = await self._read(id)
        parent = found and await self._read(found.parent or "")
        if found and parent and parent.state is State.UNDONE and found.state in DONE:
            try:
                await step.mark_undone(self._claim, found, f"with call {parent.id}")
            except Changed:
                raise NotUndone(f"call {id} keeps changing") from None

    async def _is_ours_alone(self, found: Record) -> bool:
        """Not if it is older work, or if another caller has been told of it and counts on it."""
        if self._saga not in found.sagas:
            return False
        for other in set(found.sagas) - {self._saga} if found.state is not State.UNDOING else ():
            reply = await self._claim.read(other)
            if (saga := reply.record) is None or saga.state is State.APPLIED:
                return False
            if saga.is_live(reply.now) and not saga.partial:
                return False  # It will undo this too, if it fails.
            if saga.state is State.RUNNING and not saga.partial:
                # It may only be frozen, and must not go on to report success.
                fenced = replace(saga, partial=True, sagas=(fence_of(other),))
                await step.store(self._claim, fenced, f"taken for dead by saga {self._saga}")
        return True

    async def _once_left(self, id: str) -> Record | None:
        runtime, pause = self._claim.runtime, 0.005
        began = runtime.clock.monotonic()
        while (found := (reply := await self._claim.read(id)).record) and found.is_live(reply.now):
            if runtime.clock.monotonic() - began > 2 * found.lease:
                raise NotUndone(f"{label_of(found.tool)} is still running (call {id})")
            await runtime.sleep(pause := min(2 * pause, 0.25))
        return found

    async def _read(self, id: str) -> Record | None:
        return (await self._claim.read(id)).record
