"""`@verified`."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import wrapt

from trueact._core import patches
from trueact._core.errors import ConfigError
from trueact._core.policy import Policy, takes_options_of
from trueact._decorator.features import wrapper_for
from trueact._decorator.registered import refuse_if_registered
from trueact._decorator.threads import follow_into_threads
from trueact._engine.registry import Protected, register, tool_of
from trueact._engine.tool import Tool
from trueact._telemetry import gauges
from trueact._wire.install import install

_NOTHING: Any = object()


@takes_options_of(keywords=Policy, shared=Policy)
def verified(target: Any = _NOTHING, /, **options: Any) -> Any:
    """Protect a tool: one effect for each intent, and no success that a check refutes.

    ```python
    @verified(postcondition=find_charge, settle=2, key="order")
    def pay(order: str) -> str: ...
    ```

    Use it bare, with the options of `Policy`, or with a `Policy` and options that override it.
    It goes directly on the function, below any framework's decorator.
    """
    if isinstance(target, Policy):
        policy = Policy(**(dict(target) | options)) if options else target
        return functools.partial(_decorate, policy)
    decorate = functools.partial(_decorate, Policy(**options))
    return decorate if target is _NOTHING else decorate(target)


class _BoundVerified(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    @property
    def __func__(self) -> Any:
        """Frameworks bind this to an object again, so it must not be the bare function."""
        if not inspect.ismethod(self.__wrapped__):
            raise AttributeError("__func__")
        return getattr(self._self_parent, "__func__", self._self_parent)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        owner = copy.deepcopy(getattr(self.__wrapped__, "__self__", None), memo)
        return self if owner is None else self.__func__.__get__(owner)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        owner, tool = getattr(self.__wrapped__, "__self__", self._self_owner), tool_of(self)
        # After `safe_pay = verified(pay)`, its own name leads to the bare function.
        for name in (self.__name__, *dir(owner)):
            if tool_of(inspect.getattr_static(owner, name, None)) is tool:
                return getattr, (owner, name)
        raise ConfigError(f"{self.__qualname__} cannot be pickled: its object has no name for it.")


class _ByNameOnly:
    """cloudpickle copies a script's function from its code and `__dict__`, without our wrapper."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise ConfigError(
            f"{self._label} would lose @verified if it were pickled by value. Define it at the top"
            " of a module that the other process can import."
        )


class _Verified(Protected):
    # No annotation may go in this body: it would hide the function's own `__annotations__`.
    __bound_function_wrapper__ = _BoundVerified

    def __init__(self, target: Any, call: Callable[..., Any], tool: Tool) -> None:
        super().__init__(target, call, tool)
        vars(tool.function)["_trueact_by_name"] = _ByNameOnly(tool.label)
        if target is not tool.function:
            self._self_function = _Verified(tool.function, wrapper_for(tool, None), tool)

    @property
    def __func__(self) -> Any:
        return self._self_function

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__qualname__


def _decorate(policy: Policy, target: Any) -> Any:
    function = _function_of(target)
    refuse_if_registered(function)
    tool = Tool(function, policy)
    register(tool, target)
    _refuse_copies_of_source()
    if policy.kind != "read":
        follow_into_threads()
        gauges.start()
    if tool.is_watched:
        install()  # Now, since a SQLite connection is watched only if it is opened later.
    receiver = target.__self__ if inspect.ismethod(target) else None
    return _Verified(target, wrapper_for(tool, receiver), tool)


@functools.cache
def _refuse_copies_of_source() -> None:
    """AutoGen dumps a tool, or hands it to a code executor, as its source without the decorator."""

    def to_code(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
        if tool := tool_of(getattr(args[0], "func", args[0])):  # `with_requirements` wraps.
            raise ConfigError(
                f"{tool.label} cannot be dumped or given to a code executor: AutoGen would copy it"
                " without @verified. Build the tool in code, or protect it with"
                " instrument(policies=...) in place of the decorator."
            )
        return wrapped(*args, **kwargs)

    for module in ("core.code_executor._func_with_reqs", "ext.code_executors._common"):
        patches.want(patches.Patch.of_client(f"autogen_{module}", "_to_code", to_code))


def _function_of(target: Any) -> Callable[..., Any]:
    """The plain function beneath `target`, if it is one that can be protected."""
    is_method = inspect.ismethod(target) or isinstance(target, classmethod | staticmethod)
    function = target.__func__ if is_method else target
    if not inspect.isfunction(function):
        raise ConfigError(
            f"@verified goes on a function or method, and was given a {type(target).__name__}. Put"
            " it directly on the def, below the framework's own decorator, and pass options by"
            " keyword. For a partial or another callable, write a def that calls it."
        )
    name = function.__qualname__
    if function.__module__ and function.__module__.startswith("trueact.services."):
        raise ConfigError(f"Call a ready policy, with brackets: @verified(services.{name}()).")
    if tool_of(target) is not None:
        raise ConfigError(f"{name} is already verified. Put all its options in one decorator.")
    innermost = inspect.unwrap(function)
    for each in (function, innermost):
        if inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each):
            raise ConfigError(
                f"{name} is a generator, whose work happens after the call returns. Move the write"
                " into a plain function, verify that, and call it from the generator."
            )
    if inspect.iscoroutinefunction(innermost) and not inspect.iscoroutinefunction(function):
        raise ConfigError(
            f"{name} is an async function behind a sync wrapper. Put @verified directly on the"
            " `async def`, below that wrapper."
        )
    return function
