from typing import Any

from trueact._hooks.patching import Patch
from trueact._hooks.turns import current_turn
from trueact.models._cut_off import is_sealed

_APPROVAL = "langchain.agents.middleware.human_in_the_loop"


def _unbound(wrapped: Any) -> Any:
    # Another library's wrapt patch may lie under ours, and `__func__` would skip it.
    return getattr(wrapped, "_self_parent", None) or wrapped.__func__


def _run_tool(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    from trueact_langgraph._tools import guarded

    copy = guarded(tool, kwargs.get("tool_call_id"))
    return _unbound(wrapped).__get__(copy, type(tool))(*args, **kwargs)


def _should_interrupt(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    call = args[0] if args else kwargs["tool_call"]
    return not is_sealed(call["args"]) and wrapped(*args, **kwargs)


def _resolve_per_call(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    request = args[0] if args else kwargs["request"]
    return (request, None) if is_sealed(request.tool_call["args"]) else wrapped(*args, **kwargs)


def _on_model(attribute: str, way: str) -> Patch:
    def wrapper(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
        from trueact_langgraph import _models

        if "_is_hooked" in vars(model):
            return wrapped(*args, **kwargs)
        return getattr(_models, way)(_unbound(wrapped), model, None, *args, **kwargs)

    module = "langchain_core.language_models.chat_models"
    return Patch("langgraph", module, f"BaseChatModel.{attribute}", wrapper)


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
    _on_model("_generate_with_cache", "invoke"),
    _on_model("_agenerate_with_cache", "invoke_async"),
    *(
        _on_model(name, "stream")
        for name in ("stream", "astream", "_iter_v2_events", "_aiter_v2_events")
    ),
    Patch("langchain", _APPROVAL, "HumanInTheLoopMiddleware._should_interrupt", _should_interrupt),
    Patch("langchain", _APPROVAL, "HumanInTheLoopMiddleware._resolve_per_call", _resolve_per_call),
]
