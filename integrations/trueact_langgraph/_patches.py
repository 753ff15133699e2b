from typing import Any

from trueact._hooks.patching import Patch
from trueact._hooks.turns import current_turn


def _run_tool(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    from trueact_langgraph._tools import guarded

    # Another library's wrapt patch may lie under ours, and `__func__` would skip it.
    method = getattr(wrapped, "_self_parent", None) or wrapped.__func__
    return method.__get__(guarded(tool, kwargs.get("tool_call_id")), type(tool))(*args, **kwargs)


def _stream(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    from trueact_langgraph._graphs import GraphCall

    if current_turn() is not None:
        return wrapped(*args, **kwargs)
    return GraphCall(wrapped, graph, *args, **kwargs).stream()


def _stream_async(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    from trueact_langgraph._graphs import GraphCall

    if current_turn() is not None:
        return wrapped(*args, **kwargs)
    return GraphCall(wrapped, graph, *args, **kwargs).stream_async()


PATCHES = [
    Patch("langgraph", "langchain_core.tools.base", "BaseTool.run", _run_tool),
    Patch("langgraph", "langchain_core.tools.base", "BaseTool.arun", _run_tool),
    Patch("langgraph", "langgraph.pregel.main", "Pregel.stream", _stream),
    Patch("langgraph", "langgraph.pregel.main", "Pregel.astream", _stream_async),
]
