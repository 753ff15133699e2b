"""httpx and httpx2, at the transport: below redirects, auth flows and transports that retry."""

import functools
import operator
import re
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from trueact._core.patches import Patch
from trueact._failures.witness import running
from trueact._wire import http
from trueact._wire.writes import Fate, Write, Writes, unwatched, watching

_BEFORE_SENDING = (
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "ProxyError",
    "UnsupportedProtocol",
)
_BAD_HEAD = re.compile(r"Illegal (?:header|method|target) ")  # As with an empty `Bearer` token.
_HEADERS = frozenset(name.encode() for name in http.HEADERS)
_NAME = operator.itemgetter(1)  # In lower case, of an entry in httpx's own list of headers.


def _handle(package: str, wrapped: Any, transport: Any, args: Any, kwargs: Any) -> Any:
    if (writes := running.get()) is None or not writes.is_open:
        return wrapped(*args, **kwargs)
    httpx, request = sys.modules[package], args[0] if args else kwargs["request"]
    write = _write_of(writes, request)
    write = write and writes.begin(write, True)
    token = running.set(None)  # As `unwatched` does, but its three calls would show in the cost.
    try:
        is_chaos = write is not None and (write.is_dropped or write.answer)
        response = _in_its_place(httpx, write, request) if is_chaos else wrapped(*args, **kwargs)
        if write is None:
            http.read_ended(writes, request.url.path, response.status_code)
        elif _is_lost(httpx, writes, write, response):
            response.close()
            raise httpx.ReadTimeout("timed out", request=request)
    except BaseException as error:
        _failed(httpx, writes, write, request, error)
        raise
    finally:
        running.reset(token)
    return response


def _handle_async(package: str, wrapped: Any, transport: Any, args: Any, kwargs: Any) -> Any:
    async def watched(writes: Writes, httpx: Any, request: Any) -> Any:
        write = _write_of(writes, request)
        write = write and writes.begin(write, True)
        try:
            if write is not None and (write.is_dropped or write.answer):
                response = _in_its_place(httpx, write, request)
            else:
                with unwatched():
                    response = await wrapped(*args, **kwargs)
            if write is None:
                http.read_ended(writes, request.url.path, response.status_code)
            elif _is_lost(httpx, writes, write, response):
                await response.aclose()
                raise httpx.ReadTimeout("timed out", request=request)
        except BaseException as error:
            _failed(httpx, writes, write, request, error)
            raise
        return response

    if (writes := watching()) is None:
        return wrapped(*args, **kwargs)
    return watched(writes, sys.modules[package], args[0] if args else kwargs["request"])


def _write_of(writes: Writes, request: Any) -> Write | None:
    # The public ways to all three would copy or encode them.
    url, listed = request.url._uri_reference, getattr(request.headers, "_list", ())
    body = getattr(request.stream, "_stream", None)  # Bytes, unless it really is a stream.
    headers = {}
    if not _HEADERS.isdisjoint(map(_NAME, listed)):
        known = (each for each in listed if _NAME(each) in _HEADERS)
        headers = {name.decode(): value.decode("latin-1") for _, name, value in known}
    target = (url.path or "/") if url.query is None else f"{url.path or '/'}?{url.query}"
    host = getattr(url, "netloc", None) or request.url.netloc.decode()  # Before httpx 0.24.
    if write := http.write_of(writes, request.method, host, target, headers, body):
        write.entry = 6, "httpx._client"
    return write


def _failed(
    httpx: Any, writes: Writes, write: Write | None, request: Any, error: BaseException
) -> None:
    fate = Fate.UNKNOWN
    if isinstance(error, tuple(getattr(httpx, name) for name in _BEFORE_SENDING)):
        fate = Fate.UNSENT
    elif type(error) is httpx.LocalProtocolError and _BAD_HEAD.match(str(error)):
        fate = Fate.REJECTED
    if write is None:
        http.read_ended(writes, request.url.path, None)
    else:
        writes.end(write, fate)


def _in_its_place(httpx: Any, write: Any, request: Any) -> Any:
    """The response that chaos gives."""
    if write.is_dropped:
        raise httpx.ReadTimeout("timed out", request=request)
    status, headers = write.answer
    headers = {"content-type": "application/json", **headers}
    return httpx.Response(status, headers=headers, content=write.answer_body)


def _is_lost(httpx: Any, writes: Writes, write: Write, response: Any) -> bool:
    status = response.status_code
    is_simple = http.simply_landed(writes, write, status)
    start = None if is_simple or not http.needs_body(write, status) else bytearray()
    if not response.is_closed:
        response.stream = _stream_type(httpx)(response.stream, writes, write, start)
    body = None if start is None else functools.partial(_body, response, start)
    return not is_simple and http.answered(writes, write, status, response.headers, body)


def _body(response: Any, start: bytearray) -> bytes:
    """As far as the client has read it."""
    return getattr(response, "_content", None) or http.unzipped(bytes(start))


class _Stream:
    """A reply's body, passed on as it comes."""

    def __init__(self, stream: Any, writes: Writes, write: Write, start: bytearray | None) -> None:
        self._stream, self._writes, self._write, self._start = stream, writes, write, start

    def __iter__(self) -> Iterator[bytes]:
        try:
            for part in self._stream:
                if self._start is not None:
                    self._start += part[: http.LONGEST_REFUSAL - len(self._start)]
                yield part
        except BaseException as error:
            self._stopped_by(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        parts = aiter(self._stream)
        try:
            async for part in parts:
                if self._start is not None:
                    self._start += part[: http.LONGEST_REFUSAL - len(self._start)]
                yield part
        except BaseException as error:
            self._stopped_by(error)
            raise
        finally:
            if hasattr(parts, "aclose"):
                await parts.aclose()

    def close(self) -> None:
        self._stream.close()

    def aclose(self) -> Any:
        return self._stream.aclose()

    def _stopped_by(self, error: BaseException) -> None:
        if not isinstance(error, GeneratorExit):  # Its reader has had enough.
            http.cut_short(self._writes, self._write)


@functools.cache
def _stream_type(httpx: Any) -> type:
    return type("Stream", (_Stream, httpx.SyncByteStream, httpx.AsyncByteStream), {})


PATCHES = [
    Patch.of_client(package, attribute, functools.partial(wrapper, package))
    for package in ("httpx", "httpx2")
    for attribute, wrapper in (
        ("HTTPTransport.handle_request", _handle),
        ("AsyncHTTPTransport.handle_async_request", _handle_async),
    )
]
