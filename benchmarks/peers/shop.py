"""What every library is given: one client of the service, and the same durations."""

import contextlib
import http.client
import json
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.peers.service import PATIENCE

TIMEOUT = 0.3
SETTLE = 4.0
ATTEMPTS, PAUSE = 3, 0.2


class Rejected(Exception):
    """The key was used with other lines."""


@dataclass(frozen=True)
class Shop:
    port: int
    account: str

    def send(self, key, lines):
        return self._request("POST", key, lines)

    def find(self, key):
        return self._request("GET", key)

    def set_lines(self, key, lines):
        self._request("PUT", key, lines)

    def wait_for(self, key):
        """`find`, until it has missed on a read that began `SETTLE` seconds from now."""
        final_at = time.monotonic() + SETTLE
        while True:
            is_final = time.monotonic() >= final_at
            if (row := self.find(key)) or is_final:
                return row
            time.sleep(PAUSE)

    def _request(self, method, key, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, f"/{self.account}?{key}", body and json.dumps(body))
            line, reply = connection.sock, connection.getresponse()
            # Only the body has a short timeout, so a busy machine cannot fail a healthy request.
            line.settimeout(TIMEOUT)
            value = json.loads(reply.read())
        if reply.status != 200:
            raise Rejected(key)
        return value


class CheckingShop(Shop):
    """The checks that a careful author could write into the tool, under any library."""

    def send(self, key, lines):
        if not (row := self.find(key)):
            with contextlib.suppress(OSError):
                super().send(key, lines)
            if not (row := self.wait_for(key)):
                raise TimeoutError("the write never showed")
        if set(row["lines"]) < set(lines):
            self.set_lines(key, lines)
        elif row["lines"] != lines:
            raise Rejected(key)
        return row["id"]


class HastyShop(Shop):
    def wait_for(self, key):
        return self.find(key)


@dataclass(frozen=True)
class Settings:
    store: str  # A server's URL, or a folder.
    lease: float
    worker: str
    cautious: bool  # Give up progress sooner than risk a duplicate.


@dataclass(frozen=True)
class Tool:
    """`call(conversation, order, lines)` ships an order and returns the id of its row."""

    call: Callable
    call_async: Callable | None = None  # Without one, `call` runs on a thread.
    busy: tuple[type[Exception], ...] = ()  # Errors that mean "still running, ask again".
