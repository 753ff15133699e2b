"""Asking a person about a recovery, with a tool confirmation.

A call has one confirmation, whatever it was for. So each request of ours carries the id of its
question, the earlier answers, and any confirmation that the tool had got for itself.
"""

from typing import Any

from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext
from google.adk.workflow._errors import NodeInterruptedError

_KEY = "trueact"


class Paused(NodeInterruptedError):
    """Takes a placeholder past the ledger, for a tool whose context Trueact does not see."""

    def __init__(self, placeholder: Any) -> None:
        super().__init__()
        self.placeholder = placeholder


class Approval:
    def __init__(self, context: ToolContext) -> None:
        self._context = context
        self._answers: dict[str, bool] = {}
        if (given := context.tool_confirmation) is not None and (asked := self._last_request()):
            self._answers = {**asked["answers"], asked["id"]: given.confirmed is True}
            context.tool_confirmation = asked["own"] and ToolConfirmation(**asked["own"])

    def ask(self, question: str, id: str) -> bool | None:
        if id in self._answers or not self._context.function_call_id:
            return self._answers.get(id)
        own = self._context.tool_confirmation
        asked = {"id": id, "answers": self._answers, "own": own and own.model_dump(mode="json")}
        self._context.request_confirmation(hint=question, payload={_KEY: asked})
        self._context.actions.skip_summarization = True
        raise Paused({"error": f"Waiting for a person's answer: {question}"})

    def _last_request(self) -> Any:
        for event in reversed(self._context.session.events):
            requests = event.actions.requested_tool_confirmations
            if (request := requests.get(self._context.function_call_id or "")) is not None:
                return request.payload.get(_KEY) if isinstance(request.payload, dict) else None
        return None
