"""Carrying a model's request for a tool through Trueact, and wording the answer."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trueact import _failures
from trueact._agents.gaps import warn_of_unmatched
from trueact._agents.options import Options, in_force
from trueact._agents.unprotected import Unprotected
from trueact._core.errors import ConfigError, Repeated, ResultLost, TrueactError, suggest
from trueact._core.logs import log
from trueact._core.policy import Policy
from trueact._decorator.features import new_call
from trueact._engine import registry
from trueact._engine.call import ToolCall
from trueact._engine.context import (
    Asker,
    Dispatch,
    active_run,
    asker,
    dispatching,
    model_call_id,
    setting,
)
from trueact._engine.outcomes import Delivery
from trueact._engine.registry import tool_of
from trueact._engine.requests import Request, Response
from trueact._engine.tool import Tool, read_signature
from trueact._failures.conventions import is_injected, is_pause, may_name_a_user
from trueact._runtime.runtimes import Blocking, EventLoop, Runtime, drive
from trueact._values.secrets import redacted_json

if TYPE_CHECKING:
    from trueact._spec.live import Admission

REPEAT = "Note: this repeats an earlier call, which was not run again. This answer is that call's."

_JSON_TYPES = {"integer": int, "number": float, "string": str, "boolean": bool}
_WATCH_ONLY = Policy()


def dispatch(
    request: Request, invoke: Callable[[dict[str, Any]], Any], options: Options | None = None
) -> Response:
    """`invoke` runs the tool on the given arguments. Its own errors and pauses pass through."""
    if _is_under_way(request):
        return Response(invoke(dict(request.arguments)))

    def body(**arguments: Any) -> Any:
        return invoke(_as_given(request, arguments))

    def once() -> Any:
        with _admitted(request, state, options) as returned:
            if tool_of(request.function) is not None:
                returned.append(invoke(dict(request.arguments)))
            else:
                call = _call_for(request, body, options, Blocking())
                returned.append(drive(call.make()).hand_over())
        return returned[0]

    with _dispatching(request) as state:
        try:
            if (rules := in_force().rules) is None:
                return _respond(state, once())
            policy = _policy(request, options)
            return _ruled(state, drive(rules.carry(request, state, policy, once, Blocking())))
        except Exception as error:
            if (response := _explain(state, error)) is None:
                raise
            return response


async def dispatch_async(
    request: Request,
    invoke: Callable[[dict[str, Any]], Awaitable[Any]],
    options: Options | None = None,
) -> Response:
    if _is_under_way(request):
        return Response(await invoke(dict(request.arguments)))

    async def body(**arguments: Any) -> Any:
        return await invoke(_as_given(request, arguments))

    async def once() -> Any:
        async with _admitted(request, state, options) as returned:
            if tool_of(request.function) is not None:
                returned.append(await invoke(dict(request.arguments)))
            else:
                call = _call_for(request, body, options, EventLoop())
                returned.append((await call.make()).hand_over())
        return returned[0]

    with _dispatching(request) as state:
        try:
            if (rules := in_force().rules) is None:
                return _respond(state, await once())
            policy = _policy(request, options)
            return _ruled(state, await rules.carry(request, state, policy, once, EventLoop()))
        except Exception as error:
            if (response := _explain(state, error)) is None:
                raise
            return response


def personal_parameters(function: Any) -> list[str]:
    """Those that a framework fills in, and that may say whom a call is for."""
    try:
        parameters = read_signature(function).parameters.values()
    except (TypeError, ValueError):  # A built-in may have no signature.
        return []
    pairs = ((each.name, each.annotation) for each in parameters)
    return [each[0] for each in pairs if is_injected(*each) and may_name_a_user(*each)]


def _is_under_way(request: Request) -> bool:
    """Whether an outer hook has this very request: a native form, or a framework around MCP."""
    outer = dispatching.get()
    if outer is None or not outer.is_open or outer.tool != request.name:
        return False
    return request.call_id in (None, model_call_id.get())


@contextlib.contextmanager
def _dispatching(request: Request) -> Iterator[Dispatch]:
    if (run := active_run()) is not None and run._flaws.open:
        run._flaws.dispatched(request.name, request.call_id)
    registry.note_offered([request.name])
    state = Dispatch(request.name, ask=request.ask, user=request.user)
    who = asker.get() if request.call_id is None else Asker(request.call_id, request.reply, True)
    try:
        with (
            setting(dispatching, state),
            setting(model_call_id, request.call_id),
            setting(asker, who),
        ):
            yield state
    finally:
        state.is_open = False


def _admitted(
    request: Request, state: Dispatch, options: Options | None
) -> "Admission | contextlib.nullcontext[list[Any]]":
    if (spec := in_force().spec) is None:
        return contextlib.nullcontext([])
    policy = _policy(request, options)
    return spec.admit(state, {**_defaults(request), **request.arguments}, request.call_id, policy)


def _policy(request: Request, options: Options | None) -> Policy | None:
    tool = tool_of(request.function)
    return tool.policy if tool else in_force(options).policy_for(request.name)


def _call_for(
    request: Request, body: Callable[..., Any], options: Options | None, runtime: Runtime
) -> ToolCall:
    policy = in_force(options).policy_for(request.name)
    types = tuple(
        (name, _JSON_TYPES.get(str(described.get("type")), Any))
        for name, described in _properties(request).items()
    )
    known_by = request.name, request.description, request.target, types
    parts = *known_by, policy or _WATCH_ONLY, request.failed, isinstance(runtime, EventLoop)
    try:
        tool = _cached_tool(*parts)
    except TypeError:  # A callback that cannot be hashed.
        tool = _tool(*parts)
    arguments = {**_defaults(request), **request.arguments}
    kind = Unprotected if policy is None else None
    if policy is None:
        warn_of_unmatched(in_force(options).policies, request.name)
    call = new_call(tool, functools.partial(body, **arguments), None, runtime, kind)
    call.frameworks_function, call.injected = request.function, request.injected
    call.former_target, call.login = request.former_target, request.login
    call.arguments.defaults, call.arguments.named = _defaults(request), request.arguments.keys()
    return call


def _tool(
    name: str,
    description: str | None,
    target: str | None,
    types: tuple[tuple[str, Any], ...],
    policy: Policy,
    failed: Callable[[Any], object] | None,
    is_async: bool,
) -> Tool:
    def body(**arguments: Any) -> Any:
        """Only the shape: each call brings a body of its own."""

    body.__doc__ = description
    vars(body)["trueact_id"] = target
    update = {"name": name, "failed": _either(policy.failed, failed)}
    tool = Tool(body, policy.model_copy(update=update), is_async)
    tool.is_closure = False  # The name is all that identifies a tool that the user does not own.
    tool.annotations = {**dict(types), "return": Any}
    for key_name in tool.key_names:
        if types and key_name not in dict(types):
            raise ConfigError(
                f"The policy for {name} has {key_name!r} in its key, which is not one of that"
                f" tool's arguments. {suggest(key_name, dict(types))}"
            )
    return tool


_cached_tool = functools.lru_cache(maxsize=256)(_tool)


def _either(
    users: Callable[[Any], object] | None, frameworks: Callable[[Any], object] | None
) -> Callable[[Any], object] | None:
    """A policy's `failed` adds to the framework's own error values, and never excuses one."""
    if users is None or frameworks is None:
        return users or frameworks
    return lambda result: frameworks(result) or users(result)


def _properties(request: Request) -> dict[str, Mapping[str, Any]]:
    properties = request.schema.get("properties") or {}
    return {name: each if isinstance(each, Mapping) else {} for name, each in properties.items()}


def _defaults(request: Request) -> dict[str, Any]:
    return {
        name: each["default"] for name, each in _properties(request).items() if "default" in each
    }


def _as_given(request: Request, arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults that were filled in for identity and callbacks."""
    filled = {
        name: value for name, value in _defaults(request).items() if name not in request.arguments
    }
    return {
        name: value
        for name, value in arguments.items()
        if name not in filled or filled[name] != value
    }


