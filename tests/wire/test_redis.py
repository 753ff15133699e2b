"""redis-py against Valkey. The length of a list there counts the orders."""

import contextlib

import pytest
import redis
import redis.asyncio
from redis.backoff import NoBackoff

import trueact
from tests.support import servers
from tests.support.flavours import eventually
from tests.wire import cutting
from tests.wire.cutting import Relay, careless, chaotic, done, endings, entered, once

PUSH = "return redis.call('RPUSH', KEYS[1], ARGV[1])"


class Queue:
    def __init__(self, server, relay, is_async):
        self.direct, self.relay, self.is_async = redis.from_url(server.url), relay, is_async
        self.direct.flushall()

    def effects(self):
        return self.direct.llen("orders") if self.direct.type("orders") == b"list" else 0

    def lose_reply(self):
        self.relay.cut_after(b"order-1")

    def reject(self, is_on):
        if is_on:
            self.direct.set("orders", "of the wrong type")
        elif not self.effects():
            self.direct.delete("orders")

    def job(self, use, retries=2, **options):
        """`use` gets a client, which retries without the default's pauses."""
        package = redis.asyncio if self.is_async else redis
        if retries is not None:
            options["retry"] = package.retry.Retry(NoBackoff(), retries)
            options["retry_on_error"] = [redis.ConnectionError, redis.TimeoutError]

        async def send():
            client = package.Redis(host="127.0.0.1", port=self.relay.port, **options)
            async with entered(client):
                await done(use(client))

        return send


def command(client):
    return client.rpush("orders", "order-1")


def pipeline(client):
    return client.pipeline(transaction=False).rpush("orders", "order-1").get("other").execute()


def transaction(client):
    return client.pipeline().rpush("orders", "order-1").expire("orders", 99).execute()


def script(client):
    return client.eval(PUSH, 1, "orders", "order-1")


async def optimistic(client):
    async with entered(client.pipeline()) as pipe:
        await done(pipe.watch("stock"))
        pipe.multi()
        await done(pipe.rpush("orders", "order-1").execute())


WAYS = [command, pipeline, transaction, script, optimistic]


@pytest.fixture(scope="module")
def server():
    with servers.valkey("--appendonly", "no") as running:
        yield running


@pytest.fixture(scope="module")
def cluster():
    with servers.valkey("--cluster-enabled", "yes") as node, redis.from_url(node.url) as direct:
        direct.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: direct.cluster("INFO")["cluster_state"] == "ok")
        yield node


@pytest.fixture
def queue(server, flavour):
    with Relay(server.port) as relay:
        queue = Queue(server, relay, flavour.is_async)
        with queue.direct:
            yield queue


@careless
def test_one_order(queue, style, fault, setup):
    cutting.check_cell(queue, queue.job(command), queue.is_async, style, fault, setup)


def test_unwatched_it_goes_wrong(queue):
    cutting.check_control(queue, queue.job(command), queue.is_async)


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("fault", ["lost_reply", "refused"])
def test_every_way_to_send(queue, way, fault):
    style = cutting.loops if fault == "lost_reply" else cutting.returns_text
    cutting.check_cell(queue, queue.job(way), queue.is_async, style, fault, "bare")


def test_a_client_s_default_retries_are_held_back(queue):
    send = queue.job(command, retries=None)
    cutting.check_cell(queue, send, queue.is_async, cutting.raises, "lost_reply", "bare")


@chaotic
@pytest.mark.parametrize("way", [command, transaction])
def test_chaos(queue, way, fault):
    cutting.check_chaos(queue, queue.job(way, retries=0), queue.is_async, fault, redis.TimeoutError)


def test_an_idempotent_command_is_retried(queue):
    queue.relay.open()
    queue.lose_reply()
    cutting.check_healthy(
        queue.job(lambda client: client.hset("h", "a", "order-1")), queue.is_async
    )
    assert queue.direct.hget("h", "a") == b"order-1"


