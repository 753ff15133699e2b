"""grpcio and `grpc.aio`, at each call: beneath interceptors, and on channels of any age."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from trueact._core.patches import Patch
from trueact._failures import kinds
from trueact._wire import http
from trueact._wire.writes import Fate, Write, Writes, watching

_READ = re.compile(
    r"^/grpc\.(?:health|reflection|channelz)\.|^/opentelemetry\."
    r"|/(?:Fetch|Find|Subscribe|Ping|RunQuery|Predict|(?:Stream)?GenerateContent)(?![a-z])"
    r"(?!\w*(?:Or|And)[A-Z])"
)
_BEFORE_THE_HANDLER = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")
_NO_CONNECTION = re.compile(r"failed to connect to all|DNS resolution failed|errors resolving")
_TRANSIENT_FAILURE = 3
_LOST = "Stream removed (Socket closed)"
_LONG_AGO = -3600.0  # A call that is past its deadline fails by itself, and sends nothing.

Status = tuple[str, str, bool]  # The code's name, the details, and whether the caller cancelled.


class _Rpc:
    """One call. It never holds the caller's handle, since dropping that cancels the call."""

    has_answered = is_lost = False

    def __init__(self, writes: Writes, write: Write, channel: Any, streams_requests: bool) -> None:
        self._writes, self.write = writes, write
        self._channel, self._streams_requests = channel, streams_requests

    def follow(self, status: Callable[[], Status | None]) -> None:
        self._status, self.write.look_again = status, self.look
        self.look(self.write)

    def look(self, write: Write) -> None:
        if write.look_again is None:
            return
        if (status := self._status()) is None:  # A stream that has answered may be left open.
            write.fate = Fate.LANDED if self.has_answered else None
            return
        write.look_again = None
        write.may_be_expected = status[0] in ("NOT_FOUND", "ALREADY_EXISTS")
        self.is_lost = self._writes.end(write, self._fate(*status))

    def _fate(self, code: str, details: str, was_cancelled: bool) -> Fate:
        if code == "OK" or (self.has_answered and was_cancelled):
            return Fate.LANDED
        if code == "UNAVAILABLE" and _NO_CONNECTION.match(details) and self._is_unconnected():
            return Fate.UNSENT
        if self.has_answered or (self._streams_requests and code not in _BEFORE_THE_HANDLER):
            return Fate.UNKNOWN  # The messages before the refused one may have been acted on.
        if code == "RESOURCE_EXHAUSTED" and not re.search("larger than|metadata size", details):
            return Fate.UNSENT
        return Fate.UNKNOWN if kinds.grpc_may_have_run(code) else Fate.REJECTED

    def _is_unconnected(self) -> bool:
        """A gateway passes on the same words from its own calls, but then we are connected."""
        try:
            return bool(self._channel.check_connectivity_state(False) == _TRANSIENT_FAILURE)
        except Exception:  # It has been closed.
            return False


def _begin(
    channel: Any, method: bytes, request: Any, metadata: Any, streams_requests: bool
) -> _Rpc | None:
    if (writes := watching()) is None:
        return None
    path = method.decode(errors="replace")
    if _READ.search(path) or http.is_read_operation(path.rpartition("/")[2]):
        return None
    keys = (str(value) for name, value in metadata or () if name.endswith("idempotency-key"))
    target = getattr(channel, "target", b"grpc")
    host = (target() if callable(target) else target).decode(errors="replace").rpartition("/")[2]
    write = Write("RPC", host, path, key=next(keys, None))
    request = getattr(request, "_pb", request)  # Inside proto-plus, which Google's clients use.
    if writes.holds_back and hasattr(request, "SerializePartialToString"):
        request = request.SerializePartialToString(deterministic=True)
    if writes.holds_back and isinstance(request, bytes):
        write.content = hash((host, path, request))
    return _Rpc(writes, write, channel, streams_requests) if writes.begin(write) else None


