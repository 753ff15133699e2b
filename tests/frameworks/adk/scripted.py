"""A scripted model for ADK. Importing this imports ADK."""

import json
import uuid

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.genai.types import Content, FunctionCall, Part
from pydantic import Field

from tests.frameworks.contract import ToolResult


class Scripted(BaseLlm):
    model: str = "scripted"
    script: list = Field(default_factory=list)
    shown: list = Field(default_factory=list)  # The results of tools, as this model got them.
    declared: dict = Field(default_factory=dict)

    async def generate_content_async(self, llm_request, stream=False):
        for tool in llm_request.config.tools or ():
            self.declared |= {each.name: each.model_dump() for each in tool.function_declarations}
        for content in reversed(llm_request.contents):
            if content.role == "model":
                break
            for part in content.parts:
                if reply := part.function_response:
                    text = json.dumps(reply.response, default=str, ensure_ascii=False)
                    self.shown.append(ToolResult(reply.name, text, "error" in reply.response))
        step = self.script.pop(0)
        if isinstance(step, Exception):
            raise step
        if isinstance(step, str):
            for chunk in (step[:2], step[2:]) if stream else ():
                yield _reply([Part(text=chunk)], partial=True)
            yield _reply([Part(text=step)])
        else:
            yield _reply([Part(function_call=_call(use)) for use in step])


def _call(use):
    return FunctionCall(name=use.tool, args=use.arguments, id=use.id or f"call_{uuid.uuid4().hex}")


def _reply(parts, partial=None):
    return LlmResponse(content=Content(role="model", parts=parts), partial=partial)
