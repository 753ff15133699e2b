"""Reading and amending LangChain's messages."""

import copy
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    ToolMessage,
)
from langgraph.types import Command, Send

from trueact._agents.dispatch import REPEAT

_Message = TypeVar("_Message", bound=BaseMessage)


def messages_in(state: Any) -> list[Any]:
    if isinstance(state, Mapping):
        state = state.get("messages")
    messages = getattr(state, "messages", state)
    return messages if isinstance(messages, list) else []


def since_user_spoke(state: Any) -> list[Any]:
    messages = messages_in(state)
    asked = [at for at, message in enumerate(messages) if isinstance(message, HumanMessage)]
    return messages[asked[-1] :] if asked else messages


def last_said(state: Any) -> AIMessage | ToolMessage | None:
    """The message that the user reads, if a finished graph has one."""
    last = (messages_in(state) or [None])[-1]
    return last if isinstance(last, AIMessage | ToolMessage) else None


def extended(message: _Message, text: str) -> _Message:
    content = message.content
    more = (
        content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    )
    return message.model_copy(update={"content": more})


def streamed(text: str, config: Any) -> AIMessage:
    """More of an answer, for the "messages" stream. `stream_events` v3 drops bare chunks."""
    if config.get("configurable", {}).get("__pregel_stream_messages_v2"):
        return AIMessage(content=text, id=uuid.uuid4().hex)
    return AIMessageChunk(content=text)


def as_message(value: Any) -> Any:
    """A tool message may be written as a dict. Anything else is left as it is."""
    if isinstance(value, dict) and value.get("role", value.get("type")) == "tool":
        return ToolMessage(**{name: value[name] for name in value.keys() - {"role", "type"}})
    return value


def marked(result: Any, call_id: str, note: str = REPEAT) -> Any:
    """A result, with the note added to its own tool message, and that addressed to this call."""
    if isinstance(result := as_message(result), ToolMessage):
        # With its old id, it would replace the first message in the history.
        noted = extended(result, f"\n\n{note}")
        return noted.model_copy(update={"tool_call_id": call_id, "id": None})
    if isinstance(result, Command):
        goto = marked(result.goto, call_id, note)
        return replace(result, update=marked(result.update, call_id, note), goto=goto)
    if isinstance(result, Send):
        sent = copy.copy(result)
        sent.arg = marked(result.arg, call_id, note)
        return sent
    if isinstance(result, dict):
        return {name: marked(value, call_id, note) for name, value in result.items()}
    if isinstance(result, list):
        # Only the last: a hand-off passes on the whole history, with other calls' messages.
        for at in reversed(range(len(result))):
            if (changed := marked(result[at], call_id, note)) != result[at]:
                return [*result[:at], changed, *result[at + 1 :]]
    return result
