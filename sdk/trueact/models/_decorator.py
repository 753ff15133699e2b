"""`@guarded`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

import wrapt
from pydantic import BaseModel

from trueact._errors import ConfigError
from trueact._policy import Duration
from trueact._runtimes import Blocking, EventLoop, Runtime, drive
from trueact.models._endpoint import Endpoint
from trueact.models._exchange import Exchange
from trueact.models._guard import Guard
from trueact.models._hook import ModelCall, Received
from trueact.models._reply import ProblemKind, Prompt, Reply, Schema
from trueact.models._returned import read_returned, write_returned
from trueact.models._wire._json import all_text

_F = TypeVar("_F", bound=Callable[..., Any])
_Shape = Schema | type[BaseModel]


class _GuardedOptions(TypedDict, total=False):
    attempts: int
    deadline: Duration | None
    fallbacks: Sequence[Callable[..., Any] | Endpoint]
    cooldown: Duration
    accept: ProblemKind | Sequence[ProblemKind]
    tools: Sequence[Mapping[str, Any]] | Mapping[str, _Shape]
    schema: _Shape


@overload
def guarded(guard: Guard = ..., /, **options: Unpack[_GuardedOptions]) -> Callable[[_F], _F]: ...
@overload
def guarded(function: _F, /, **options: Unpack[_GuardedOptions]) -> _F: ...
def guarded(target: Any = None, /, **options: Any) -> Any:
    """Guard a function that makes one call to a model, and returns the reply or its text.

    It takes the options of `Guard`, or a `Guard`. A fallback is a function of the same arguments.
    `tools` and `schema` say what the reply's tool calls and its JSON must look like.
    """
    tools, schema = options.pop("tools", None), options.pop("schema", None)
    expected = _tools(tools), None if schema is None else _schema(schema)
    if tools is not None and expected[0] is None:
        raise ConfigError("tools is the list that the provider takes, or maps names to schemas.")
    if isinstance(target, Guard):
        guard = Guard(**(dict(target) | options)) if options else target
        return functools.partial(_decorate, guard, *expected)
    decorate = functools.partial(_decorate, Guard(**options), *expected)
    return decorate if target is None else decorate(target)


class _FunctionCall(ModelCall[Any]):
    def __init__(self, prompt: Prompt, body: "functools.partial[Any]", runtime: Runtime) -> None:
        self.prompt, self._body, self._runtime = prompt, body, runtime

    async def send(self, fallback: Any) -> Any:
        function, body = fallback or self._body.func, self._body
        job = functools.partial(function, *body.args, **body.keywords)
        answer = await self._runtime.call(job, _is_async(function))
        if inspect.iscoroutine(answer):
            answer.close()
            raise ConfigError("A guarded function that awaits its model must be an `async def`.")
        return answer

    def read(self, answer: Any) -> Reply | None:
        return read_returned(answer)

    def write(self, answer: Any, reply: Reply) -> Any:
        return write_returned(answer, reply)

    def takes(self, fallback: object) -> bool:
        return True


def _decorate(
    guard: Guard, tools: Mapping[str, Schema] | None, schema: Schema | None, function: Any
) -> Any:
    _refuse_misuse(function, guard)
    name = getattr(function, "__name__", type(function).__name__)

    async def exchange(body: "functools.partial[Any]", runtime: Runtime) -> Received[Any]:
        model = body.keywords.get("model")
        prompt = Prompt(
            model=model if isinstance(model, str) else name,
            tools=tools or _tools(body.keywords.get("tools")),
            output_schema=schema,
            context=all_text([*body.args, *body.keywords.values()]),
        )
        call = _FunctionCall(prompt, body, runtime)
        return await Exchange(call, guard, runtime, is_explicit=True).complete()

    def call(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
        return drive(exchange(functools.partial(wrapped, *args, **kwargs), Blocking())).answer

    async def call_async(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
        return (await exchange(functools.partial(wrapped, *args, **kwargs), EventLoop())).answer

    return wrapt.FunctionWrapper(function, call_async if _is_async(function) else call)


def _refuse_misuse(function: Any, guard: Guard) -> None:
    if not callable(function):
        raise ConfigError("@guarded goes on a function, and takes its options by keyword.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(
            "@guarded needs the whole reply. Guard a function that reads the stream to its end, or"
            " use trueact.instrument(guard=True), which holds streams itself."
        )
    for fallback in guard.fallbacks:
        if not (callable(fallback) or isinstance(fallback, Endpoint)):
            raise ConfigError("A fallback of @guarded is a function or an Endpoint.")
        if _is_async(fallback) and not _is_async(function):
            raise ConfigError("A sync function cannot fall back to an async one.")


def _is_async(function: Any) -> bool:
    # The clients' async methods sit behind sync wrappers.
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))


def _schema(shape: object) -> Schema:
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return shape.model_json_schema()
    if not isinstance(shape, Mapping):
        raise ConfigError("A schema is a pydantic model, or a JSON Schema as a dict.")
    return shape


def _tools(tools: object) -> Mapping[str, Schema] | None:
    if isinstance(tools, Mapping):
        return {name: _schema(shape) for name, shape in tools.items()}
    if not isinstance(tools, list | tuple) or not all(isinstance(t, Mapping) for t in tools):
        return None
    described = [tool.get("function") or tool for tool in tools]
    if not all("name" in tool for tool in described):
        return None
    return {t["name"]: t.get("parameters") or t.get("input_schema") or {} for t in described}
