"""One `tools/call`, through Trueact."""

import asyncio
import contextlib
import functools
import json
import time
from dataclasses import dataclass, field
from typing import Any

from trueact._agents.dispatch import REPEAT, dispatch_async
from trueact._agents.options import Options
from trueact._core.errors import (
    ConfigError,
    LedgerError,
    Refused,
    Repeated,
    ResultLost,
    TrueactError,
)
from trueact._core.logs import log
from trueact._core.settings import is_observing
from trueact._engine.context import current, innermost_run, open_frame, setting
from trueact._engine.outcomes import Call
from trueact._engine.requests import Request, Response
from trueact._engine.run import Run
from trueact._failures.results import leaves_mcp_doubt
from trueact._values.digest import digest
from trueact._values.secrets import MASK
from trueact.chaos._engine import active_chaos
from trueact_mcp._conventions import (
    DOUBTS,
    EFFECT,
    KEY,
    InputNeeded,
    ServerInDoubt,
    continuing_trace,
    fault_in_key,
)
from trueact_mcp._proxy import answers, codes
from trueact_mcp._proxy.messages import (
    CLOSED,
    INTERNAL_ERROR,
    LATE_REPLY,
    NEEDS_A_VISIT,
    TIMED_OUT,
    Json,
    Message,
    NoReply,
    leaves,
    parse,
    part,
    text_of,
)
from trueact_mcp._proxy.policies import Policies
from trueact_mcp._proxy.upstream import Upstream
from trueact_mcp._proxy.windows import Turn, Window, Windows
from trueact_mcp._targets import Server

_ORDER_PATIENCE = 5.0  # How long a call that is not yet sent may hold up those behind it.
_SETTLE_PAUSE = 0.5
# Python's servers give 0 for an exception, where JSON-RPC says INTERNAL_ERROR.
_NO_REFUSALS = (CLOSED, TIMED_OUT, INTERNAL_ERROR, 0)


@dataclass(slots=True)
class Shared:
    """What the calls of one connection have in common."""

    upstream: Upstream
    server: Server
    secrets: tuple[bytes, ...]
    policies: Policies
    windows: Windows
    last_write: object = None
    # It is fair, so the ledger cannot reorder on and off.
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)


class ServersError(NoReply):
    """A JSON-RPC error that is no sign of an effect."""


class Superseded(NoReply):
    """Sending it again could undo a later call."""


