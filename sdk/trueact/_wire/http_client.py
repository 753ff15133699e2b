"""`http.client`, and so urllib, urllib3, requests, boto3, PyGithub, Slack and Google's client.

urllib3 and httplib2 connect before they start a request, and urllib3 sends the body after the
headers. So they *announce* each request from above, and `http.client` then finds it announced.
"""

import re
import socket
import ssl
import sys
import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from trueact import _failures
from trueact._core.patches import Patch
from trueact._failures.fields import frames
from trueact._failures.witness import running
from trueact._wire import http
from trueact._wire.writes import Fate, Write, Writes, watching

_HEADER = re.compile(rb"\n((?i:%b)): (.*)" % "|".join(http.HEADERS).encode())
_IN_LOWER_CASE = re.compile(_HEADER.pattern.replace(b"?i:", b"?:"))  # Several times as quick.
_EMPTY = re.compile(rb"\n[Cc]ontent-[Ll]ength: 0(?!\d)")
_CHUNK_SIZE = re.compile(rb"([\da-fA-F]+)[^\n]*\n")


@dataclass(slots=True)
class _Announced:
    writes: Writes
    body: object
    checks_connections: bool = False  # Its client never sends on one that the server has closed.
    has_begun: bool = False
    write: Write | None = None

    def failed(self) -> None:
        self.has_begun = True
        if self.write is not None and self.write.fate is None:
            self.writes.end(self.write, Fate.UNKNOWN)


_announced: ContextVar[_Announced | None] = ContextVar("trueact_announced", default=None)


