"""Carrying ADK's tool calls through Trueact.

Each class of tool has its own `run_async`, so a class is hooked when a tool of it is first about
to run. The hook acts only on the call that `expect` has announced.
"""

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import wrapt
from google.adk.agents import BaseAgent
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_context import ToolContext

from trueact._agents.dispatch import REPEAT, dispatch, dispatch_async, personal_parameters
from trueact._agents.options import Options, in_force
from trueact._core.errors import ResultLost
from trueact._engine.context import in_scope, setting
from trueact._engine.registry import tool_of
from trueact._engine.requests import Request, Response
from trueact._failures.results import is_error, is_placeholder
from trueact._runtime.runtimes import drive, on_thread
from trueact_adk import _footprint
from trueact_adk._approval import Approval, Paused
from trueact_adk._requests import CONTROL_FLOW, current_requests

_pools: Any
try:
    from google.adk.utils import _sync_runner as _pools
except ImportError:  # Earlier versions have no pool for tools.
    _pools = None

_Invoke = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True, slots=True)
class _Call:
    tool: BaseTool
    context: ToolContext
    options: Options | None
    method: str


_expected: ContextVar[_Call | None] = ContextVar("trueact_adk_call", default=None)
_branch: ContextVar[str | None] = ContextVar("trueact_adk_branch", default=None)
_hooked: set[tuple[type, str]] = set()
_lock = threading.Lock()


def expect(tool: BaseTool, context: ToolContext, options: Options | None) -> None:
    """ADK is about to run this tool in this task, unless a callback or a confirmation stops it."""
    if tool.name in CONTROL_FLOW:
        return
    method = _innermost_method(tool)
    owner = _owner(tool, method)
    with _lock:
        if (owner, method) not in _hooked:
            wrapt.wrap_function_wrapper(owner, method, functools.partial(_hook, method))
            _hooked.add((owner, method))
    _expected.set(_Call(tool, context, options, method))


@contextlib.contextmanager
def on_branch(context: ToolContext) -> Iterator[None]:
    """ADK has a branch for each parallel agent, each lane of a fan-out and each delegated task."""
    branch = context._invocation_context.branch
    if not branch or branch == _branch.get():
        yield
        return
    with setting(_branch, branch), in_scope(branch):
        yield


def _innermost_method(tool: BaseTool) -> str:
    """The one after ADK's checks of arguments and before it turns exceptions into results."""
    if isinstance(tool, FunctionTool):
        is_plain = _owner(tool, "run_async") is FunctionTool and not _is_generator(
            _function_of(tool)
        )
        if is_plain or tool_of(_function_of(tool)) is not None:
            return "_invoke_callable"
    elif any(base.__name__ == "BaseAuthenticatedTool" for base in type(tool).__mro__):  # MCP's.
        return "_run_async_impl"
    return "run_async"


def _owner(tool: BaseTool, method: str) -> type:
    return next(base for base in type(tool).__mro__ if method in vars(base))


def _function_of(tool: FunctionTool) -> Any:
    function = tool.func
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _hook(method: str, wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    call = _expected.get()
    if call is None or call.tool is not tool or call.method != method:
        return wrapped(*args, **kwargs)
    if not (method == "_invoke_callable" and isinstance(tool, FunctionTool)):
        return _carry(call, kwargs["args"], None, lambda given: wrapped(**kwargs | {"args": given}))
    target, arguments = args
    if target is not tool.func:  # The `require_confirmation` predicate.
        return wrapped(*args, **kwargs)
    injected = {name: arguments[name] for name in tool._ignore_params if name in arguments}
    own = {name: value for name, value in arguments.items() if name not in injected}
    return _carry(call, own, _function_of(tool), lambda given: wrapped(target, given | injected))


async def _carry(call: _Call, arguments: dict[str, Any], function: Any, invoke: _Invoke) -> Any:
    tool, is_verified = call.tool, tool_of(function) is not None
    has_policy = not is_verified and in_force(call.options).policy_for(tool.name) is not None
    context, reply = call.context, _reply_of(call.context)
    # A workflow's tool node is code, and makes up a new id for each try.
    is_code = reply is None and not isinstance(getattr(context, "node", None), BaseAgent | None)
    takes_context = _takes_context(tool)
    request = Request(
        tool.name,
        arguments,
        None if is_code else context.function_call_id,
        function,
        description=tool.description,
        ask=Approval(context).ask,
        reply=reply,
        injected={"tool_context": context} if takes_context else {},
    )
    if (requests := current_requests.get()) is not None:
        requests.dispatched(context.function_call_id, tool.name)
    if has_policy:
        request = replace(request, schema=_schema(tool), failed=is_error)
        request = _with_server(request, tool)

    async def run(given: dict[str, Any]) -> Any:
        result = await invoke(given)
        if not is_verified and is_placeholder(None, [call.context]):
            raise Paused(result)
        return result

    def run_blocking() -> Response:
        with _pools.use_sync_callable_runner(None) if _pools else contextlib.nullcontext():
            return dispatch(request, lambda given: drive(run(given)), call.options)

    try:
        running = setting(
            _footprint.running, context if takes_context or function is None else None
        )
        with setting(_expected, None), on_branch(context), running:
            # ADK runs a sync function on the event loop, where waiting would stop every session.
            if (is_verified or has_policy) and function is not None and not _is_async(function):
                response = await _off_the_loop(run_blocking)
            else:
                response = await dispatch_async(request, run, call.options)
    except Paused as paused:
        return paused.placeholder
    if is_code and isinstance(response.cause, ResultLost):
        raise response.cause  # The next node would take the words for the result.
    return _for_model(response)


def _reply_of(context: ToolContext) -> str | None:
    """The id of the latest event on this branch that has the call. A session keeps it."""
    branch = context._invocation_context.branch
    for event in reversed(context.session.events):
        calls = event.get_function_calls() if event.branch == branch else ()
        if any(call.id == context.function_call_id for call in calls):
            return event.id
    return None


def _takes_context(tool: BaseTool) -> bool:
    if isinstance(tool, FunctionTool):
        return bool(personal_parameters(tool.func))
    # ADK hands it to every class of tool. Its own for MCP may make a user's headers of it.
    is_users = not type(tool).__module__.startswith("google.")
    return is_users or getattr(tool, "_header_provider", None) is not None


def _with_server(request: Request, tool: BaseTool) -> Request:
    given = getattr(getattr(tool, "_mcp_session_manager", None), "_connection_params", None)
    if given is None:
        return request
    from trueact_mcp._targets import configured_by

    return configured_by(given).on(request, former_target="")


def _off_the_loop(work: Callable[[], Response]) -> Awaitable[Response]:
    pool = _pools.resolve_sync_callable_runner() if _pools else None
    return pool(work, {}) if pool is not None else asyncio.wrap_future(on_thread(work))


def _is_generator(function: Any) -> bool:
    forms = (function, inspect.unwrap(function), type(function).__call__)
    return any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in forms)


def _is_async(function: Any) -> bool:
    forms = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, forms))


def _schema(tool: BaseTool) -> dict[str, Any]:
    declaration = tool._get_declaration()
    if declaration is None:
        return {}
    if declaration.parameters is not None:
        return declaration.parameters.json_schema.model_dump(mode="json", exclude_none=True)
    return declaration.parameters_json_schema or {}


def _for_model(response: Response) -> Any:
    if response.error is not None:
        return {"error": response.error}
    if not response.is_repeat:
        return response.value
    result = response.value if isinstance(response.value, dict) else {"result": response.value}
    return {**result, "trueact_note": REPEAT}