def _respond(state: Dispatch, value: Any) -> Response:
    if "trueact.Dated" in _failures.lineage(type(value)):
        return Response(str(value), dated=value)
    if state.calls and state.calls[-1]._warning:
        return Response(error=state.calls[-1]._warning)
    is_repeat = bool(state.calls) and state.calls[-1].replayed
    pending = "\n".join(dict.fromkeys(call._pending for call in state.calls if call._pending))
    if not pending:
        return Response(value, is_repeat=is_repeat)
    said = value if value is None or isinstance(value, str) else redacted_json(value, ())
    words = f"{pending}\nIts result so far: {said}" if said else pending
    return Response(words, is_repeat=is_repeat, pending=pending, returned=value)


def _ruled(state: Dispatch, end: Response | Delivery) -> Response:
    """A recovery rule's answer, or else the tool's own."""
    return end if isinstance(end, Response) else _respond(state, end.hand_over())


def _explain(state: Dispatch, error: Exception) -> Response | None:
    """What to tell the model, or `None` for an error that is the framework's to deal with."""
    call = state.calls[-1] if state.calls else None
    if isinstance(error, ResultLost):
        if call is not None and call.outcome == "success":
            return replace(_respond(state, str(error)), cause=error)
        return Response(error=f"{state.tool} stopped partway. {error}")
    if isinstance(error, Repeated) and (who := asker.get()) is not None and who.is_model:
        # Not as an error, which a model or a middleware would retry by reflex.
        result = "" if error.result is None else redacted_json(error.result, ())
        return Response(f"{error}\nThat call's result: {result}" if result else str(error))
    if isinstance(error, TrueactError):
        if isinstance(error, ConfigError):
            log("error", "trueact.wrong_use", tool=state.tool, problem=str(error))
        return Response(error=str(error), cause=error)
    is_protected = call is not None and call.key is not None and not call._is_observed
    if call is None or not is_protected or is_pause(error) or not _failures.is_ambiguous(error):
        return None
    # Trueact has retried this as far as it safely could.
    fate = "It had no effect" if call.effect == "absent" else "It may have taken effect in part"
    return Response(
        error=f"{state.tool} failed with {_failures.label(error)}. {fate}. Do not say that it"
        " worked. Repeat the call with the same arguments later, or tell the user that it failed."
    )
