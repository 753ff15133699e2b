"""Sending a tool call, with mcp 1 or mcp 2."""

import contextlib
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from typing import Any, cast
from weakref import WeakKeyDictionary

import anyio
from mcp import types
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trueact import _failures
from trueact._agents.dispatch import dispatch_async
from trueact._agents.options import Options, in_force
from trueact._agents.unprotected import note_doubt
from trueact._core.errors import Repeated, TrueactError
from trueact._core.policy import Policy
from trueact._engine.context import Frame, active_run, dispatching, open_frame
from trueact._engine.identity import provider_key
from trueact._engine.requests import Request, Response
from trueact._failures.results import is_mcp_error, tells_of_a_lost_reply
from trueact._values.deeds import deed
from trueact._values.digest import digest
from trueact._wire.writes import Fate, Write, unwatched, watching
from trueact_mcp import _results, _targets
from trueact_mcp._conventions import DOUBTS, KEY, InputNeeded, ServerInDoubt

_listings: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()


async def send(
    call_tool: Any,
    session: Any,
    options: Options | None,
    name: str,
    arguments: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`ClientSession.call_tool`, through Trueact."""
    takes_meta = "meta" in kwargs or "meta" in inspect.signature(call_tool).parameters
    timeout = args[0] if args else kwargs.get("read_timeout_seconds")
    last: Any = None

    async def attempt(given: dict[str, Any]) -> Any:
        nonlocal last
        last = None
        with _key(name, given) as key:
            meta: dict[str, Any] = {KEY: key} if key else {}
            TraceContextTextMapPropagator().inject(meta)
            meta |= kwargs.get("meta") or {}
            extra = {"meta": meta} if meta and takes_meta else {}
            call = functools.partial(call_tool, name, given or arguments, *args, **kwargs | extra)
            if watching() and not (policy or outer) and await _only_reads(session, name, timeout):
                last = await _as_a_read(session, call)
            else:
                last = await _unless_in_doubt(name, call)
            if _results.asks_for_input(last):
                raise InputNeeded(last)
            is_doubted = _results.effect_of(last) in DOUBTS
            if outer and not open_frame() and (is_doubted or _may_have_run(last)):
                note_doubt()  # Its framework will make a plain error of this, or mere text.
            if is_doubted:
                raise ServerInDoubt(f"The server says that {name} may have taken effect.")
        if _results.is_repeated(last):  # The server did nothing, so it must not be stored.
            last = _results.repeated(_results.text_of(last), is_error=True)
        if is_mcp_error(last) and _results.effect_of(last) == "applied":  # Only its result is lost.
            return _results.text_result(_results.text_of(last))
        return last

    policy, outer = in_force(options).policy_for(name), _frameworks_name_for(name)
    try:
        if _is_anothers_call(name, outer, policy):
            return await attempt(arguments or {})
        server = _targets.of_session(session, is_protected=policy is not None)
        request = Request(
            name,
            arguments or {},
            schema=(await _listed(session, name, timeout)).get("inputSchema", {}) if policy else {},
            failed=is_mcp_error,
            target=server.target,
            former_target=server.former_target,
            login=server.login_digest if policy else None,
        )
        token = dispatching.set(None)  # A framework's hook that lacks the policy must not hide it.
        try:
            response = await dispatch_async(request, attempt, options)
        finally:
            with contextlib.suppress(ValueError):
                dispatching.reset(token)
    except InputNeeded:
        return last
    except ServerInDoubt:
        if (frame := _sending_frame()) and any(each.is_recorded for each in frame.lineage()):
            raise  # Returned, it would be a plain failure to the enclosing protected call.
        return last
    if (words := _repeated(response, last)) is not None:
        if not outer and _sending_frame():
            raise response.cause or Repeated(words)  # The enclosing call must not go on.
        # Code may not read the words, and a model would retry an error.
        return _results.repeated(words, is_error=not outer)
    if response.error is not None and (outer or _sending_frame()):
        raise TrueactError(response.error)
    return _answer(response, last)


def _may_have_run(result: Any) -> bool:
    return is_mcp_error(result) and tells_of_a_lost_reply(result)


def _repeated(response: Response, last: Any) -> str | None:
    """The words of a `Repeated`, whether it is this side's or the server's."""
    if isinstance(response.cause, Repeated):
        return _results.words_for(response.cause)
    run, text = active_run(), response.value
    if last is not None and text is last and _results.is_repeated(last):
        if run is not None and run.calls and (entry := run.calls[-1]).error == "tool_error":
            run._amend(lambda call: call is entry, effect="applied", _fate="once")
        return _results.text_of(last)
    # Anywhere under a model's request it comes as plain text.
    if run is not None and isinstance(text, str) and not response.is_repeat:
        once = (call.reference for call in run.calls if call._is_once)
        return text if any(each and each in text for each in once) else None
    return None


def _answer(response: Response, last: Any) -> Any:
    if response.error is not None:
        has_doubt = _results.effect_of(last) in DOUBTS
        servers_words = f"\nThe server said: {_results.text_of(last)}" if has_doubt else ""
        return _results.text_result(response.error + servers_words, isError=True)
    is_as_received = last is not None and response.result is last
    return _results.marked(
        last if is_as_received else _results.as_result(response.result), response
    )


def _frameworks_name_for(name: str) -> str | None:
    """The name, perhaps prefixed, under which a framework's hook has this very request."""
    outer = dispatching.get()
    if outer is None or not outer.is_open:
        return None
    return outer.tool if re.fullmatch(rf"(.*[\W_])?{re.escape(name)}", outer.tool) else None


def _is_anothers_call(name: str, outer: str | None, policy: Policy | None) -> bool:
    """Whether this is only the inside of a call that has its own span and protection."""
    frame = open_frame()
    if policy is None:
        return outer is not None or frame is not None
    if outer is None or frame is None or frame.tool.name != outer:
        return False
    return outer == name or in_force().policy_for(outer) is policy


def _sending_frame() -> Frame | None:
    frame = open_frame()
    return None if frame is None or any(each.is_check for each in frame.lineage()) else frame


async def _only_reads(session: Any, name: str, timeout: float | timedelta | None) -> bool:
    """A server is believed only where the name does not say."""
    if (kind := deed(name)) is None:
        with contextlib.suppress(Exception), unwatched():
            hints = (await _listed(session, name, timeout)).get("annotations") or {}
            return hints.get("readOnlyHint") is True
    return kind == "read"


async def _as_a_read(session: Any, request: Callable[[], Awaitable[Any]]) -> Any:
    """The HTTP watcher takes any tool call for an effect. An in-process server stays watched."""
    with unwatched() if _targets.is_over_http(session) else contextlib.nullcontext():
        return await request()


async def _unless_in_doubt(name: str, request: Callable[[], Awaitable[Any]]) -> Any:
    """Frameworks' clients retry by themselves, on any session. The wire holds that back.

    Many of these calls only read, so those that worked count as writes only beside a doubt.
    """
    writes, write = watching(), Write("tools/call", "mcp", f"/{name}")
    if writes is None or not writes.counts(write):
        return await request()
    writes.hold_back(write)
    unnoted = cast(list[Write], writes.notes.setdefault("mcp", []))
    try:
        reply = await request()
        write.fate = None if is_mcp_error(reply) else Fate.LANDED
        return reply
    except BaseException as error:
        with unwatched():  # Of this request alone.
            may_have_landed = _failures.is_ambiguous(error) and not _failures.unsent(error)
        if may_have_landed or _failures.is_interruption(error):
            writes.end(write, Fate.UNKNOWN)
            writes.notes["mcp doubt"] = None
        raise
    finally:
        unnoted += [write] if write.fate else []
        if "mcp doubt" in writes.notes:
            writes.all += unnoted
            unnoted.clear()


@contextlib.contextmanager
def _key(name: str, arguments: dict[str, Any]) -> Iterator[str | None]:
    """`current().key`, but another each time that a body repeats a request that it finished."""
    frame = _sending_frame()
    if frame is None or not frame.key:
        yield None
        return
    request = digest("mcp", name, repr(sorted(arguments.items())))
    place = frame.take_place(request, active_run())
    try:
        yield provider_key(frame.key, "", place) if place else frame.key
    except BaseException:
        frame.give_back(request, place)
        raise


async def _listed(session: Any, name: str, timeout: float | timedelta | None) -> Any:
    """The tool as its server lists it. With its schema, leaving out a default makes no new call."""
    known = _listings.setdefault(session, {})
    page: dict[str, Any] = {}
    cursors = {None}
    with anyio.fail_after(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout):
        while name not in known:
            listing = (await session.list_tools(**page)).model_dump(by_alias=True)
            known |= {tool["name"]: tool for tool in listing["tools"]}
            if (cursor := listing["nextCursor"]) in cursors:
                break
            cursors.add(cursor)
            page = {"params": types.PaginatedRequestParams(cursor=cursor)}
    return known.get(name, {})
