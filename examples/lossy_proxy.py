"""A local TCP proxy that loses replies, so that the other examples have something to survive."""

import contextlib
import itertools
import select
import socket
import socketserver
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def lossy_proxy(host: str, port: int, write_marker: bytes, every: int = 3) -> Iterator[int]:
    """Yield a local port that leads to `host:port`.

    A request that contains `write_marker` is a write. Every write reaches the server, but for one
    in `every`, the proxy hangs up in place of passing on the reply.
    """
    writes = itertools.count(1)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as server:
                self.relay(self.request, server)

        def relay(self, client: socket.socket, server: socket.socket) -> None:
            request = b""
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(65536)):
                    return
                if sender is client:
                    request += data
                    server.sendall(data)
                elif write_marker in request and next(writes) % every == 0:
                    return
                else:
                    request = b""
                    client.sendall(data)

    class Proxy(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 64

    with Proxy(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()
