"""Real exceptions from sockets, SMTP, PostgreSQL's client and gRPC."""

import asyncio
import smtplib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psycopg
import pytest

from tests.clients.peers import Full, Peer, Postgres, Refusing, Smtp, sql_error
from tests.clients.verdicts import MAYBE, OWN, REJECTED, RETRY, judge, through_a_tool
from tests.support.flavours import eventually


def with_socket(peer, timeout=30):
    with socket.create_connection((peer.host, peer.port), timeout) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\n\r\n")
        connection.recv(1)


def with_smtp(peer, to=("b@example.com",), timeout=30):
    with smtplib.SMTP(peer.host, peer.port, "localhost", 30) as smtp:
        smtp.ehlo()
        send_data = smtp.send

        def send(data):  # Only the wait after the closing dot is short.
            send_data(data)
            if isinstance(data, bytes):
                smtp.sock.settimeout(timeout)

        smtp.send = send
        return smtp.sendmail("a@example.com", to, "hello")


def with_psycopg(peer, host=None):
    options = {"user": "dummy", "sslmode": "disable", "gssencmode": "disable", "autocommit": True}
    with psycopg.connect(host=host or peer.host, port=peer.port, **options) as connection:
        connection.execute("insert into charges default values")


@pytest.mark.parametrize("send", [with_socket, with_smtp, with_psycopg])
def test_a_refused_port(serve, send):
    assert judge(send, serve(kind=Refusing)) == RETRY


def test_an_unknown_host(serve, no_dns):
    peer = serve(kind=Refusing)
    assert judge(with_socket, peer) == judge(with_smtp, peer) == RETRY
    assert judge(with_psycopg, peer, host="localhost") == RETRY


@pytest.mark.parametrize(
    ("kind", "step", "timeout"), [(Peer, "reset", 30), (Peer, "stall", 0.1), (Full, None, 0.1)]
)
def test_a_socket_does_not_say_which_phase_failed(serve, kind, step, timeout):
    assert judge(with_socket, serve(step, kind=kind), timeout) == MAYBE


class TestSmtp:
    @pytest.mark.parametrize(
        ("replies", "expected"),
        [
            ({"HELLO": b"421 busy"}, RETRY),
            ({"MAIL": b"550 no"}, REJECTED),
            ({"RCPT": b"550 no"}, REJECTED),
            ({"DATA": b"554 no"}, REJECTED),
        ],
    )
    def test_before_the_dot(self, serve, replies, expected):
        peer = serve(kind=Smtp, **replies)
        assert (judge(with_smtp, peer), peer.received) == (expected, 0)

    @pytest.mark.parametrize(
        ("step", "expected"),
        [
            ("close", MAYBE),
            ("reset", MAYBE),
            ("stall", MAYBE),
            (b"junk\r\n", MAYBE),
            (b"251 will forward\r\n", MAYBE),
            (b"554 spam\r\n", REJECTED),
        ],
    )
    def test_after_the_dot(self, serve, step, expected):
        peer = serve(step, kind=Smtp)
        assert judge(with_smtp, peer, timeout=0.1 if step == "stall" else 30) == expected
        eventually(lambda: peer.received == 1)

    def test_a_bad_goodbye_comes_after_acceptance(self, serve):
        peer = serve(b"250 queued\r\n", kind=Smtp, QUIT=b"500 what")
        assert (judge(with_smtp, peer), peer.received) == (MAYBE, 1)

    def test_a_partial_refusal_raises_nothing(self, serve):
        peer = serve(b"250 queued\r\n", kind=Smtp)
        refused = with_smtp(peer, ["b@example.com", "nobody@example.com"])
        assert (list(refused), peer.received) == (["nobody@example.com"], 1)


class TestPsycopg:
    @pytest.mark.parametrize(
        ("step", "expected"),
        [
            ("close", MAYBE),
            ("reset", MAYBE),
            *[(state, MAYBE) for state in ("08006", "08007", "57P01", "40003")],
            *[(state, OWN) for state in ("23505", "40001", "40P01", "57014", "42601", "25P03")],
        ],
    )
    def test_after_the_statement(self, serve, step, expected):
        peer = serve(step if step.islower() else sql_error(step), kind=Postgres)
        assert (judge(with_psycopg, peer), peer.received) == (expected, 1)

    def test_a_declared_class(self, serve):
        peer = serve(sql_error("40001"), "close", kind=Postgres)
        declared = psycopg.errors.SerializationFailure
        calls = [through_a_tool(lambda: with_psycopg(peer), declared) for _ in range(2)]
        assert [in_doubt for _, in_doubt in calls] == [False, True]

    def test_a_refused_reconnection_does_not_clear_the_maybe(self, serve):
        peer = serve("die", kind=Postgres)

        def send():
            try:
                with_psycopg(peer)
            except psycopg.OperationalError:
                with_psycopg(peer)

        assert (judge(send), peer.received) == (MAYBE, 1)


class TestGrpc:
    @pytest.fixture
    def service(self):
        """Its address, and the requests that its handler ran for."""
        ran, over = [], threading.Event()

        def handle(request, context):
            ran.append(request)
            if request == b"stall":
                over.wait()
            elif request == b"crash":
                raise RuntimeError
            elif request != b"oversized":
                context.abort(grpc.StatusCode[request.decode()], "no")
            return bytes(5_000_000)

        handlers = {"Pay": grpc.unary_unary_rpc_method_handler(handle)}
        server = grpc.server(
            ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Bank", handlers)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}", ran
        over.set()
        server.stop(None).wait()

    def call(self, address, request, method="Pay"):
        with grpc.insecure_channel(address) as channel:
            channel.unary_unary(f"/Bank/{method}")(request, 0.2 if request == b"stall" else 30)

    def call_async(self, address, request):
        async def send():
            async with grpc.aio.insecure_channel(address) as channel:
                await channel.unary_unary("/Bank/Pay")(request)

        asyncio.run(send())

    @pytest.mark.parametrize(
        ("fault", "expected"),
        [
            *[(fault, MAYBE) for fault in (b"crash", b"oversized", b"UNAVAILABLE", b"INTERNAL")],
            *[(fault, OWN) for fault in (b"INVALID_ARGUMENT", b"NOT_FOUND", b"ALREADY_EXISTS")],
        ],
    )
    def test_after_the_handler_ran(self, service, fault, expected):
        address, ran = service
        assert judge(self.call, address, fault) == expected
        assert judge(self.call_async, address, fault) == expected
        assert ran == [fault, fault]

    def test_a_deadline(self, service):
        assert judge(self.call, service[0], b"stall") == MAYBE

    def test_an_unknown_method(self, service):
        address, ran = service
        assert (judge(self.call, address, b"", "Missing"), ran) == (OWN, [])

    def test_a_refusal_has_no_code_of_its_own(self, serve):
        assert judge(self.call, f"127.0.0.1:{serve(kind=Refusing).port}", b"") == MAYBE