def _urlopen(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    if (writes := running.get()) is None or not writes.is_open:
        return wrapped(*args, **kwargs)
    given = kwargs  # requests names them all.
    if args:
        given = dict(zip(("method", "url", "body", "headers"), args, strict=False)) | kwargs
    return _announce(writes, pool, given, wrapped, args, kwargs)


def _conn_request(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None or len(args) < 5:
        return wrapped(*args, **kwargs)
    given = dict(zip(("url", "method", "body", "headers"), args[1:], strict=False))
    return _announce(writes, args[0], given, wrapped, args, kwargs)


def _announce(
    writes: Writes, server: Any, given: dict[str, Any], wrapped: Any, args: Any, kwargs: Any
) -> Any:
    if (retried := _announced.get()) is not None:  # urllib3 retries by calling itself.
        retried.failed()
    is_pool, outside = not hasattr(server, "sock"), sys.exception()
    token = _announced.set(announced := _Announced(writes, given.get("body"), is_pool))
    try:
        return wrapped(*args, **kwargs)
    except BaseException as error:
        if not announced.has_begun and _failed_to_connect(error, outside):
            headers = {str(k).lower(): str(v) for k, v in (given.get("headers") or {}).items()}
            method, url = str(given.get("method")).upper(), str(given.get("url"))
            write = http.write_of(writes, method, host_of(server), url, headers, announced.body)
            if write is None:
                http.read_ended(writes, url, None)
            else:
                writes.never_sent(write)
        announced.failed()
        raise
    finally:
        _announced.reset(token)


def _failed_to_connect(error: BaseException, outside: BaseException | None) -> bool:
    """A handshake or a proxy may fail in any way at all, so go by where it happened."""
    places = (frame for link in _failures.chain(error, outside) for _, frame in frames(link))
    return any(frame.f_code.co_name == "connect" for frame in places)


def _endheaders(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (writes := running.get()) is None or not writes.is_open or not connection._buffer:
        return wrapped(*args, **kwargs)
    announced = _announced.get()
    if announced is None or announced.writes is not writes:
        announced = _Announced(writes, args[0] if args else kwargs.get("message_body"))
    if announced.write is not None:
        announced.failed()  # httplib2 retries in a loop, so an earlier write may have no answer.
    announced.has_begun, head = True, b"\n".join(connection._buffer)
    method, _, rest = connection._buffer[0].decode("latin-1").partition(" ")
    url, host = rest.rpartition(" ")[0], host_of(connection)
    headers = _headers(head) if method != "GET" and _IN_LOWER_CASE.search(head.lower()) else {}
    # With no body at hand, one may still follow.
    is_empty = announced.body is None and _EMPTY.search(head)
    write = http.write_of(writes, method, host, url, headers, b"" if is_empty else announced.body)
    writes.notes.pop(connection, None)
    if write is not None and announced.checks_connections:
        write.entry = 9, "requests.sessions"
    try:
        write = announced.write = write and writes.begin(write, True)
        if write is not None:
            _connect(connection, write, announced)
    except BaseException:
        if write is not None:
            write.fate = Fate.UNSENT
        del connection._buffer[:]  # Or else it would go out with the connection's next request.
        connection.close()
        raise
    writes.notes[connection] = write or url
    try:
        return wrapped(*args, **kwargs)
    except BaseException:
        if write is None:
            http.read_ended(writes, url, None)
        else:
            writes.end(write, Fate.UNKNOWN)
        raise


def _connect(connection: Any, write: Write, announced: _Announced) -> None:
    """As `send` would, but here a failure shows that nothing left."""
    is_chaos = write.is_dropped or write.answer
    is_stale = not announced.checks_connections and _is_stale(connection)
    if connection.sock is not None and (is_chaos or is_stale):
        connection.sock.close()
        connection.sock = None
    if is_chaos:
        connection.sock = _StandIn(write)
    elif connection.sock is None and connection.auto_open:
        connection.connect()


def _is_stale(connection: Any) -> bool:
    """Whether the server closed it while it was idle. A write sent on it would look lost."""
    sock, is_reading = connection.sock, connection._HTTPConnection__response is not None
    if is_reading or not connection.auto_open or not isinstance(sock, socket.socket):
        return False
    timeout = sock.gettimeout()
    sock.setblocking(False)
    try:
        sock.recv(1)  # Nothing is due, so this is its end or its parting words.
    except OSError as error:
        return not isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    finally:
        sock.settimeout(timeout)
    return True


def _getresponse(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (writes := running.get()) is None or (write := writes.notes.pop(connection, None)) is None:
        return wrapped(*args, **kwargs)
    if type(write) is str:  # The address of a read.
        response = None
        try:
            return (response := wrapped(*args, **kwargs))
        finally:
            http.read_ended(writes, write, getattr(response, "status", None))
    write.fate = None  # urllib3 still asks for the answer after a broken pipe.
    try:
        if write.is_dropped:
            connection.close()
            raise TimeoutError("The read operation timed out")
        response = wrapped(*args, **kwargs)
        is_simple = http.simply_landed(writes, write, response.status)
        keeps_start = not is_simple and http.needs_body(write, response.status)
        body = _Body(writes, write, response, keeps_start)
    except BaseException:
        writes.end(write, Fate.UNKNOWN)
        raise
    so_far = body.so_far if keeps_start else None
    if not is_simple and http.answered(writes, write, response.status, response.headers, so_far):
        response.close()
        connection.close()
        raise TimeoutError("The read operation timed out")
    return response


class _Body:
    """Listens beneath a response, since clients read it in many ways. It takes nothing away."""

    def __init__(self, writes: Writes, write: Write, response: Any, keeps_start: bool) -> None:
        self._writes, self._write, self._is_chunked = writes, write, response.chunked
        self._has_length = response.chunked or response.length is not None
        self.start = b"" if keeps_start else None
        if response.length == 0 or not hasattr(response.fp, "raw"):
            return
        if self.start is not None:
            self.start = response.fp.peek()  # The response's own `peek` eats a chunk's size.
        raw = response.fp.raw
        self._raw, raw.readinto = weakref.ref(raw), self._read_into

    def so_far(self) -> bytes:
        content = rest = self.start or b""
        if self._is_chunked:
            content = b""
            while size := _CHUNK_SIZE.match(rest):
                end = size.end() + int(size[1], 16)
                content, rest = content + rest[size.end() : end], rest[end + 2 :]
        return http.unzipped(content)

    def _read_into(self, buffer: Any) -> int | None:
        raw: Any = self._raw()
        try:
            count: int | None = type(raw).readinto(raw, buffer)
        except BaseException:
            http.cut_short(self._writes, self._write)
            raise
        if count == 0 and self._has_length:
            http.cut_short(self._writes, self._write)
        elif count and self.start is not None and len(self.start) < http.LONGEST_REFUSAL:
            self.start += buffer[: min(count, http.LONGEST_REFUSAL)]
        return count


def _headers(head: bytes) -> dict[str, str]:
    return {name.decode().lower(): value.decode("latin-1") for name, value in _HEADER.findall(head)}


def host_of(server: Any) -> str:
    """Of a connection or a pool. Through a proxy's tunnel, the one at its far end."""
    if getattr(server, "_tunnel_port", None):  # A pool has `_tunnel_host` even with no proxy.
        host, port = server._tunnel_host, server._tunnel_port
    else:
        host, port = server.host, server.port
    return host if port in (None, 80, 443) else f"{host}:{port}"


class _StandIn(socket.socket):
    """Sends nothing, and gives chaos's answer. It is a real socket, since botocore polls it."""

    def __init__(self, write: Write) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        with theirs:
            http.answer_on(theirs, write)

    def sendall(self, *data: Any) -> None:
        pass


PATCHES = [
    Patch.of_client("http.client", "HTTPConnection.endheaders", _endheaders),
    Patch.of_client("http.client", "HTTPConnection.getresponse", _getresponse),
    Patch.of_client("urllib3.connectionpool", "HTTPConnectionPool.urlopen", _urlopen),
    Patch.of_client("httplib2", "Http._conn_request", _conn_request),
]
