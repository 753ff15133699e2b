"""A scripted chat model."""

import json
import uuid

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from tests.frameworks.contract import ToolResult


class ScriptedModel(BaseChatModel):
    script: list = []  # noqa: RUF012
    shown: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _reply(self, messages):
        fresh = []
        for message in reversed(messages):
            if not isinstance(message, ToolMessage):
                break
            fresh.insert(0, ToolResult(message.name, message.text, message.status == "error"))
        self.shown += fresh
        step = self.script.pop(0)
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, str):
            return AIMessage(step)
        return AIMessage(
            "",
            tool_calls=[
                {"name": use.tool, "args": use.arguments, "id": use.id or uuid.uuid4().hex}
                for use in step
            ],
        )

    def _generate(self, messages, stop=None, run_manager=None, **_):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **_):
        reply = self._reply(messages)
        for letter in reply.text:
            yield ChatGenerationChunk(message=AIMessageChunk(letter))
        for index, call in enumerate(reply.tool_calls):
            part = {**call, "args": json.dumps(call["args"]), "index": index}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[part]))
