"""aiohttp, at each connection that it takes: below its redirects, middlewares and own retry."""

import asyncio
import functools
import socket
import sys
from collections.abc import Awaitable, Callable
from types import MethodType
from typing import Any

from trueact._core.patches import Patch
from trueact._failures.witness import running
from trueact._wire import http
from trueact._wire.writes import Fate, Write, Writes, unwatched, watching

_HEADERS = tuple(map(sys.modules["multidict"].istr, http.HEADERS))  # These keep their lower case.
# A stream's other ways of reading go through these.
_READS = ("read", "readany", "readchunk", "readuntil", "readexactly")


def _connect(wrapped: Any, connector: Any, args: Any, kwargs: Any, is_marked: bool = False) -> Any:
    if (writes := running.get()) is not None and writes.round_aiohttp and not is_marked:
        connect = functools.partial(_connect, wrapped, connector, args, kwargs, True)
        return writes.round_aiohttp(connect, connector, args[0] if args else kwargs["req"])
    if writes is None or not writes.is_open:
        return wrapped(*args, **kwargs)
    return _connect_watched(writes, wrapped, connector, args, kwargs)


async def _connect_watched(
    writes: Writes, wrapped: Any, connector: Any, args: Any, kwargs: Any
) -> Any:
    request = args[0] if args else kwargs["req"]
    url, body = request.url, request.body
    host = getattr(url, "host_port_subcomponent", None) or url.raw_authority
    headers = {} if request.headers.keys().isdisjoint(_HEADERS) else request.headers
    body = getattr(body, "_value", body)
    write = http.write_of(writes, request.method, host, url.raw_path_qs, headers, body)
    if write is not None:
        write.entry = 4, "aiohttp.client"
    if write is None or writes.begin(write, True) is None:
        try:
            return await wrapped(*args, **kwargs)
        except BaseException:
            http.read_ended(writes, url.raw_path, None)
            raise
    try:
        if write.is_dropped or write.answer:
            connection = await _stand_in(connector, request, write)
        else:
            connection = await wrapped(*args, **kwargs)
    except BaseException:
        write.fate = Fate.UNSENT
        raise
    writes.notes[connection] = write
    write.look_again = MethodType(_if_given_up, connection)  # Far cheaper than a `partial`.
    return connection


async def _open(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> Any:
    with unwatched():  # Its socket, and the threads that look names up, are not the tool's work.
        return await wrapped(*args, **kwargs)


def _if_given_up(connection: Any, write: Write) -> None:
    """Before there was an answer to wait for, as when aiohttp refuses a header."""
    if connection.protocol is None:
        write.fate = Fate.REJECTED


def _start(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Any:
    writes, connection = running.get(), args[0] if args else kwargs.get("connection")
    if writes is None:
        return wrapped(*args, **kwargs)
    if (write := writes.notes.pop(connection, None)) is None:
        return _start_read(writes, response, wrapped(*args, **kwargs))
    write.look_again = None
    return _start_watched(writes, write, response, wrapped, args, kwargs)


async def _start_read(writes: Writes, response: Any, starting: Awaitable[Any]) -> Any:
    try:
        return await starting
    finally:
        http.read_ended(writes, response.url.raw_path, response.status)


async def _start_watched(
    writes: Writes, write: Write, response: Any, wrapped: Any, args: Any, kwargs: Any
) -> Any:
    try:
        if write.is_dropped:
            raise _timeout()
        started = await wrapped(*args, **kwargs)
    except BaseException:
        writes.end(write, Fate.UNKNOWN)
        raise
    content, body = response.content, None
    if not http.simply_landed(writes, write, response.status):
        if http.needs_body(write, response.status):
            start = b"".join(getattr(content, "_buffer", ()))  # For a tool that never reads it.
            body = functools.partial(_body, response, start)
        if http.answered(writes, write, response.status, response.headers, body):
            raise _timeout()
    if not content.is_eof():
        _follow(writes, write, content)
    return started


def _body(response: Any, start: bytes) -> bytes:
    return response._body or start


def _follow(writes: Writes, write: Write, content: Any) -> None:
    """A body that is still on its way. Its stream's slots leave no room to wrap it in place."""
    content.__class__ = _heard(content.__class__)
    writes.notes[content] = write, write.fate, write.look_again
    content.on_eof(lambda: write.fate is Fate.UNKNOWN or writes.notes.pop(content, None))


@functools.cache
def _heard(stream: type) -> type:
    reads = {name: _hearing(getattr(stream, name)) for name in _READS if hasattr(stream, name)}
    return type(stream.__name__, (stream,), {"__slots__": (), **reads})


def _hearing(read: Callable[..., Any]) -> Callable[..., Any]:
    async def heard(content: Any, *args: Any, **kwargs: Any) -> Any:
        if (writes := watching()) is None or not isinstance(
            noted := writes.notes.get(content), tuple
        ):
            return await read(content, *args, **kwargs)
        write, fate, look_again = noted
        try:
            part = await read(content, *args, **kwargs)
        except BaseException:
            http.cut_short(writes, write)
            raise
        write.fate, write.look_again = fate, look_again  # It may wait again after a time limit.
        return part

    return heard


def _timeout() -> Exception:
    aiohttp = sys.modules["aiohttp"]
    kind: type[Exception] = getattr(aiohttp, "SocketTimeoutError", aiohttp.ServerTimeoutError)
    return kind("Timeout on reading data from socket")


async def _stand_in(connector: Any, request: Any, write: Write) -> Any:
    """A connection to nobody, which gives chaos's answer if there is one."""
    loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
    http.answer_on(theirs, write)
    _, protocol = await loop.create_connection(connector._factory, sock=ours)
    connection = sys.modules["aiohttp.connector"].Connection(
        connector, request.connection_key, protocol, loop
    )
    connection.add_callback(theirs.close)
    return connection


PATCHES = [
    Patch.of_client("aiohttp", "BaseConnector.connect", _connect),
    Patch.of_client("aiohttp", "ClientResponse.start", _start),
    Patch.of_client("aiohttp", "TCPConnector._create_connection", _open),
    Patch.of_client("aiohttp", "UnixConnector._create_connection", _open),
]