class ToolCall:
    """The host's request."""

    def __init__(self, request: Message, shared: Shared) -> None:
        self.sent_as = request.id  # A resend has another id.
        self.turn: Turn | None = None
        self._request, self._shared = request, shared
        self._has_left = self._is_first_in_line = False
        self._name: str = request.params["name"]
        self._arguments = part(request.params, "arguments")
        self._listed: Json = {}
        self._exchange: asyncio.Task[Message] | None = None
        self._reply: Message | None = None
        self._value: Json | None = None  # What the engine was given for that reply.
        self._reference: str | None = None
        self._code: str | None = None  # With which it confirms a repeat.
        self._mark, self._came_at = object(), time.perf_counter()

    async def answer(self) -> Message:
        """Raises `NoReply`."""
        self._is_first_in_line = await self._shared.queue.acquire()
        try:
            self._listed = await self._shared.upstream.catalog.find(self._name)
            self._policy = await self._shared.policies.of(self._name, self._listed)
            timer = asyncio.get_running_loop().call_later(_ORDER_PATIENCE, self._make_way)
            try:
                return await self._in_its_run()
            finally:
                timer.cancel()
        except TrueactError as error:
            log("error", "trueact.proxy_refused", tool=self._name, problem=str(error))
            is_ours = isinstance(error, ConfigError)
            return answers.saying(
                self._request, str(error) if is_ours else f"{self._name} was not sent. {error}"
            )
        finally:
            self._make_way()

    def _make_way(self) -> None:
        if self._is_first_in_line:
            self._is_first_in_line = False
            self._shared.queue.release()

    def _note_sent(self) -> None:
        self._has_left = True
        self._make_way()

    async def _in_its_run(self) -> Message:
        meta, shared = self._request.meta, self._shared
        if self._policy.kind == "read":
            return await self._dispatch(shared.windows.for_a_read(meta))
        shared.last_write = self._mark
        if (key := meta.get(KEY)) is not None:  # The client itself says which calls are the same.
            if fault := fault_in_key(self._name, key):
                raise ConfigError(fault)
            return await self._dispatch(Run(digest("mcp proxy", key), None, None))
        return await self._in_window(await shared.windows.for_a_write(meta))

    async def _in_window(self, window: Window) -> Message:
        turn = self.turn = self._take_turn(window)
        has_answer = False
        window.busy += 1
        try:
            reply = await self._dispatch(window.run)
            has_answer = True
        finally:
            window.busy -= 1
            if self._exchange is not None or not has_answer:
                window.active_at = time.monotonic()
        turn.heard_at = None if answers.is_error(reply) else time.perf_counter()
        return reply

    def _take_turn(self, window: Window) -> Turn:
        code, arguments = (
            (None, self._arguments) if is_observing() else codes.taken_from(self._arguments)
        )
        asked = digest(self._name, json.dumps(arguments, sort_keys=True))
        if code is not None:
            # Or a code at the end of a path could take that path past a host's rules.
            if not codes.fits(code, window.run.id, asked):
                raise ConfigError(f"{self._name} {codes.UNFIT}")
            self._code, self._arguments = code, arguments
            self._request = self._request.but(
                params=self._request.params | {"arguments": arguments}
            )
            self._policy = self._shared.policies.confirmed(self._name, self._policy)
        return window.take_turn(asked, self._came_at)

    async def _dispatch(self, run: Run) -> Message:
        server, turn = self._shared.server, self.turn
        request = Request(
            self._name,
            self._arguments,
            # A code is its own id, so it works once. With no `reply`, nothing else confirms.
            call_id=self._code or (turn.id if turn else None),
            schema={"properties": part(part(self._listed, "inputSchema"), "properties")},
            failed=_has_failed,
            target=server.target,
            login=server.login_digest,
        )
        try:
            with setting(innermost_run, run), continuing_trace(self._request.meta):
                options = Options({self._name: self._policy})
                response = await dispatch_async(request, self._attempt, options)
        except (InputNeeded, ServerInDoubt, ServersError):
            assert self._reply is not None
            return self._reply.but(id=self._request.id)
        except asyncio.CancelledError:
            if self._exchange is not None:
                self._shared.upstream.spawn(self._heed_late_reply(self._exchange))
            raise
        return self._worded(response, run)

    async def _attempt(self, _: Json) -> Json:
        shared, message = self._shared, self._request
        if self._exchange is not None:
            if self._policy.kind == "idempotent" and shared.last_write is not self._mark:
                raise Superseded(
                    f"{self._name} may or may not have taken effect. It was not sent again, because"
                    " other calls have followed it."
                )
            message = message.but(id=shared.upstream.new_id())
        if self._policy.kind == "keyed" and not is_observing():
            meta = {KEY: current().key} | message.meta
            message = message.but(params=message.params | {"_meta": meta})
        if self.turn is not None:
            self.turn.has_sent = True
        frame = open_frame()
        self._reference = frame.id if frame is not None and frame.is_recorded else None
        self.sent_as, self._reply = message.id, None
        self._exchange = asyncio.create_task(shared.upstream.request(message, self._note_sent))
        try:
            self._reply = await asyncio.shield(self._exchange)
        except asyncio.CancelledError:
            if not self._has_left:
                self._exchange.cancel()
            raise
        self._value = self._read(self._reply)
        return self._value

    def _read(self, reply: Message) -> Json:
        """Its result, if it has a final one. What is stored or quoted holds none of our secrets."""
        for secret in self._shared.secrets:
            if secret in reply.line:
                with contextlib.suppress(ValueError):
                    (reply,) = parse(reply.line.replace(secret, MASK.encode()))
        result, error = reply.result, part(reply.body, "error")
        if error.get("code") == NEEDS_A_VISIT or result.get("resultType") == "input_required":
            raise InputNeeded(reply)
        if not answers.is_error(reply):
            return result
        words = text_of(result) or str(error.get("message", ""))
        may_have_run = (
            error.get("code", None if result else CLOSED) in _NO_REFUSALS
            or part(result, "_meta").get(EFFECT) in DOUBTS
            or (EFFECT not in part(result, "_meta") and self._tells_of_a_timeout(words))
        )
        if may_have_run and self._policy.kind in ("write", "keyed"):
            raise ServerInDoubt(words)
        if not result:
            raise ServersError(words, error)
        return result

    def _tells_of_a_timeout(self, words: str) -> bool:
        """Not if it only quotes the call, as in "no match for: timeout = 5"."""
        names = part(part(self._listed, "inputSchema"), "properties")
        for quoted in filter(leaves_mcp_doubt, (*leaves(self._arguments), *names)):
            words = words.replace(quoted, "")
        return leaves_mcp_doubt(words)

    def _worded(self, response: Response, run: Run) -> Message:
        request, value = self._request, response.value
        # Calls share a run, but nothing else has run since this one was listed.
        entry = run._calls[-1] if run._calls else None
        if value is not None and value is self._value and self._reply is not None:
            return self._reply.but(id=request.id)
        if isinstance(response.cause, ConfigError) or entry is None:
            return answers.saying(request, str(response.error))
        if isinstance(response.cause, Repeated) or entry.error == "Repeated":
            offer = self._offer(run, entry) if self._code is None else ""
            words = response.error or str(value)
            return answers.saying(request, words + offer, "repeated", self._listed)
        if response.error is not None:
            return answers.saying(request, response.error, entry.effect * (entry.effect in DOUBTS))
        # The retry of a request that was sent only wants its answer.
        offer = "" if self.turn and self.turn.has_sent else self._offer(run, entry)
        if isinstance(response.cause, ResultLost):
            value += f"\n{REPEAT}{offer}" * response.is_repeat
            return answers.saying(request, value, "applied", self._listed)
        if active_chaos() is not None or not isinstance(value, dict):
            reply = answers.spoilt(request, value, self._listed)
            if not response.is_repeat:
                return reply
            value = reply.result
        return answers.replayed(request, value, offer, self._listed)

    def _offer(self, run: Run, entry: Call) -> str:
        if not (self.turn and entry.reference and self._shared.policies.can_confirm(self._name)):
            return ""
        return codes.offer(run.id, self.turn.asked, entry.reference)

    async def _heed_late_reply(self, exchange: "asyncio.Task[Message]") -> None:
        """A server that finishes a cancelled write settles the doubt that cancelling left."""
        from trueact.calls import resolve

        if self._reference is None or self._policy.postcondition is not None:
            exchange.cancel()
            return
        with contextlib.suppress(TimeoutError, NoReply, InputNeeded, ServerInDoubt, TrueactError):
            result = self._read(await asyncio.wait_for(exchange, LATE_REPLY))
            if _has_failed(result):  # It may only say that the request was cancelled.
                return
            reason = "The server answered after the host had cancelled."
            settle = functools.partial(resolve, self._reference, applied=True, result=result)
            async with asyncio.timeout(LATE_REPLY):
                while True:
                    # A retry may have the record, or a claim that could not be let go must lapse.
                    with contextlib.suppress(Refused, LedgerError):
                        await asyncio.to_thread(settle, reason=reason, by="proxy")
                        return
                    await asyncio.sleep(_SETTLE_PAUSE)


def _has_failed(result: Any) -> bool:
    """A server's own `Repeated` did nothing, so it must not be stored as this call's result."""
    effect = part(result, "_meta").get(EFFECT)
    is_error = isinstance(result, dict) and result.get("isError") is True
    return effect == "repeated" or (is_error and effect != "applied")
