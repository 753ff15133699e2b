"""What the ledgers on a server have in common: a network between, and a server that can fail."""

import multiprocessing
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import redis
import trustme

import trueact
from tests.ledger import shop
from tests.ledger.stores import on, proxied, sql
from tests.support import servers
from tests.support.bank import Bank, stored
from tests.support.flavours import eventually, in_background
from trueact import ConfigError, LedgerError
from trueact._ledger.damage import Damaged
from trueact._ledger.record import UNRESOLVED, Record, State
from trueact._ledger.urls import current_ledger, open_ledger

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

every_setup = on("postgres", "pgbouncer", "valkey", "cluster")
each_store = on("postgres", "valkey")


@pytest.fixture
def configured(url, monkeypatch):
    monkeypatch.setenv("TRUEACT_LEDGER", url)


@pytest.fixture
def proxy(url):
    with proxied(url) as started:
        trueact.configure(ledger=started.url)
        stored()
        yield started


@pytest.fixture(scope="module", params=["postgres", "valkey"])
def own_server(request):
    with getattr(servers, request.param)() as server:
        yield server


@pytest.fixture
def server(own_server, monkeypatch, request):
    """One that the test may stall or kill."""
    monkeypatch.setenv("TRUEACT_LEDGER", own_server.url)
    trueact.configure(namespace=request.node.name)
    yield own_server
    if own_server.process.poll() is not None:
        own_server.start()


@every_setup
@pytest.mark.usefixtures("configured")
class TestOverlap:
    def test_two_calls_with_default_settings(self, flavour, run, monkeypatch):
        bank, sending, waiting = Bank(), threading.Event(), threading.Event()

        @flavour.verified()
        def charge(order: str) -> str:
            sending.set()
            assert waiting.wait(60)
            return bank.charge(order)

        first = in_background(charge, "a")
        assert sending.wait(60)
        read = current_ledger().read

        def note_a_look(call_id):
            reply = read(call_id)
            if reply.record:
                waiting.set()
            return reply

        monkeypatch.setattr(current_ledger(), "read", note_a_look)
        assert [charge("a"), first.result()] == ["receipt-1"] * 2
        assert len(bank.charges) == 1

    def test_processes_that_also_create_the_ledger(self, workers):
        callers = [
            workers.start(shop.at_once, 8, tool="unchecked", is_async=n % 2 == 1, lease=60)
            for n in range(8)
        ]
        answers = [each.answer() for each in callers]
        (effect,) = shop.entries("effects")
        assert answers == [effect["receipt"]] * 8

    def test_a_killed_owners_call_is_verified(self, workers):
        killed = workers.start(shop.call, plan={"after a": "die"})
        killed.dies()
        assert shop.call(is_async=True) == killed.receipt
        assert shop.effects() == ["a"]

    def test_a_parent_and_its_forked_children_work_side_by_side(self, ledger):
        def count(call_id):
            for expected in range(100):
                found = ledger.read(call_id).record or Record(id=call_id, tool="t")
                assert (found.id, found.repairs) == (call_id, expected)
                assert ledger.write(replace(found, repairs=expected + 1), durable=False).stored
            ledger.close()

        ledger.read("connected")
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=count, args=(name,), daemon=True) for name in "abc"]
        for child in children:
            child.start()
        count("parent")
        for child in children:
            child.join(60)
        assert [child.exitcode for child in children] == [0] * 3

    def test_more_threads_than_connections(self, ledger):
        ledger.read("connected")
        together = threading.Barrier(120)

        def claim(n):
            together.wait()
            mine = Record(id=str(n), tool="t", adoption_hold="same")
            return ledger.write(mine, durable=False, unless_held=["same"]).stored

        with ThreadPoolExecutor(120) as pool:
            assert sum(pool.map(claim, range(120))) == 1


