"""Running the user's code: the tool's body and its callbacks. What happens becomes a value."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any

from trueact import _failures
from trueact._core.errors import ConfigError, Repeated, ResultLost
from trueact._engine import answers
from trueact._engine.context import Frame
from trueact._engine.outcomes import Attempt, Value
from trueact._engine.plugins import Watcher
from trueact._engine.tool import Callback
from trueact._failures import results
from trueact._failures.conventions import is_pause
from trueact._ledger.record import Ending
from trueact._runtime.runtimes import Job, Overdue, Raised
from trueact._values.codec import Unencodable

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall

_UNSTARTED = (CoroutineType, GeneratorType, AsyncGeneratorType)


async def run(call: "ToolCall", is_repair: bool = False) -> Attempt:
    """Run the body, or the repair, once."""
    tool, timeout = call.tool, call.tool.timeout if call.is_enforced else None
    call.key = call.claim.record.key
    call.sends += not is_repair
    # On an event loop a sync repair runs on a thread, which a time limit could not stop.
    if timeout is None or (
        is_repair and tool.is_async and tool.repair and not tool.repair.is_async
    ):
        attempt = await _attempt(call, is_repair)
    else:
        try:
            job = functools.partial(_attempt, call, is_repair)
            attempt = await call.runtime.within(timeout, job, writes=True)
        except TimeoutError as expired:
            error = TimeoutError(f"{tool.label} took longer than {timeout:g} s")
            attempt = Attempt(Ending.AMBIGUOUS, error=error, label="TimeoutError", retryable=True)
            attempt.overdue = expired.future if isinstance(expired, Overdue) else None
            if call.cut_short is not None and attempt.overdue is None:
                attempt.writes = call.cut_short.writes
    if call.steps is not None:
        attempt = with_steps(call, attempt)
    if is_repair:
        call.repairs += 1
    else:
        call.last_attempt = attempt
        call.first_attempt = call.first_attempt or attempt
    for listener in call.listeners:
        listener.attempted(attempt, is_repair)
    if attempt.label:
        event = "trueact.repair" if is_repair else "trueact.attempt"
        call.log("info", event, **described(call, attempt))
    return attempt


async def consult(
    call: "ToolCall",
    callback: Callback,
    values: dict[str, Any],
    in_frame: bool = False,
    key: str | None = None,
) -> Any:
    """Run a callback that only reads. In a frame, it can use `current()`, which shows `key`."""
    function = call.arguments.bind(callback, values)
    frame = Frame(call, is_check=True) if in_frame else None
    if frame is not None and key is not None:
        frame.key = key
    timeout = call.tool.timeout if call.is_enforced else None
    if timeout is None:
        answer = await _run_in(frame, call, function, callback.is_async, False)
    else:
        job = functools.partial(_run_in, frame, call, function, callback.is_async, False)
        answer = await call.runtime.within(timeout, job)
    if isinstance(answer, _UNSTARTED):
        raise _unstarted(answer, f"The {callback.option} of {call.tool.label}")
    return answer


async def read_before(call: "ToolCall") -> Attempt | None:
    """Put what `before` returns in the record, or give the attempt that stands for its failure."""
    tool, arguments = call.tool, call.arguments
    assert tool.before is not None
    try:
        value = await consult(call, tool.before, arguments.snapshot(), in_frame=True)
        call.claim.record.before = arguments.stand_in(value)
        return None
    except Unencodable as problem:
        error: BaseException = ConfigError(
            f"What `before` returns for {tool.label} must be plain data, but {problem}."
            " Nothing was sent."
        )
    except Exception as raised:
        if _failures.is_interruption(raised):
            raise
        error = unwrapped(raised)
        error.add_note(f"Raised by `before`, so {tool.label} was not sent.")
    return Attempt(Ending.NO_EFFECT, error=error, label=_failures.label(error))


def with_steps(call: "ToolCall", attempt: Attempt) -> Attempt:
    steps = call.steps
    if steps is None or not (steps.had_effect or steps.open):
        return attempt
    return replace(attempt, stepped=True, open_steps=bool(steps.open))


def described(call: "ToolCall", attempt: Attempt) -> dict[str, Any]:
    """For the log and the span."""
    ending = "overdue" if attempt.overdue else attempt.ending.value
    return {"attempt": call.sends, "ending": ending, "error": attempt.label or None}


def unwrapped(error: BaseException) -> BaseException:
    return error.error if isinstance(error, Raised) else error


async def _attempt(call: "ToolCall", is_repair: bool) -> Attempt:
    if call.new_watcher is None:
        return await _run_body(call, is_repair, None)
    watcher = call.new_watcher(call)
    try:
        attempt = await _run_body(call, is_repair, watcher)
    except BaseException:
        call.cut_short = watcher.ending(Attempt(Ending.CUT_OFF))
        call.claim.record.landed |= call.cut_short.landed
        raise
    return watcher.ending(attempt)


async def _run_body(call: "ToolCall", is_repair: bool, watcher: Watcher | None) -> Attempt:
    tool, arguments, record = call.tool, call.arguments, call.claim.record
    try:
        function: Callable[[], Any] = call.body
        is_async = tool.is_async
        if is_repair and tool.repair is not None:
            function = arguments.bind(tool.repair, arguments.snapshot(record.arguments))
            is_async = tool.repair.is_async
        elif record.arguments != arguments.stored or arguments.were_changed():
            function = arguments.rebind(call.body.func, arguments.snapshot(record.arguments))
        frame = Frame(call) if call.is_protected else None
        send: Job[Any] = functools.partial(_run_in, frame, call, function, is_async, True)
        for interceptor in () if is_repair else reversed(call.interceptors):
            send = functools.partial(interceptor.attempt, send)
        value = await (send() if watcher is None else watcher.attempt(send))
    except BaseException as error:
        if _failures.is_interruption(error) and not is_pause(error):
            raise
        return _classify(call, unwrapped(error))
    if call.is_enforced and isinstance(value, _UNSTARTED):
        # It may have written before it returned that.
        return Attempt(Ending.SLIP, error=_unstarted(value, tool.label), label="ConfigError")
    if results.is_placeholder(value, [arguments.values[name] for name in tool.injected]):
        return Attempt(Ending.PAUSED, Value(value, None), is_pause=True)
    if not is_repair and _holds(call, tool.policy.failed or results.is_error, value):
        # For a client that nothing watches, its words are all that is left of the exception.
        is_unsure = tool.policy.kind == "write" and results.tells_of_a_lost_reply(value)
        ending = Ending.AMBIGUOUS if is_unsure else Ending.ERROR
        return Attempt(ending, Value(value, None), label="tool_error", retryable=is_unsure)
    stored = arguments.storable(value) if call.is_recorded else None
    return Attempt(Ending.RETURNED, Value(value, stored))


async def _run_in(
    frame: Frame | None, call: "ToolCall", function: Callable[[], Any], is_async: bool, writes: bool
) -> Any:
    if frame is None:
        return await call.runtime.call(function, is_async, writes)
    with frame:
        return await call.runtime.call(function, is_async, writes)


def _classify(call: "ToolCall", error: BaseException) -> Attempt:
    tool, outside = call.tool, call.outside_error
    if isinstance(error, ResultLost | Repeated):  # Its "it worked" is true only of one step.
        error = answers.stopped_partway(tool, error)
    links = list(_failures.chain(error, outside))
    ambiguous = _failures.is_ambiguous(error, outside) or any(
        _matches(call, matcher, link) for matcher in tool.retry_on for link in links
    )
    attempt = Attempt(Ending.ERROR, error=error, label=_failures.label(error))
    if is_pause(error):
        return Attempt(Ending.AMBIGUOUS if ambiguous else Ending.PAUSED, error=error, is_pause=True)
    if ambiguous:
        pause = _failures.retry_after(error)
        attempt = replace(attempt, ending=Ending.AMBIGUOUS, retryable=True, retry_after=pause)
    elif any(_failures.is_interruption(link) and not is_pause(link) for link in links):
        # It was cut off, and its clean-up raised this in place of the cancellation.
        return replace(attempt, ending=Ending.CUT_OFF)
    declared = any(_matches(call, matcher, error) for matcher in tool.no_effect)
    if declared and not _failures.follows_a_maybe(error, outside):
        return replace(attempt, ending=Ending.NO_EFFECT, rejected=True)
    if ambiguous:
        # The step has proved this absent, and a tool of steps has no other writes to doubt.
        is_its_steps = call.steps is not None and error is call.steps.absent_error
        is_settled = tool.policy.kind == "idempotent" and is_its_steps
        return replace(attempt, ending=Ending.NO_EFFECT) if is_settled else attempt
    if _failures.is_slip(error):
        return replace(attempt, ending=Ending.SLIP)
    return replace(attempt, rejected=_failures.is_unsent(error, outside))


def _matches(call: "ToolCall", matcher: Any, error: BaseException) -> bool:
    if matcher is _failures.unsent:
        return _failures.is_unsent(error, call.outside_error)
    return isinstance(error, matcher) if isinstance(matcher, type) else _holds(call, matcher, error)


def _holds(call: "ToolCall", predicate: Callable[[Any], object], subject: object) -> bool:
    try:
        return bool(predicate(subject))
    except Exception as error:
        if _failures.is_interruption(error):
            raise
        fields = {"problem": f"raised {_failures.label(error)}", "where": _failures.place(error)}
        call.log("error", "trueact.callback_failed", callback="predicate", **fields)
        return False


def _unstarted(value: Any, who: str) -> ConfigError:
    if not isinstance(value, AsyncGeneratorType):
        value.close()
    return ConfigError(
        f"{who} returned a {type(value).__name__}, whose work is yet to be done and cannot be"
        " verified. Make it an `async def` that awaits that work, or return a finished value."
    )
