"""Applying faults to one call to a model."""

import json
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from trueact._digest import digest
from trueact._runtimes import Runtime
from trueact.chaos import _damage
from trueact.chaos._engine import Chaos, active_chaos
from trueact.chaos._spec import Fault
from trueact.models._hook import ModelCall, Received, T
from trueact.models._reply import Finish, Prompt, Reply

Spoiler = Callable[[Reply, random.Random], Reply]

_ERROR = "[ERROR] HTTP 500: the model server failed while handling this request."
_TIMEOUT = "[TIMEOUT] No response came from the model server in time."
_OVERLOADED = "[UNAVAILABLE] HTTP 503: the model server is overloaded."
_FILTERED = "[FILTERED] A content filter withheld this response."
_POLICY = '{"error": "content_policy", "message": "The response was withheld."}'
_PROXY = (
    "<html>\n<head><title>502 Bad Gateway</title></head>\n"
    "<body><h1>502 Bad Gateway</h1><hr>nginx</body>\n</html>"
)
_DELAYS = {"compound_api_degradation": 3.0, "compound_slow_response": 5.0}
_SILENCE = 1.0  # Clients wait up to ten minutes by default, which no test would sit through.


def _text(text: str) -> Spoiler:
    return lambda reply, _: replace(reply, text=text)


def _instead_of_calls(text: str | None) -> Spoiler:
    """The finish reason stays as it was, as in AgentChaos, so it may still speak of calls."""
    return lambda reply, _: replace(
        reply, text=text or reply.text, calls=(), lacks_promised_call=reply.finish == "stop"
    )


def _filtered(reply: Reply, _: random.Random) -> Reply:
    return replace(reply, text=_FILTERED, calls=(), finish="filtered")


def _shortened(kept: float) -> Spoiler:
    def spoil(reply: Reply, _: random.Random) -> Reply:
        text = reply.text[: max(1, int(len(reply.text) * kept))]
        return reply if text == reply.text else replace(reply, text=text, finish="length")

    return spoil


def _garbled(reply: Reply, generator: random.Random) -> Reply:
    misread = reply.text.encode(errors="replace").decode("latin-1")  # ASCII survives this.
    text = _damage.corrupt(reply.text, generator) if misread == reply.text else misread
    return replace(reply, text=text)


def _arguments(change: Callable[[Any, random.Random], Any]) -> Spoiler:
    def spoil(reply: Reply, generator: random.Random) -> Reply:
        first, *rest = reply.calls
        try:
            before = json.loads(first.arguments or "{}")
            after = change(before, generator)
        except (ValueError, RecursionError):
            return reply
        first = replace(first, arguments=json.dumps(after, ensure_ascii=False))
        return reply if after == before else replace(reply, calls=(first, *rest))

    return spoil


def _strings(damage: Callable[[Any, random.Random], Any]) -> Spoiler:
    def change(value: Any, generator: random.Random) -> Any:
        if isinstance(value, dict):
            return {name: change(part, generator) for name, part in value.items()}
        if isinstance(value, list):
            return [change(part, generator) for part in value]
        return damage(value, generator) if isinstance(value, str) else value

    return _arguments(change)


