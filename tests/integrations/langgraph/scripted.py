"""A scripted chat model."""

import json
import uuid

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from tests.integrations.contract import AtTokenLimit, ToolResult


class ScriptedModel(BaseChatModel):
    script: list = []  # noqa: RUF012
    shown: list = []  # noqa: RUF012
    heard: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _reply(self, messages):
        self.heard.append([each.text for each in messages if each.type == "human"])
        fresh = []
        for message in reversed(messages):
            if not isinstance(message, ToolMessage):
                break
            fresh.insert(0, ToolResult(message.name, message.text, message.status == "error"))
        self.shown += fresh
        step = self.script.pop(0)
        if isinstance(step, BaseException):
            raise step
        finish = "length" if isinstance(step, AtTokenLimit) else "stop"
        step = step.said if isinstance(step, AtTokenLimit) else step
        if isinstance(step, str):
            return step, [], {"finish_reason": finish}
        calls = [
            {
                "name": use.tool,
                "args": use.arguments
                if isinstance(use.arguments, str)
                else json.dumps(use.arguments),
                "id": use.id or uuid.uuid4().hex,
            }
            for use in step
        ]
        return "", calls, {"finish_reason": finish}

    def _generate(self, messages, stop=None, run_manager=None, **_):
        text, calls, ending = self._reply(messages)
        message = AIMessage(text)
        for call in calls:
            try:
                arguments = json.loads(call["args"] or "{}")
                message.tool_calls.append({**call, "args": arguments, "type": "tool_call"})
            except ValueError:
                message.invalid_tool_calls.append(
                    {**call, "type": "invalid_tool_call", "error": None}
                )
        return ChatResult(generations=[ChatGeneration(message=message, generation_info=ending)])

    def _stream(self, messages, stop=None, run_manager=None, **_):
        text, calls, ending = self._reply(messages)
        for letter in text:
            yield ChatGenerationChunk(message=AIMessageChunk(letter))
        for index, call in enumerate(calls):
            part = {**call, "index": index}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[part]))
        yield ChatGenerationChunk(message=AIMessageChunk(""), generation_info=ending)
