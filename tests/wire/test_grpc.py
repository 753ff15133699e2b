"""grpcio and `grpc.aio` against a real server, whose handlers count the payments."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import proto
import pytest

from tests.wire import cutting
from tests.wire.cutting import Relay, careless, chaotic, done, endings, entered, once

pytestmark = pytest.mark.usefixtures("trueact_sandbox")

# Or a channel would inherit an earlier one's refusal, and wait out its backoff.
OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
SHAPES = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]


class Bank:
    def __init__(self):
        self.paid, self.refusal, self.relay = [], None, None

    def service(self, call):
        def pay(request, context):
            if self.refusal:
                context.abort(*self.refusal)
            self.paid.append(request if isinstance(request, bytes) else next(request))
            return b"paid"

        def pay_and_report(request, context):
            yield pay(request, context)
            if self.paid[-1] == b"stay":
                over = threading.Event()
                if context.add_callback(over.set):
                    over.wait()

        shape = next((each for each in SHAPES if call.method.endswith(each)), "unary_unary")
        make = getattr(grpc, f"{shape}_rpc_method_handler")
        return make(pay_and_report if shape.endswith("stream") else pay)

    def effects(self):
        return len(self.paid)

    def lose_reply(self):
        self.relay.cut_after(b"order-1", self.effects)

    def reject(self, is_on):
        self.refusal = (grpc.StatusCode.FAILED_PRECONDITION, "closed") if is_on else None

    def channel(self, is_async, **more):
        package = grpc.aio if is_async else grpc
        return package.insecure_channel(f"127.0.0.1:{self.relay.port}", OPTIONS, **more)

    def sender(self, is_async, shape="unary_unary", way="__call__", name=None, **options):
        async def send():
            async with entered(self.channel(is_async)) as channel:
                method = getattr(channel, shape)(name or f"/Bank/Pay_{shape}")
                request = iter([b"order-1"]) if shape.startswith("stream") else b"order-1"
                call = getattr(method, way)(request, **options)
                if shape.endswith("stream"):
                    return [each async for each in call] if is_async else list(call)
                return call.result() if way == "future" else await done(call)

        return send


@pytest.fixture(scope="module")
def server():
    bank = Bank()
    running = grpc.server(ThreadPoolExecutor(4), [bank])
    port = running.add_insecure_port("127.0.0.1:0")
    running.start()
    yield bank, port
    running.stop(None).wait()


@pytest.fixture
def bank(server):
    bank, port = server
    bank.__init__()
    with Relay(port) as bank.relay:
        yield bank


ways = pytest.mark.parametrize(
    ("is_async", "shape", "way"),
    [
        *((is_async, shape, "__call__") for is_async in (False, True) for shape in SHAPES),
        *((False, shape, way) for shape in SHAPES[::2] for way in ("future", "with_call")),
    ],
)


@careless
def test_one_payment(bank, flavour, style, fault, setup):
    cutting.check_cell(bank, bank.sender(flavour.is_async), flavour.is_async, style, fault, setup)


def test_unwatched_it_goes_wrong(bank, flavour):
    cutting.check_control(bank, bank.sender(flavour.is_async), flavour.is_async)


@ways
@pytest.mark.parametrize("fault", ["lost_reply", "refused"])
def test_every_way_to_call(bank, is_async, shape, way, fault):
    style = cutting.loops if fault == "lost_reply" else cutting.returns_text
    cutting.check_cell(bank, bank.sender(is_async, shape, way), is_async, style, fault, "bare")


@ways
def test_healthy_calls(bank, is_async, shape, way):
    async def twice():
        for _ in range(2):
            assert b"paid" in await bank.sender(is_async, shape, way)()

    bank.relay.open()
    cutting.check_healthy(twice, is_async)
    assert bank.effects() == 2


@ways
@chaotic
def test_chaos(bank, is_async, shape, way, fault):
    cutting.check_chaos(bank, bank.sender(is_async, shape, way), is_async, fault, grpc.RpcError)


@pytest.mark.parametrize(
    ("code", "details", "expected"),
    [
        ("INVALID_ARGUMENT", "no", "rejected"),
        ("RESOURCE_EXHAUSTED", "quota", "unsent"),
        ("RESOURCE_EXHAUSTED", "Sent message larger than max", "unknown"),
        ("INTERNAL", "oops", "unknown"),
        ("UNAVAILABLE", "failed to connect to all addresses", "unknown"),  # A gateway's words.
    ],
)
def test_endings(bank, flavour, code, details, expected):
    bank.relay.open()
    bank.refusal = grpc.StatusCode[code], details
    listed = cutting.fates(bank.sender(flavour.is_async, name="/Bank/Pay"), flavour.is_async)
    assert listed == [f"RPC 127.0.0.1:{bank.relay.port}/Bank/Pay: {expected}"]


def test_a_refused_stream_may_be_half_done(bank, flavour):
    bank.relay.open()
    bank.reject(True)
    assert endings(bank.sender(flavour.is_async, "stream_unary"), flavour.is_async) == ["unknown"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, []) for name in ("/Bank/GetBalance", "/grpc.health.v1.Health/Check")],
        *[(name, ["landed"]) for name in ("/Bank/GetOrCreateAccount", "/Bank/Checkout")],
    ],
)
def test_reads_go_by_their_names(bank, name, expected):
    bank.relay.open()
    assert endings(bank.sender(False, name=name)) == expected


def test_already_exists_may_be_handled(bank):
    async def ensure():
        with contextlib.suppress(grpc.RpcError):
            await bank.sender(False)()

    bank.relay.open()
    bank.refusal = grpc.StatusCode.ALREADY_EXISTS, "exists"
    cutting.check_healthy(ensure)


def test_a_retry_under_the_same_key_goes_through(bank, flavour):
    send = bank.sender(flavour.is_async, metadata=(("idempotency-key", "k1"),))
    bank.relay.open()
    bank.lose_reply()
    assert once(lambda: cutting.loops(send), flavour.is_async).outcome == "success"


def test_a_stream_may_be_left_once_it_has_answered(bank, flavour):
    async def first_reply():
        async with entered(bank.channel(flavour.is_async)) as channel:
            call = channel.unary_stream("/Bank/Pay_unary_stream")(b"stay")
            assert (await call.read() if flavour.is_async else next(call)) == b"paid"
            call.cancel()

    bank.relay.open()
    cutting.check_healthy(first_reply, flavour.is_async)


def test_an_interceptor_s_retry_is_held_back(bank):
    class Retrying(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, proceed, details, request):
            with contextlib.suppress(grpc.RpcError):
                return await (await proceed(details, request))
            return await proceed(details, request)

    async def send():
        async with bank.channel(True, interceptors=[Retrying()]) as channel:
            await channel.unary_unary("/Bank/Pay")(b"order-1", wait_for_ready=True)

    cutting.check_cell(bank, send, True, cutting.raises, "lost_reply", "bare")


def test_a_stub_that_is_older_than_the_watchers(bank):
    bank.relay.open()
    bank.lose_reply()
    cutting.in_a_new_process(f"""
        import grpc, trueact
        pay = grpc.insecure_channel("127.0.0.1:{bank.relay.port}", {OPTIONS}).unary_unary("/B/Pay")

        @trueact.verified
        def place():
            try:
                pay(b"order-1")
            except grpc.RpcError:
                pay(b"order-1", wait_for_ready=True)

        try:
            place()
        except trueact.InDoubt:
            pass
    """)
    assert bank.effects() == 1


def test_a_later_failure_does_not_pay_again(bank, flavour):
    cutting.check_starting_over(bank, bank.sender(flavour.is_async), flavour.is_async)


class Payment(proto.Message):
    order = proto.Field(proto.STRING, number=1)


@pytest.mark.parametrize(("orders", "payments"), [("aaa", 1), ("abc", 3)])
def test_messages_are_told_apart_by_their_fields(bank, orders, payments):
    async def send():
        with bank.channel(False) as channel:
            channel.unary_unary("/Bank/Pay", Payment.serialize)(Payment(order=next(orders)))

    orders = iter(orders)
    assert cutting.effects_of_starting_over(bank, send, False) == payments