def test_a_claim_is_not_retried(queue):
    """The retry would say that someone else has it."""
    queue.relay.open()
    queue.lose_reply()
    send = queue.job(lambda client: client.set("seat", "order-1", nx=True))
    assert once(send, queue.is_async).in_doubt


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda client: client.incr("secret-key"), ["INCRBY: landed"]),
        (lambda client: client.publish("news", "x"), ["PUBLISH: landed"]),
        (lambda client: client.incr("text"), ["INCRBY: rejected"]),
        (lambda client: client.setnx("text", "x"), ["SETNX: rejected"]),
        (lambda client: client.set("new", "x", get=True), ["GETSET: landed"]),
        (lambda client: client.set("new", "EX"), ["SET: landed"]),
        (lambda client: client.lpop("empty"), ["LPOP: rejected"]),
        (lambda client: client.eval("return redis.error_reply('no')", 0), ["EVAL: rejected"]),
        (lambda client: client.eval(PUSH, 1, "text", "x"), ["EVAL: unknown"]),
        (lambda client: client.evalsha("0" * 40, 0), ["EVAL: unsent"]),
        (
            lambda client: client.pipeline().incr("text").sadd("s", 1).execute(),
            ["INCRBY: rejected", "SADD: landed"],
        ),
        (
            lambda client: client.pipeline().incr("n").execute_command("RPUSH").execute(),
            ["INCRBY: rejected", "RPUSH: rejected"],
        ),
    ],
)
def test_endings(queue, use, expected):
    queue.relay.open()
    queue.direct.set("text", "words")
    listed = cutting.fates(queue.job(use), queue.is_async)
    assert sorted(each.replace(f" 127.0.0.1:{queue.relay.port}", "") for each in listed) == expected


def test_reads_caches_and_locks_are_no_writes(queue):
    async def use(client):
        async with entered(client.lock("lock")):
            await done(client.set("mutex", "me", nx=True, px=9000))
            await done(client.setex("cache", 60, "x"))
            await done(client.pipeline().get("cache").hgetall("h").zrange("z", 0, 1).execute())
            await done(client.delete("mutex"))
        await done(client.set("finished", 1, ex=60))

    queue.relay.open()
    assert endings(queue.job(use, health_check_interval=1), queue.is_async) == []
    assert queue.direct.get("finished")


def test_a_healthy_batch(queue):
    async def use(client):
        push = client.register_script(f"{PUSH} -- {id(client)}")
        assert await done(push(["orders"], [b"\r\n*1\r\n" * 9000])) == 1
        pipe = client.pipeline()
        for _ in range(300):
            pipe.rpush("orders", "same")
        assert (await done(pipe.execute()))[-1] == 301
        assert await done(client.lpop("empty")) is None

    queue.relay.open()
    cutting.check_healthy(queue.job(use, health_check_interval=1), queue.is_async)


def test_a_transaction_that_lost_a_race_may_be_tried_again(queue):
    async def use(client):
        for is_first in (True, False):
            with contextlib.suppress(redis.WatchError):
                async with entered(client.pipeline()) as pipe:
                    await done(pipe.watch("stock"))
                    if is_first:
                        queue.direct.setex("stock", 60, 1)
                    pipe.multi()
                    await done(pipe.rpush("orders", "order-1").execute())

    queue.relay.open()
    assert endings(queue.job(use), queue.is_async) == ["rejected", "landed"]


def test_the_ledger_on_the_same_server_is_not_seen(queue, server):
    queue.direct.config_set("appendonly", "yes")
    trueact.configure(ledger=server.url)
    send = queue.job(command)
    cutting.check_cell(queue, send, queue.is_async, cutting.returns_text, "rejected", "bare")
    queue.direct.config_set("appendonly", "no")


def test_a_cluster_s_retries_are_held_back(flavour, cluster):
    async def send():
        package = redis.asyncio if flavour.is_async else redis
        async with entered(package.RedisCluster("127.0.0.1", cluster.port)) as client:
            await done(command(client))

    with redis.from_url(cluster.url) as direct:
        direct.flushall()
        with trueact.chaos.inject("lost_reply"):
            assert once(send, flavour.is_async).in_doubt
        assert direct.llen("orders") == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_beside_opentelemetry(server, is_first):
    cutting.in_a_new_process(f"""
        import redis, trueact
        from opentelemetry.instrumentation.redis import RedisInstrumentor
        client = redis.from_url("{server.url}")
        client.set("text", "words")
        if {is_first}:
            RedisInstrumentor().instrument()

        @trueact.verified
        def count():
            try:
                client.incr("text")
            except redis.RedisError:
                return "Sorry"

        if not {is_first}:
            RedisInstrumentor().instrument()
        for then in (RedisInstrumentor().uninstrument, client.close):
            with trueact.run() as run:
                count()
            assert run.outcome != "success"
            then()
    """)
