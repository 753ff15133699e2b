"""Where `trueact.instrument()` hooks AutoGen, which has no middleware."""

import importlib
from typing import Any

from trueact._core.patches import Patch

OLDEST = {"autogen-agentchat": "0.7.5"}

_TOOLS, _AGENTS = "autogen_core.tools", "autogen_agentchat.agents"
_TEAMS = "autogen_agentchat.teams"


def _patch(module: str, attribute: str, home: str, hook: str) -> Patch:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        # Imported at the first call, because it imports the framework.
        found = getattr(importlib.import_module(f"trueact_autogen.{home}"), hook)
        return found(wrapped, instance, *args, **kwargs)

    return Patch(module.partition(".")[0], module, attribute, wrapper)


def _look_up(lookup: Any, client: Any, args: Any, _: Any) -> Any:
    if args[0] not in ("create", "create_stream"):
        return lookup(*args)
    return importlib.import_module("trueact_autogen._models").method(lookup, client, *args)


PATCHES = [
    Patch("autogen_core", "autogen_core.models", "ChatCompletionClient.__getattribute__", _look_up),
    _patch(_AGENTS, "AssistantAgent._call_llm", "_models", "ask_model"),
    _patch(_AGENTS, "AssistantAgent._reflect_on_tool_use_flow", "_models", "ask_model"),
    _patch(_TOOLS, "BaseTool.run_json", "_tools", "run_json"),
    _patch(_TOOLS, "StaticWorkbench.call_tool", "_tools", "call_tool"),
    _patch(_AGENTS, "AssistantAgent._execute_tool_call", "_workbench", "execute_tool_call"),
    _patch(_AGENTS, "BaseChatAgent.run", "_turns", "run"),
    _patch(_AGENTS, "BaseChatAgent.run_stream", "_turns", "stream"),
    _patch(_AGENTS, "BaseChatAgent.on_messages_stream", "_turns", "stream"),
    _patch(_AGENTS, "AssistantAgent.on_messages_stream", "_turns", "stream"),
    _patch(_AGENTS, "AssistantAgent.on_reset", "_turns", "forget"),
    _patch(_AGENTS, "AssistantAgent.save_state", "_turns", "save"),
    _patch(_AGENTS, "AssistantAgent.load_state", "_turns", "load"),
    _patch(_AGENTS, "UserProxyAgent._get_input", "_turns", "listen"),
    _patch(_TEAMS, "BaseGroupChat.run_stream", "_turns", "stream"),
    _patch(_TEAMS, "BaseGroupChat.reset", "_turns", "forget"),
    _patch(_TEAMS, "BaseGroupChat.save_state", "_turns", "save"),
    _patch(_TEAMS, "BaseGroupChat.load_state", "_turns", "load"),
]