@on("postgres", "pgbouncer", "valkey")
@pytest.mark.usefixtures("run")
class TestOnTheWire:
    def test_each_operation_is_one_round_trip(self, proxy):
        ledger, mine = (
            current_ledger(),
            Record(id="a", tool="t", adoption_hold="same", conversation_hash="chat"),
        )
        proxy.requests.clear()
        assert ledger.write(mine, durable=True, unless_held=["same", "switch"]).stored
        found = ledger.read("a").record
        assert ledger.recent("chat", 1).records == [found]
        assert list(ledger.scan("", [State.RUNNING])) == [found]
        assert ledger.expired(10) == []
        _, (version,) = ledger.renew([found])
        assert ledger.delete(replace(found, version=version))
        assert len(proxy.requests) == 7

    def test_closing_spares_an_exchange_that_is_under_way(self, proxy):
        ledger, proxy.delay = current_ledger(), 0.2
        proxy.requests.clear()
        reading = in_background(ledger.read, "a")
        eventually(lambda: proxy.requests)
        ledger.close()
        assert reading.result().record is None
        assert len(proxy.requests) == 1

    def test_a_forked_child_neither_uses_nor_closes_its_parents_connection(self, proxy):
        def use_and_close():
            stored()
            current_ledger().close()

        child = multiprocessing.get_context("fork").Process(target=use_and_close, daemon=True)
        child.start()
        child.join(60)
        assert (child.exitcode, proxy.connections) == (0, 2)
        stored()
        assert proxy.connections == 2

    def test_a_first_call_takes_two(self, proxy, flavour, monkeypatch):
        monkeypatch.setattr("trueact._ledger.expiry.sweep_all", lambda *_: None)
        trueact.configure(lease=600)
        proxy.requests.clear()
        assert Bank().checked_tool(flavour)("a") == "receipt-1"
        assert len(proxy.requests) == 2

    @pytest.mark.parametrize("times", [1, 2])
    @pytest.mark.parametrize("marker", [b",1,0,", b"applied"], ids=["claim", "end"])
    def test_a_lost_reply(self, proxy, flavour, marker, times):
        proxy.lose = lambda request: marker in request and proxy.lost < times
        bank = Bank()
        charge = bank.tool(flavour)
        assert [charge("a"), charge("a")] == ["receipt-1"] * 2
        eventually(lambda: proxy.lost == times)
        assert len(bank.requests) == len(stored(State.APPLIED)) == 1

    def test_nothing_is_sent_on_a_claim_that_was_never_acknowledged(self, proxy, flavour):
        proxy.lose = lambda request: b",1,0," in request
        bank = Bank()
        charge = bank.tool(flavour)
        with pytest.raises(LedgerError, match="was not sent"):
            charge("a")
        assert bank.requests == []
        proxy.lose = lambda request: False
        assert charge("a") == "receipt-1"
        assert stored(*UNRESOLVED) == []


@pytest.mark.usefixtures("run")
class TestOutage:
    def test_a_dead_server_stops_the_call_and_a_restart_keeps_the_claims(self, server, flavour):
        trueact.configure(lease=0.5)
        bank = Bank("lost_reply")
        with pytest.raises(trueact.InDoubt):
            bank.tool(flavour)("a")
        server.kill()
        with pytest.raises(LedgerError, match="was not sent"):
            bank.tool(flavour)("b")
        server.start()
        assert bank.checked_tool(flavour)("a") == "receipt-1"
        assert len(bank.requests) == 1

    def test_a_crash_during_the_call_does_not_cost_the_result(self, server, flavour):
        bank = Bank()

        @flavour.verified()
        def charge(order: str) -> str:
            server.kill()
            return bank.charge(order)

        assert charge("a") == "receipt-1"
        server.start()
        assert charge("a") == "receipt-1"
        assert len(bank.charges) == 1

    def test_connections_from_before_a_restart_cause_no_error(self, server):
        current_ledger().read("a")
        server.kill()
        server.start()
        assert current_ledger().read("a").record is None

    @pytest.mark.parametrize("is_connected", [True, False])
    def test_a_stalled_server_is_an_error(self, server, monkeypatch, is_connected):
        monkeypatch.setattr("trueact._ledger.pool.TIMEOUT", 1.0)
        ledger = current_ledger()
        if is_connected:
            ledger.read("a")
        with server.stalled(), pytest.raises(LedgerError, match=r"(?i)timeout|silent"):
            ledger.write(Record(id="stalled", tool="t", result="x" * 2**23), durable=True)
        assert ledger.read("a").record is None  # And not the reply that came too late.


