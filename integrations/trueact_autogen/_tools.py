"""Dispatching a tool's `run`, which is inside AutoGen's span and after its validation.

AutoGen has no hook there. So its own methods are called on stand-ins, which last for one request
and leave the user's objects as they are.

Code that calls `run_json` itself gets a repeat unmarked, and a failure as a plain `TrueactError`.
A direct call to `run_json_stream` gets no policy or chaos.
"""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

import wrapt
from autogen_core import CancellationToken
from autogen_core.tools import BaseStreamTool, BaseTool, FunctionTool
from pydantic import BaseModel

from trueact import TrueactError
from trueact._agents.dispatch import REPEAT, dispatch, dispatch_async
from trueact._agents.options import Options, in_force
from trueact._engine.registry import tool_of
from trueact._engine.requests import Request, Response
from trueact_autogen._models import is_handoff, reply_with
from trueact_autogen._teams import as_member, join_team

_NOTHING: Any = object()


class Guarded(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A tool, under the name that the model knows."""

    def __init__(self, tool: BaseTool[Any, Any], name: str, options: Options | None) -> None:
        super().__init__(tool)
        self._self_name, self._self_options = name, options
        self._self_call_id: str | None = None
        self._self_response = Response()
        self._self_returned = _NOTHING  # What the tool itself last gave.

    async def run_json(
        self,
        args: Mapping[str, Any],
        cancellation_token: CancellationToken,
        call_id: str | None = None,
    ) -> Any:
        self._self_call_id = call_id
        value = await self.__class__.run_json(self, args, cancellation_token, call_id=call_id)
        self._raise_error()
        return value

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> Any:
        tool = self.__wrapped__
        if isinstance(tool, FunctionTool) and not inspect.iscoroutinefunction(tool._func):
            threaded: Any = _Replacing(tool, _func=self._in_this_context(args))
            return await tool.__class__.run(threaded, args, cancellation_token)
        return await self._dispatch(args, lambda given: tool.run(given, cancellation_token))

    def return_value_as_string(self, value: Any) -> str:
        try:
            text: str = self.__wrapped__.return_value_as_string(value)
        except Exception:
            if value is self._self_returned and not self._is_protected():
                raise
            # A notice, a spoilt result, or a model with a `Decimal`. An error would hide a success.
            text = value.model_dump_json() if isinstance(value, BaseModel) else str(value)
        return f"{REPEAT}\n{text}" if self._self_response.is_repeat else text

    def _in_this_context(self, args: BaseModel) -> Callable[..., Any]:
        """The whole dispatch goes to AutoGen's thread, so a timeout cannot lose sight of it."""

        def call(**arguments: Any) -> Any:
            def invoke(given: dict[str, Any]) -> Any:
                self._self_returned = self.__wrapped__._func(**arguments | given)
                return self._self_returned

            with as_member():
                self._self_response = dispatch(self._request(args), invoke, self._self_options)
            return self._self_response.error or self._self_response.value

        return functools.partial(contextvars.copy_context().run, call)

    async def _dispatch(self, args: BaseModel, run: Callable[[Any], Awaitable[Any]]) -> Any:
        async def invoke(given: dict[str, Any]) -> Any:
            sent = {name: value for name, value in given.items() if name in args.model_fields_set}
            self._self_returned = await run(args.model_copy(update=sent))
            return self._self_returned

        with as_member():
            request = self._request(args)
            self._self_response = await dispatch_async(request, invoke, self._self_options)
        return self._self_response.error or self._self_response.value

    def _request(self, args: BaseModel) -> Request:
        tool = self.__wrapped__
        return Request(
            self._self_name,
            dict(args),
            self._self_call_id,
            _users_function(tool),
            tool.schema.get("parameters", {}),
            tool.description,
            reply=reply_with(self._self_call_id),
        )

    def _is_protected(self) -> bool:
        policy = in_force(self._self_options).policy_for(self._self_name)
        return policy is not None or tool_of(_users_function(self.__wrapped__)) is not None

    def _raise_error(self) -> None:
        # Only now that AutoGen's span has ended: it would overwrite the error's type.
        if self._self_response.error is not None:
            raise TrueactError(self._self_response.error)


class GuardedStream(Guarded):
    """Its events pass as they come. Its last item is its result, and goes through Trueact."""

    @property
    def _return_type(self) -> Any:
        is_own = self._self_response.value is self._self_returned
        return self.__wrapped__._return_type if is_own else object

    async def run_json_stream(
        self,
        args: Mapping[str, Any],
        cancellation_token: CancellationToken,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        self._self_call_id = call_id
        async for item in self.__class__.run_json_stream(self, args, cancellation_token, call_id):
            if self._self_response.error is None:
                yield item
        self._raise_error()

    async def run_stream(
        self, args: BaseModel, cancellation_token: CancellationToken
    ) -> AsyncGenerator[Any, None]:
        tool = self.__wrapped__
        events: asyncio.Queue[Any] = asyncio.Queue()

        async def run(given: Any) -> Any:
            last = held = _NOTHING
            async for last in tool.run_stream(given, cancellation_token):
                if held is not _NOTHING:
                    events.put_nowait(held)
                held = last if isinstance(last, tool.return_type()) else _NOTHING
                if held is _NOTHING:
                    events.put_nowait(last)
            if held is _NOTHING:
                raise TypeError(f"{tool.name} ended without a {tool.return_type().__name__}.")
            return held

        work = asyncio.ensure_future(self._dispatch(args, run))
        work.add_done_callback(lambda _: events.put_nowait(_NOTHING))
        try:
            while (event := await events.get()) is not _NOTHING:
                yield event
            result = await work
            yield "" if result is None else result
        finally:
            work.cancel()


class _Replacing(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, original: object, **attributes: object) -> None:
        super().__init__(original)
        self._self_attributes = attributes

    def __getattr__(self, name: str) -> Any:
        if name in self._self_attributes:
            return self._self_attributes[name]
        return super().__getattr__(name)


def guarding(workbench: Any, name: str, options: Options | None) -> Any:
    """A stand-in for a static workbench, or `None` if `name` is no `BaseTool` of it."""
    own_name = workbench._override_name_to_original.get(name, name)
    tools = list(workbench._tools)
    for place, tool in enumerate(tools):
        if tool.name == own_name and isinstance(tool, BaseTool):
            kind = GuardedStream if isinstance(tool, BaseStreamTool) else Guarded
            tools[place] = kind(tool, name, options)
            return _Replacing(workbench, _tools=tools)
    return None


def call_tool(call: Any, workbench: Any, /, name: str, *args: Any, **kwargs: Any) -> Any:
    """For agents on the core API, which call a workbench themselves."""
    join_team()
    stand_in = None if isinstance(workbench, _Replacing) else guarding(workbench, name, None)
    if stand_in is None:
        return call(name, *args, **kwargs)
    return _function_of(call)(stand_in, name, *args, **kwargs)


async def run_json(
    call: Any,
    tool: Any,
    /,
    args: Mapping[str, Any],
    cancellation_token: CancellationToken,
    call_id: str | None = None,
) -> Any:
    """For agents on the core API, which call a tool themselves."""
    if isinstance(tool, Guarded) or is_handoff(tool):
        return await call(args, cancellation_token, call_id)
    join_team()
    guarded = Guarded(tool, tool.name, None)
    guarded._self_call_id = call_id
    value = await _function_of(call)(guarded, args, cancellation_token, call_id)
    guarded._raise_error()
    return value


def _function_of(method: Any) -> Any:
    """A patched method's own function, so that a subclass's override is not entered again."""
    return getattr(method, "__func__", None) or method.__wrapped__


def _users_function(tool: object) -> object:
    function = getattr(tool, "_func", None)
    return function.func if isinstance(function, functools.partial) else function
