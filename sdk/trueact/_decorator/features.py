"""Making a call, with the features that are on plugged into it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from opentelemetry import metrics, trace

from trueact._core.errors import ConfigError
from trueact._core.settings import Snapshot, lenient_settings
from trueact._decorator import background
from trueact._decorator.findings import Onlooker
from trueact._decorator.footprints import FINDERS, Footprints, footprints_of
from trueact._decorator.observe import Observed, is_observed, step_out
from trueact._engine import registry
from trueact._engine.call import ToolCall
from trueact._engine.context import active_run, in_saga, open_saga, put_back
from trueact._engine.outcomes import Call
from trueact._engine.tool import Tool
from trueact._failures.witness import running
from trueact._runtime.runtimes import Blocking, EventLoop, Runtime, drive
from trueact._telemetry.calls import CallTrace
from trueact._telemetry.export import NO_METER, NO_TRACER
from trueact._wire import install as watchers
from trueact._wire.attempt import Apart, Wire
from trueact.chaos._engine import active_chaos, injected
from trueact.chaos._saboteur import Saboteur
from trueact.models._cut_off import CutOffCheck, last_reply

_is_importing = False
innermost: list[Callable[[ToolCall], None]] = []  # The last plugs into each write, inside chaos.


def wrapper_for(tool: Tool, receiver: object) -> Callable[..., Any]:
    """What wrapt calls in place of the function. `receiver` is a bound method's object."""

    def call(wrapped: Any, instance: object, args: Any, kwargs: Any) -> Any:
        body = functools.partial(wrapped, *args, **kwargs)
        instance = receiver if instance is None else instance
        before = copy_context()
        try:
            delivery = drive(new_call(tool, body, instance, Blocking()).make())
        except BaseException:
            put_back(before)
            raise
        return delivery.value if delivery.error is None else delivery.hand_over()

    async def call_async(wrapped: Any, instance: object, args: Any, kwargs: Any) -> Any:
        body = functools.partial(wrapped, *args, **kwargs)
        instance = receiver if instance is None else instance
        before = copy_context()
        try:
            delivery = await new_call(tool, body, instance, EventLoop()).make()
        except (KeyboardInterrupt, SystemExit, Exception):  # Not a dropped coroutine's closing.
            put_back(before)
            raise
        return delivery.value if delivery.error is None else delivery.hand_over()

    return call_async if tool.is_async else call


def new_call(
    tool: Tool,
    body: "functools.partial[Any]",
    instance: object,
    runtime: Runtime,
    kind: type[ToolCall] | None = None,
) -> ToolCall:
    if _is_importing and tool.policy.kind != "read":
        raise ConfigError(
            f"{tool.label} was called while the module was imported, and was not sent."
            ' Move that under `if __name__ == "__main__":`.'
        )
    run = active_run()
    try:
        if run is not None and not (run._settings and run._settings.is_current()):
            run._settings = Snapshot()
        in_force = run._settings.settings if run and run._settings else lenient_settings()
        has_mode = in_force.is_observing or tool.policy.mode is not None
        kind = kind or (Observed if has_mode and is_observed(tool, in_force) else ToolCall)
        call = kind(tool, body, instance, runtime, in_force)
        if call.outer is not None:
            step_out(call)
        call.follow = background.follow
        if in_force.problem and call.is_recorded:
            raise ConfigError(in_force.problem)
        # Weakly, so that a call's objects go when it ends and not at the next collection.
        _plug_in(call, weakref.proxy(call))
    except ConfigError:
        if run is not None:  # The agent may swallow this, and the run has still failed.
            failure = Call(
                tool=tool.label, outcome="reported", effect="absent", error="ConfigError"
            )
            run._calls.append(replace(failure, _subject=tool.name))
        raise
    return call


registry.new_call = new_call


def _plug_in(call: ToolCall, weak: ToolCall) -> None:
    tool, in_force = call.tool, call.settings
    if in_force.asks_for_telemetry or _has_provider():
        call.listeners = (CallTrace(weak),)
    if call.is_protected and running.get() is not None:
        call.listeners += (Apart(),)
    chaos = (in_force.asks_for_chaos or injected) and not call.is_probe and active_chaos()
    # Any other call is watched only so that chaos can reach its requests.
    is_watched = call.is_enforced or call.is_observed or (chaos and running.get() is None)
    if tool.is_watched and is_watched:
        if not watchers.is_installed:
            watchers.install()
        call.new_watcher = Onlooker if call.is_observed else Wire
        if tool.service is not None and call.is_enforced:
            call.new_watcher = tool.service.watcher
    if (reply := last_reply.get()) and (reply.cut or reply.so_far):
        call.interceptors += (CutOffCheck(weak),)
    if call.is_probe:  # A check must see the world as it is.
        return
    has_framework = call.is_recorded and not sys.modules.keys().isdisjoint(FINDERS)
    if has_framework and (footprints := footprints_of(call)):
        call.interceptors += (Footprints(weak, footprints),)
    if chaos:
        call.interceptors += (Saboteur(chaos, weak),)
    is_a_write = call.is_protected and tool.policy.kind != "read"
    if in_saga.get() is not None and is_a_write and (saga := open_saga()) is not None:
        saga.join(call)
    if innermost and call.is_recorded:
        innermost[-1](weak)
    if tool.policy.fallback is not None and call.is_enforced:
        from trueact.recovery._fallback import Standby

        call.interceptors += (Standby(weak, tool.policy.fallback),)


@contextlib.contextmanager
def only_importing() -> Iterator[None]:
    """An operator's command imports a script for its tools, and must not set off its work."""
    global _is_importing
    _is_importing = True
    try:
        yield
    finally:
        _is_importing = False


def _has_provider() -> bool:
    """Whether the application, or a framework, would see a span or a measurement."""
    try:
        return (
            not isinstance(trace.get_tracer_provider(), NO_TRACER)
            or type(metrics.get_meter_provider()).__name__ not in NO_METER
            or trace.get_current_span().is_recording()
        )
    except Exception:  # Telemetry may fail, but only quietly.
        return False
