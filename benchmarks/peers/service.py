"""The HTTP service whose rows are the only record of effects. It knows none of the libraries.

`POST /{account}` adds a row, `GET /{account}?{key}` finds one that shows, and `PUT` sets its lines.
"""

import contextlib
import itertools
import json
import socket
import socketserver
import struct
import threading
import time
from dataclasses import dataclass, field
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler

LAG = 2.5  # From a write's arrival until a late commit lands, or a stale read catches up.
PATIENCE = 60


class Fault(Enum):
    """What happens to an account's first write. Later ones are healthy."""

    NONE = auto()
    TIMEOUT = auto()
    RESET = auto()
    STALE_READ = auto()
    LATE_COMMIT = auto()
    LOST_REQUEST = auto()
    NO_EFFECT = auto()
    HALF = auto()
    HELD_BEFORE_COMMIT = auto()
    HELD_AFTER_COMMIT = auto()


@dataclass
class Row:
    id: int
    key: str
    lines: list[str]
    asked: list[str]
    shows_at: float


@dataclass
class Account:
    fault: Fault
    honours_keys: bool = False
    rows: list[Row] = field(default_factory=list)
    writes: int = 0
    held: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    resent: threading.Event = field(default_factory=threading.Event)


class Service(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.accounts, self.ids, self.lock = {}, itertools.count(1), threading.Lock()

    def open(self, account):
        with self.lock:
            name = f"account-{len(self.accounts)}"
            self.accounts[name] = account
        return name

    def commit(self, account, fault, key, lines):
        """The id to reply with, or `None` for a key that was used with other lines."""
        with self.lock:
            earlier = next((row for row in account.rows if row.key == key), None)
            if earlier and account.honours_keys:
                return earlier.id if earlier.asked == lines else None
            # A delay is a date, not a sleep, so that a busy machine cannot stretch it.
            lag = LAG if fault in (Fault.STALE_READ, Fault.LATE_COMMIT) else 0
            kept = lines[: len(lines) // 2] if fault is Fault.HALF else lines
            row = Row(next(self.ids), key, kept, lines, time.monotonic() + lag)
            if fault not in (Fault.LOST_REQUEST, Fault.NO_EFFECT):
                account.rows.append(row)
            return row.id


@contextlib.contextmanager
def serving():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()


class _Handler(BaseHTTPRequestHandler):
    wbufsize = -1  # A healthy reply leaves in one piece.

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Clients time out and are killed.
            super().handle()

    def finish(self):
        with contextlib.suppress(OSError):
            super().finish()

    def do_GET(self):
        row = self._shown()
        self._reply(row and {"id": row.id, "lines": row.lines})

    def do_PUT(self):
        self._shown().lines = self._body()
        self._reply(None)

    def do_POST(self):
        (account, key), lines = self._target(), self._body()
        with self.server.lock:
            account.writes += 1
            is_first = account.writes == 1
        fault = account.fault if is_first else Fault.NONE
        if fault is Fault.HELD_BEFORE_COMMIT:
            self._hold(account)
        row_id = self.server.commit(account, fault, key, lines)
        if not is_first:
            account.resent.set()
        if fault is Fault.HELD_AFTER_COMMIT:
            self._hold(account)
        if fault in (Fault.RESET, Fault.STALE_READ):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault in (Fault.TIMEOUT, Fault.LATE_COMMIT, Fault.LOST_REQUEST):
            self._begin_reply(200, length=1)
            self.wfile.flush()
            self.rfile.read()  # Until the client gives up.
        else:
            self._reply(row_id, 200 if row_id else 422)

    def _hold(self, account):
        account.held.set()
        account.released.wait()

    def _target(self):
        name, key = self.path[1:].split("?")
        return self.server.accounts[name], key

    def _shown(self):
        (account, key), now = self._target(), time.monotonic()
        return next((row for row in account.rows if row.key == key and row.shows_at <= now), None)

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def _begin_reply(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def _reply(self, value, status=200):
        body = json.dumps(value).encode()
        self._begin_reply(status, len(body))
        self.wfile.write(body)

    def log_message(self, format, *args):
        """The rows are the log."""
