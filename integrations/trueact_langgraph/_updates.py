"""A replayed `Command` must not add its update to a state that has it already.

Its tool message shows that, since a graph takes all of an update or none of it.
"""

import contextlib
from collections import ChainMap
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels import BinaryOperatorAggregate, Topic
from langgraph.config import get_config
from langgraph.types import Command

from trueact_langgraph._messages import as_message

_STANDS_FOR = "trueact_repeats"  # The id of the call that a replayed message was first made for.


def once(value: Any, call_id: str) -> Any:
    """A stored result for this call. What only overwrites a field, or steers, is left as it is."""
    if isinstance(value, list):
        return [once(each, call_id) for each in value]
    if not isinstance(value, Command) or not (updates := value._update_as_tuples()):
        return value
    found = [
        (name, at, message)
        for name, part in updates
        for at, message in enumerate(map(as_message, _all(part)))
        if isinstance(message, ToolMessage)
    ]
    if not found or found[-1][2].tool_call_id == call_id:  # The framework's own replay.
        return value
    (place, at, own), kept = found[-1], dict(updates)
    # A task's input may be only a part of the state.
    channels = get_config()["configurable"]["__pregel_read"].args[1]
    noted = {**own.response_metadata, _STANDS_FOR: own.tool_call_id}
    said, messages = own.model_copy(update={"response_metadata": noted}), _all(kept[place])
    if _has_arrived(own, call_id, channels):
        kept = {name: part for name, part in updates if not _adds(channels.get(name), part)}
        if place not in kept:
            messages, at = [own], 0
    kept[place] = [*messages[:at], said, *messages[at + 1 :]]
    return replace(value, update=kept.get("__root__", kept))


def _has_arrived(own: ToolMessage, call_id: str, channels: Mapping[str, Any]) -> bool:
    state = [each for c in channels.values() if c.is_available() for each in _all(c.get())]
    replies = [
        {call["id"]: call["name"] for call in each.tool_calls}
        for each in state
        if isinstance(each, AIMessage)
    ]
    first, tools = own.tool_call_id, ChainMap(*reversed(replies))
    if tools.get(first) not in (None, tools.get(call_id)):
        return False  # It is another tool's, in the history that a hand-off passes on.
    is_on_its_way = any({first, call_id} <= reply.keys() for reply in replies)
    return is_on_its_way or any(
        each.response_metadata.get(_STANDS_FOR, each.tool_call_id) == first
        and str(each.text).startswith(str(own.text))
        for each in state
        if isinstance(each, ToolMessage)
    )


def _adds(channel: object, part: object) -> bool:
    if channel is None:  # It is a parent graph's.
        return isinstance(part, list)
    if isinstance(channel, BinaryOperatorAggregate) and not isinstance(part, list):
        with contextlib.suppress(Exception):  # A reducer may only overwrite, or merge.
            first = channel.operator(*deepcopy((channel.get(), part)))
            return bool(channel.operator(*deepcopy((first, part))) != first)
    return isinstance(channel, BinaryOperatorAggregate | Topic) or hasattr(channel, "reducer")


def _all(part: Any) -> list[Any]:
    return part if isinstance(part, list) else [part]
