"""What a call's body does to its graph, apart from returning a result."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from langgraph.config import get_config
from langgraph.errors import ParentCommand
from langgraph.types import Command, Send

from trueact._decorator.footprints import Footprint
from trueact._engine.context import model_call_id
from trueact_langgraph._messages import marked
from trueact_langgraph._places import PART, Held, Taker, current_task
from trueact_langgraph._updates import once


class _Footprint(Footprint):
    bookkeeping = (PART, "steers")

    def __init__(self, taker: Taker, injected: Mapping[str, Any]) -> None:
        self._taker, self._injected = taker, injected
        self._raised: Any = None  # A command for a parent graph. That is an end, and no pause.
        self._steers = False

    @contextlib.contextmanager
    def follow(self) -> Iterator[None]:
        self._raised, self._steers = None, False
        with self._taker.taking():
            try:
                yield
            except ParentCommand as ending:
                self._raised, self._steers = ending.args[0], True

    def returned(self, value: Any) -> None:
        parts = value if isinstance(value, list) else [value]
        self._steers = any(isinstance(part, Command | Send) for part in parts)

    def raised(self) -> BaseException | None:
        return None if self._raised is None else ParentCommand(self._raised)

    def replayed(self, value: Any) -> Any:
        """A stored tool message has to answer the new request. A hook on the tool sees to that."""
        if (call_id := model_call_id.get() or _call_id(self._injected)) is None:
            return value
        value = once(value, call_id)
        return marked(value, call_id) if self._taker.outer is None else value

    def changes(self) -> Mapping[str, Any]:
        held = self._taker.held
        places = asdict(held) if held.has_paused or any(held.places.values()) else None
        parts = {PART: places, "raised": self._raised, "steers": self._steers}
        return {name: part for name, part in parts.items() if part}

    def restore(self, changes: Mapping[str, Any]) -> None:
        self._raised = self.replayed(changes.get("raised"))
        if self._taker.outer is not None:
            self._taker.outer.replays_a_command = "steers" in changes
        if PART in changes:
            self._taker.task.restore(self._taker, Held(**changes[PART]))


def find(injected: Mapping[str, Any]) -> Footprint | None:
    task = current_task()
    return None if task is None else _Footprint(Taker(task, is_recorded=True), injected)


def _call_id(injected: Mapping[str, Any]) -> str | None:
    """Older releases give it only to a tool that asks for it."""
    given = (
        value if "call" in name else getattr(value, "tool_call_id", None)
        for name, value in injected.items()
    )
    found = (get_config().get("metadata", {}).get("lc_tool_call_id"), *given)
    return next((each for each in found if isinstance(each, str)), None)