@each_store
@pytest.mark.usefixtures("configured", "run")
class TestFormat:
    def change(self, url, statement, *command):
        if url.startswith("postgres"):
            return sql(url, statement)
        with redis.from_url(url) as client:
            return client.execute_command(*command)

    def test_a_newer_one_is_refused_untouched(self, url, flavour, monkeypatch):
        monkeypatch.setattr("trueact._ledger.expiry.sweep_all", lambda *_: None)
        bank = Bank()
        bank.tool(flavour)("a")
        current_ledger().close()
        self.change(
            url, "UPDATE trueact.format SET version = 3", "HSET", "{trueact}:calls", "format", 3
        )
        dump = ("SELECT * FROM trueact.calls, trueact.format", "HGETALL", "{trueact}:calls")
        before = self.change(url, *dump)
        with pytest.raises(LedgerError, match=r"format 3.*Upgrade Trueact"):
            bank.tool(flavour)("b")
        assert (len(bank.requests), self.change(url, *dump)) == (1, before)

    def test_a_damaged_record_is_not_taken_for_a_missing_one(self, url, flavour):
        bank = Bank()
        bank.tool(flavour)("a")
        field = f"intent {stored()[0].id}"
        self.change(url, "UPDATE trueact.calls SET intent = ''", "HDEL", "{trueact}:calls", field)
        with pytest.raises(LedgerError, match="damaged"):
            bank.tool(flavour)("a")
        assert len(bank.charges) == 1

    def test_a_damaged_record_hides_no_other_and_can_be_replaced(self, url, ledger):
        for name in "abc":
            ledger.write(Record(id=name, tool="t", conversation_hash="chat"), durable=False)
        kept = [ledger.read(name).record for name in "abc"]
        cut = "UPDATE trueact.calls SET progress = '[' WHERE id = 'b'"
        self.change(url, cut, "HSET", "{trueact}:calls", "progress b", b'["\xff"')
        first, damaged, last = ledger.entries("", [State.RUNNING])
        assert (first, type(damaged), damaged.id, last) == (kept[0], Damaged, "b", kept[2])
        recent = ledger.recent("chat", 9)
        assert (recent.records, recent.damaged) == ([last, first], [damaged])
        _, answers = ledger.renew([first, replace(kept[1], version=1), last])
        assert list(map(type, answers)) == [int, Damaged, int]
        assert ledger.write(replace(kept[1], version=damaged.version), durable=False).stored
        assert len(list(ledger.scan("", [State.RUNNING]))) == 3

    def test_a_server_that_is_too_old_is_refused(self, url, monkeypatch):
        monkeypatch.setattr("trueact._ledger.postgres.MINIMUM", 99)
        monkeypatch.setattr("trueact._ledger.redis_server.MINIMUM", (99, 0))
        with pytest.raises(LedgerError, match=r"(PostgreSQL|Redis) [\d.]+, and Trueact needs 99"):
            current_ledger().read("a")

    def test_an_emptied_ledger_is_logged(self, url, flavour, caplog):
        charge = Bank().tool(flavour)
        charge("a")
        charge("b")
        assert "trueact.ledger_replaced" not in caplog.text
        self.change(url, "DROP SCHEMA trueact CASCADE", "FLUSHALL")
        charge("c")
        assert "trueact.ledger_replaced" in caplog.text


