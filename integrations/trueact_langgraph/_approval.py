"""Asking a person about a recovery, with an interrupt."""

from langgraph.config import get_config
from langgraph.types import interrupt

_YES = "trueact-yes-"


def ask(question: str, id: str) -> bool | None:
    """LangGraph matches answers to interrupts by their order, so a yes has to name its question."""
    try:
        if not get_config()["configurable"].get("__pregel_checkpointer"):
            return None
    except (RuntimeError, KeyError):  # The tool was called outside a graph.
        return None
    yes = _YES + id
    while True:
        answer = interrupt({"question": question, "yes": yes})
        if not (isinstance(answer, str) and answer.startswith(_YES)):
            return False
        if answer == yes:
            return True
