"""Asking a person about a recovery, with `ApprovalRequired`.

A resumed call knows that it is approved, and not for what. So the question is noted in the
history, on the response that made the call, with the approvals that the call had before.
"""

from dataclasses import replace
from typing import Any

from pydantic_ai import ApprovalRequired, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.messages import ModelResponse


class Approval:
    def __init__(self, ctx: RunContext[Any]) -> None:
        self.ctx = ctx  # For the tool, which must not take our approval for its own.
        self._key = f"trueact_asked:{ctx.tool_call_id}"
        self._approved: list[str] = []
        self._has_asked = False
        response = self._response() if ctx.tool_call_approved else None
        if response is not None and (asked := (response.metadata or {}).get(self._key)):
            self._approved = asked["ids"]
            self.ctx = replace(ctx, tool_call_approved=asked["own"])

    def ask(self, question: str, id: str) -> bool | None:
        if id in self._approved:
            return True
        if not self._can_defer() or (response := self._response()) is None:
            return None
        asked = {"ids": [*self._approved, id], "own": self.ctx.tool_call_approved}
        response.metadata = {**(response.metadata or {}), self._key: asked}
        self._has_asked = True
        raise ApprovalRequired({"question": question})

    def paused(self) -> None:
        """If it was the tool that asked, the next approval is the tool's."""
        if not self._has_asked and (response := self._response()) and response.metadata:
            response.metadata.pop(self._key, None)

    def _can_defer(self) -> bool:
        agent, capabilities = self.ctx.agent, self.ctx.capabilities.values()
        has_handler = any(isinstance(each, HandleDeferredToolCalls) for each in capabilities)
        return has_handler or (agent is not None and agent._output_schema.allows_deferred_tools)

    def _response(self) -> ModelResponse | None:
        responses = (m for m in reversed(self.ctx.messages) if isinstance(m, ModelResponse))
        return next(responses, None)