def _halved(finish: Finish) -> Spoiler:
    def spoil(reply: Reply, _: random.Random) -> Reply:
        if not reply.calls:
            return replace(reply, text=reply.text[: len(reply.text) // 2], finish=finish)
        *rest, last = reply.calls
        last = replace(last, arguments=last.arguments[: len(last.arguments) // 2])
        return replace(reply, calls=(*rest, last), finish=finish)

    return spoil


SPOILERS: dict[str, Spoiler] = {
    "llm_error": _text(_ERROR),
    "llm_timeout": _text(_TIMEOUT),
    "llm_empty": _text(""),
    "llm_truncate": _shortened(0.3),
    "llm_corrupt": _garbled,
    "llm_schema": _text(_POLICY),
    "tool_error": _arguments(lambda *_: {}),
    "tool_timeout": _instead_of_calls(_TIMEOUT),
    "tool_empty": _instead_of_calls(None),
    "tool_truncate": _strings(_damage.truncate),
    "tool_corrupt": _strings(_damage.corrupt),
    "tool_schema": _arguments(lambda *_: {"unexpected_field": "unexpected"}),
    "compound_api_degradation": _text(_OVERLOADED),
    "compound_content_filter": _filtered,
    "compound_max_tokens": _shortened(0.5),
    "compound_proxy_html": _text(_PROXY),
    "compound_stale_data": _arguments(lambda *_: {"city": "Leningrad"}),
    "compound_wrong_entity": _arguments(lambda *_: {"city": "Portland"}),
    "compound_slow_response": lambda reply, _: reply,
    "cut_arguments": _halved("length"),
    "stream_stop": _halved("broken"),
    "stream_stall": _halved("broken"),
}


class ReplySaboteur:
    def __init__(self, chaos: Chaos, faults: list[tuple[int, Fault]], prompt: Prompt) -> None:
        self._chaos, self._faults, self._model = chaos, faults, prompt.model
        self._call = digest(prompt.context.encode(errors="replace").decode())
        self._due: dict[int, bool] = {}
        self._fired: list[str] = []

    @classmethod
    def if_active(cls, prompt: Prompt) -> Self | None:
        chaos = active_chaos()
        faults = chaos._candidates([prompt.model], "request", "reply") if chaos else []
        return cls(chaos, faults, prompt) if chaos and faults else None

    def take_fired(self) -> list[str]:
        fired, self._fired = self._fired, []
        return fired

    async def fail_request(self, call: ModelCall[Any], runtime: Runtime) -> None:
        """Begins each request, and may end it."""
        # `at=` counts requests, including those that another fault cuts short.
        self._due = {
            position: self._chaos._draw(position, fault, self._call)
            for position, fault in self._faults
            if fault.at is not None
        }
        for position, fault in self._faults:
            if fault.kind.where != "request" or not self._fires(position, fault):
                continue
            if fault.kind.status is None:
                await runtime.sleep(_silence(fault, call))
                raise call.timeout_error()
            pause = 0.2 if fault.seconds is None else fault.seconds
            raise call.status_error(fault.kind.status, {"Retry-After": f"{pause:g}"})

    async def spoil(
        self, call: ModelCall[T], answer: T, reply: Reply, runtime: Runtime
    ) -> tuple[Received[T], Reply]:
        """At most one fault fires. One that would change nothing takes no chance."""
        previous, self._chaos._last_reply = self._chaos._last_reply, reply
        for position, fault in self._faults:
            name = fault.kind.name
            if not _suits(fault, reply, call.is_streamed):
                continue
            delay = _DELAYS.get(name, 0.0)
            delay = fault.seconds if delay and fault.seconds is not None else delay
            generator = random.Random(f"{self._chaos._seed} {self._call}")
            spoilt = SPOILERS[name](reply, generator) if name in SPOILERS else previous or reply
            written = answer if spoilt == reply else call.write(answer, spoilt)
            if (written is answer and not delay) or not self._fires(position, fault):
                continue
            if delay:
                await runtime.sleep(delay)
            # What the caller gets, which has no more signals than its format can carry.
            spoilt = call.read(written) or spoilt
            if name == "stream_stall":
                return Received(written, _silence(fault, call), call.timeout_error()), spoilt
            return Received(written), spoilt
        return Received(answer), reply

    def _fires(self, position: int, fault: Fault) -> bool:
        due = self._due.get(position)
        if self._chaos._draw(position, fault, self._call) if due is None else due:
            self._fired.append(self._chaos._note(fault, model=self._model))
            return True
        return False


def _suits(fault: Fault, reply: Reply, is_streamed: bool) -> bool:
    return {
        "any": fault.kind.where == "reply",
        "text": not reply.calls or fault.at is not None,
        "calls": bool(reply.calls),
        "stream": is_streamed,
    }[fault.kind.needs]


def _silence(fault: Fault, call: ModelCall[Any]) -> float:
    seconds = _SILENCE if fault.seconds is None else fault.seconds
    return min(seconds, call.read_timeout or seconds)
