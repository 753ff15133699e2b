"""Loopback servers that misbehave on cue and keep their own count of what they received."""

import contextlib
import json
import socket
import socketserver
import ssl
import struct
import threading
from http.client import parse_headers

import trustme

# One body that the JSON clients all accept as an error.
_ERROR = json.dumps({"message": "no", "error": {"type": "api_error", "message": "no"}})


def reply(status, headers=None, body=_ERROR, length=None):
    lines = [f"HTTP/1.1 {status} Reason", "Connection: close", "Content-Type: application/json"]
    lines.append(f"Content-Length: {length or len(body)}")
    lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
    return ("\r\n".join(lines) + "\r\n\r\n" + body).encode()


class Peer(socketserver.ThreadingTCPServer):
    """Answers each request with the next step of its script, and then repeats the last.

    A step is the bytes to send, or "close", "reset", "stall" or "die" (close and stop listening).
    """

    daemon_threads = True
    scheme, host = "http", "127.0.0.1"

    def __init__(self, *script):
        super().__init__((self.host, 0), None)
        self.script, self.received = script, 0
        self.port = self.server_address[1]
        self._over = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def url(self):
        return f"{self.scheme}://{self.host}:{self.port}"

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.process_request(*self.socket.accept())

    def server_close(self):
        self._over.set()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def finish_request(self, connection, address):
        with contextlib.suppress(OSError), connection.makefile("rb") as stream:
            self.converse(connection, stream)

    def converse(self, connection, stream):
        if stream.readline():
            stream.read(int(parse_headers(stream).get("Content-Length", 0)))
            self.answer(connection, stream)

    def answer(self, connection, stream):
        step = self.script[min(self.received, len(self.script) - 1)]
        self.received += 1
        if isinstance(step, bytes):
            connection.sendall(step)
            return True
        if step == "stall":
            self._over.wait()
        elif step == "die":
            self.socket.shutdown(socket.SHUT_RDWR)
        elif step == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            stream.close()
            connection.close()
        return False


class Refusing(Peer):
    """Holds a port on which nothing listens."""

    def server_activate(self):
        pass


class Full(Peer):
    """Never accepts, and its queue is full, so connecting times out."""

    def server_activate(self):
        self.socket.listen(0)
        self._queued = [socket.socket() for _ in range(3)]
        for queued in self._queued:
            queued.setblocking(False)
            queued.connect_ex(self.server_address)

    def _accept(self):
        pass

    def server_close(self):
        for queued in self._queued:
            queued.close()
        super().server_close()


class Untrusted(Peer):
    scheme = "https"
    authority = trustme.CA()
    _context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(_context)

    def finish_request(self, connection, address):
        with (
            contextlib.suppress(OSError),
            self._context.wrap_socket(connection, server_side=True) as secured,
        ):
            super().finish_request(secured, address)


class BreakingTls(Untrusted):
    """Reads the request, and then answers outside the encryption."""

    def answer(self, connection, stream):
        self.received += 1
        socket.socket.sendall(connection, reply(200))


class StallingTls(Peer):
    scheme = "https"

    def converse(self, connection, stream):
        self._over.wait()


class Smtp(Peer):
    """Counts a message at its closing dot. `replies` overrides the answers to commands."""

    def __init__(self, *script, **replies):
        self.replies = {"HELLO": b"220 hi", "DATA": b"354 go", "QUIT": b"221 bye", **replies}
        super().__init__(*script)

    def converse(self, connection, stream):
        connection.sendall(self.replies["HELLO"] + b"\r\n")
        for line in stream:
            verb = line[:4].decode().upper()
            answer = self.replies.get(verb, b"250 ok")
            if b"nobody@" in line:
                answer = b"550 unknown"
            connection.sendall(answer + b"\r\n")
            if answer.startswith(b"354"):
                while stream.readline() not in (b".\r\n", b""):
                    pass
                if not self.answer(connection, stream):
                    return


def _message(kind, body):
    return kind + struct.pack("!i", len(body) + 4) + body


def sql_error(sqlstate):
    fields = f"SERROR\0C{sqlstate}\0Mno\0\0".encode()
    return _message(b"E", fields) + _message(b"Z", b"I")


class Postgres(Peer):
    """Enough of the wire protocol to let a client log in and send one statement."""

    def converse(self, connection, stream):
        stream.read(int.from_bytes(stream.read(4)) - 4)
        settings = _message(b"S", b"client_encoding\0UTF8\0")
        connection.sendall(_message(b"R", bytes(4)) + settings + _message(b"Z", b"I"))
        if stream.read(1) == b"Q":
            stream.read(int.from_bytes(stream.read(4)) - 4)
            if self.answer(connection, stream):
                stream.read()