def _call(streams_requests: bool, wrapped: Any, method: Any, args: Any, kwargs: Any) -> Any:
    if watching() is None:
        return wrapped(*args, **kwargs)
    metadata = args[2] if len(args) > 2 else kwargs.get("metadata")
    metadata = metadata if isinstance(metadata, list | tuple) else None  # Never use an iterator up.
    request = args[0] if args else kwargs.get("request")
    rpc = _begin(method._channel, method._method, request, metadata, streams_requests)
    if rpc is None:
        return wrapped(*args, **kwargs)
    if rpc.write.is_dropped and len(args) > 1:
        args = (args[0], _LONG_AGO, *args[2:])
    elif rpc.write.is_dropped:
        kwargs = {**kwargs, "timeout": _LONG_AGO}
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        # These come of a request that cannot be serialized, bad metadata or a closed channel.
        never_left = isinstance(error, sys.modules["grpc"].RpcError | ValueError | TypeError)
        rpc.write.fate = Fate.REJECTED if never_left else Fate.UNKNOWN
        raise
    state = result[0] if isinstance(result, tuple) else result._state
    with state.condition:
        state.trueact_rpc = rpc
        rpc.follow(functools.partial(_status_of, state))
        _catch_up(state, rpc)
    return result


def _handle_event(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    """On gRPC's own thread, before whoever waits for the call is woken."""
    callbacks = wrapped(*args, **kwargs)
    if (rpc := getattr(args[1], "trueact_rpc", None)) is not None:
        rpc.has_answered |= args[1].response is not None
        _catch_up(args[1], rpc)
    return callbacks


def _catch_up(state: Any, rpc: _Rpc) -> None:
    rpc.look(rpc.write)
    if rpc.is_lost:
        state.code, state.details = sys.modules["grpc"].StatusCode.UNAVAILABLE, _LOST
        state.response = None


def _status_of(state: Any) -> Status | None:
    with state.condition:
        if state.code is None:
            return None
        details = sys.modules["grpc._common"].decode(state.details or "")
        return state.code.name, details, state.cancelled


def _call_async(streams_requests: bool, wrapped: Any, call: Any, args: Any, kwargs: Any) -> None:
    # The arguments are the request, deadline, metadata, two options, the channel and the method.
    rpc = _begin(args[5], args[6], args[0], args[2], streams_requests) if len(args) > 6 else None
    if rpc is None:
        wrapped(*args, **kwargs)
        return
    rpc.write.fate = Fate.REJECTED  # If it cannot even be made, as on a closed channel.
    wrapped(args[0], 1.0 if rpc.write.is_dropped else args[1], *args[2:], **kwargs)
    call._cython_call = _AsyncCall(call._cython_call, rpc)


class _AsyncCall:
    """Stands in front of the C object from which a `grpc.aio` call learns how it is going."""

    def __init__(self, call: Any, rpc: _Rpc) -> None:
        self._call, self._rpc, self._common = call, rpc, sys.modules["grpc._common"]
        rpc.follow(self._real_status)
        call.add_done_callback(functools.partial(rpc.look, rpc.write))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __repr__(self) -> str:
        return repr(self._call)

    @property
    def _status(self) -> Any:
        self._rpc.look(self._rpc.write)
        if not self._rpc.is_lost:
            return self._call._status
        return type(self._call._status)(self._common.cygrpc.StatusCode.unavailable, _LOST, (), "")

    async def status(self) -> Any:
        await self._call.status()
        return self._status

    def is_ok(self) -> bool:
        return bool(self._call.is_ok() and self._status.code() == self._common.cygrpc.StatusCode.ok)

    async def receive_serialized_message(self) -> Any:
        message = await self._call.receive_serialized_message()
        self._rpc.has_answered |= isinstance(message, bytes)
        return message

    def _real_status(self) -> Status | None:
        if (status := self._call._status) is None:
            return None
        code = self._common.CYGRPC_STATUS_CODE_TO_STATUS_CODE[status.code()]
        return code.name, str(status.details()), self._call.is_locally_cancelled()


PATCHES = [
    Patch.of_client("grpc._channel", "_handle_event", _handle_event),
    *(
        Patch.of_client("grpc._channel", name, functools.partial(_call, name.startswith("_Stream")))
        for name in (
            *("_UnaryUnaryMultiCallable._blocking", "_UnaryUnaryMultiCallable.future"),
            *("_StreamUnaryMultiCallable._blocking", "_StreamUnaryMultiCallable.future"),
            *("_UnaryStreamMultiCallable.__call__", "_StreamStreamMultiCallable.__call__"),
            "_SingleThreadedUnaryStreamMultiCallable.__call__",
        )
    ),
    *(
        Patch.of_client(
            "grpc.aio._call",
            f"{shape}Call.__init__",
            functools.partial(_call_async, shape.startswith("Stream")),
        )
        for shape in ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
    ),
]