class TestPasswords:
    def shown(self, url, caplog):
        """All that a failed call could show: its errors, their chains and fields, and the log."""
        caplog.set_level("DEBUG")
        with pytest.raises((ConfigError, LedgerError)) as caught:  # noqa: PT012
            trueact.configure(ledger=url)
            assert "hunter" not in repr(current_ledger())
            with trueact.run():
                trueact.verified(lambda: pytest.fail("sent"), name="never")()
        texts, errors = [caplog.text], [caught.value]
        for error in errors:
            assert isinstance(error, trueact.TrueactError)  # A client's may hold a connection.
            texts += [repr(error), repr(vars(error)), *traceback.format_exception(error)]
            errors += filter(None, (error.__cause__, error.__context__))
        return caught.value, "\n".join(texts)

    @pytest.mark.parametrize("scheme", ["postgresql", "redis"])
    @pytest.mark.parametrize(
        "rest",
        [
            "me:a@hunter2@{address}",
            "me:hunter2/a@{address}",
            "me:12/hunter2@{address}",
            "me:hunter2?a@{address}",
            "me:hunter2#a@{address}",
            "me:hunter2\0@{address}",
            "me:hunter2",
            "me:hunter2@[{address}",
            "me:hunter2@{address}?unknown=1",
            "{address}?password=a&hunter2=b",
        ],
    )
    def test_in_a_malformed_url(self, scheme, rest, caplog):
        (port,) = servers.free_ports(1)
        error, text = self.shown(f"{scheme}://{rest.format(address=f'127.0.0.1:{port}')}", caplog)
        assert isinstance(error, ConfigError)
        assert "percent-encoded" in text
        assert "hunter" not in text

    @each_store
    def test_a_wrong_one(self, url, caplog):
        scheme, address = url.replace("postgres@", "").split("://")
        _, text = self.shown(f"{scheme}://hunter2:hunter2@{address}", caplog)
        assert "password" in text
        assert "hunter" not in text

    def test_an_encoded_one_works(self, flavour, run):
        with servers.valkey("--requirepass", "a@b/c?d#e") as server:
            trueact.configure(ledger=server.url.replace("redis://", "valkey://:a%40b%2Fc%3Fd%23e@"))
            assert Bank().tool(flavour)("a") == "receipt-1"


@pytest.mark.parametrize(
    ("module", "scheme", "extra"),
    [("psycopg", "postgres", "postgres"), ("redis", "valkey", "redis")],
)
def test_a_missing_extra_is_named(module, scheme, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"trueact._ledger.{extra}", raising=False)
    with pytest.raises(ConfigError, match=rf"needs the extra trueact\[{extra}\]"):
        trueact.configure(ledger=f"{scheme}://127.0.0.1")


@every_setup
def test_the_clock_is_the_servers(url, monkeypatch):
    with closing(open_ledger(url)) as ledger:
        before = ledger.read("a").now
        monkeypatch.setattr("time.time", lambda: 0.0)
        written = ledger.write(Record(id="a", tool="t"), durable=False).now
        assert before < written == ledger.read("a").record.updated_at <= ledger.read("a").now


@pytest.mark.parametrize("store", ["postgres", "valkey"])
def test_over_tls(store):
    authority, (port,) = trustme.CA(), servers.free_ports(1)
    with servers.workspace(unprivileged=True) as keys:
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        keys.write("server.pem", pem.bytes().decode())
        keys.write("ca.pem", authority.cert_pem.bytes().decode())
        key, ca = keys.path / "server.pem", keys.path / "ca.pem"
        key.chmod(0o600)
        if store == "postgres":
            starting = servers.postgres("ssl=on", f"ssl_cert_file={key}", f"ssl_key_file={key}")
            url = "{}?sslmode=verify-full&sslrootcert={}"
        else:
            files = ("--tls-cert-file", key, "--tls-key-file", key)
            starting = servers.valkey("--tls-port", str(port), "--tls-auth-clients", "no", *files)
            url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={{1}}"
        with starting as server, closing(open_ledger(url.format(server.url, ca))) as ledger:
            assert ledger.write(Record(id="a", tool="t", result="x" * 2**22), durable=True).stored
            assert len(ledger.read("a").record.result) == 2**22
            by_another_name = url.format(server.url, ca).replace("127.0.0.1", "localhost")
            with pytest.raises(LedgerError, match=r"(?i)host ?name"):
                open_ledger(by_another_name).read("a")
            if store == "valkey":
                with closing(open_ledger(f"{by_another_name}&ssl_cert_reqs=none")) as trusting:
                    assert trusting.read("a").record


def test_a_slow_owner_keeps_its_call_through_an_outage_longer_than_its_lease():
    effects, entered, go = [], threading.Event(), threading.Event()

    @trueact.verified(key="order", postcondition=lambda: bool(effects), settle=0)
    def charge(order: str) -> None:
        if not entered.is_set():
            entered.set()
            go.wait(60)
        effects.append(order)

    with servers.valkey() as server:
        trueact.configure(ledger=server.url, lease=6)
        owner = in_background(charge, "a")
        entered.wait(30)
        server.kill()
        time.sleep(6.1)
        server.start()
        second = in_background(charge, "a")
        time.sleep(2.5)  # Longer than the second waits before it takes absence for final.
        go.set()
        assert owner.result(60) is second.result(60) is None
    assert effects == ["a"]
