"""Round trips and disk syncs, counted from outside the library that makes them."""

import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self


class Proxy:
    """A TCP proxy on loopback. A round trip begins when a client speaks after the server did."""

    def __init__(self, server_port: int) -> None:
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._trips: list[None] = []
        self.port = self._listener.getsockname()[1]

    def trips(self, work: Callable[[], object]) -> int:
        before = len(self._trips)
        work()
        return len(self._trips) - before

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [client, server]
                spoke_last = [server]
                for ends in ((client, server), (server, client)):
                    arguments = (*ends, spoke_last, ends[0] is client)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(
        self,
        source: socket.socket,
        sink: socket.socket,
        spoke_last: list[socket.socket],
        is_client: bool,
    ) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if is_client and spoke_last[0] is sink:
                    self._trips.append(None)
                spoke_last[0] = source
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def syncs(set_up: str, work: str) -> int:
    """How often a new interpreter syncs a file during `work`, as strace sees it."""
    mark = "import os; os.access('MARK', 0)"
    with tempfile.NamedTemporaryFile("r") as trace:
        command = ["strace", "-f", "-o", trace.name, "-e", "trace=/^f(data)?sync$,/access"]
        command += [sys.executable, "-c", "\n".join([set_up, mark, work, mark])]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
        return len(re.findall(r"sync\(", trace.read().split('"MARK"')[1]))
