"""One caller is never taken for another."""

import asyncio
import contextlib
import multiprocessing.pool
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Annotated

import pytest

import trueact
from tests.support.bank import Bank
from tests.support.python import python
from trueact import ConfigError, InDoubt, Repeated, ResultLost, current, verified
from trueact._engine.context import in_scope

Injected = Annotated[dict, type("InjectedToolArg", (), {"__module__": "langchain_core.tools"})()]


def on_a_thread(function, *arguments):
    ends = []

    def work():
        try:
            ends.append(function(*arguments))
        except Exception as error:
            ends.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join(30)
    return ends[0]


@verified(key="order")
def voucher(order):
    return os.urandom(8).hex()


class TestThreads:
    @pytest.mark.parametrize("how", ["submit", "map", "loop", "apply", "starmap"])
    def test_a_pool_takes_the_run_at_each_submit(self, flavour, how):
        charge = Bank().tool(flavour, key="order")

        async def on_loop():
            return await asyncio.get_running_loop().run_in_executor(pool, charge, "a")

        with trueact.run(tenant="starter"):
            pool, older = ThreadPoolExecutor(1), multiprocessing.pool.ThreadPool(1)
            pool.submit(int).result()
            send = {
                "submit": lambda: pool.submit(charge, "a").result(),
                "map": lambda: next(pool.map(charge, "a")),
                "loop": lambda: asyncio.run(on_loop()),
                "apply": lambda: older.apply(charge, ("a",)),
                "starmap": lambda: older.starmap(charge, [("a",)])[0],
            }[how]
            for tenant, receipt in (("acme", 1), ("globex", 2), ("acme", 1)):
                with trueact.run(tenant=tenant) as run:
                    assert (send(), len(run.calls)) == (f"receipt-{receipt}", 1)
        pool.shutdown(), older.terminate()

    def test_a_pools_job_is_a_step_and_has_the_key(self, run):
        bank, errors = Bank(), [ConnectionError()]
        charge = verified(name="charge")(lambda order: bank.charge(order))

        @verified(kind="idempotent")
        def checkout():
            with ThreadPoolExecutor() as pool:
                list(pool.map(charge, "aab"))
                assert pool.submit(current).result().key == current().key
            if errors:
                raise errors.pop()

        checkout()
        assert len(bank.charges) == 3

    def test_a_pools_callback_is_not_in_the_run_that_started_its_thread(self, flavour):
        charge, results = Bank().tool(flavour), queue.Queue()

        def request():
            gate = threading.Event()
            pool.submit(gate.wait).add_done_callback(lambda _: results.put(charge("a")))
            gate.set()
            return results.get(timeout=30)

        with ThreadPoolExecutor(1) as pool, trueact.run(tenant="acme"):
            first = request()
            with trueact.run(tenant="globex"):
                assert request() != first

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    @pytest.mark.parametrize("kind", ["executor", "pool"])
    def test_a_pool_of_processes_takes_the_run_too(self, kind):
        fork, results = multiprocessing.get_context("fork"), []
        with contextlib.ExitStack() as stack:
            with trueact.run(tenant="starter"):
                make = (
                    fork.Pool if kind == "pool" else partial(ProcessPoolExecutor, mp_context=fork)
                )
                pool = stack.enter_context(make(1))
                next(iter(pool.map(voucher, "a")))
            for tenant in ("acme", "globex", "acme"):
                with trueact.run(tenant=tenant):
                    results += pool.map(voucher, "a")
        assert results[0] == results[2] != results[1]

    def test_a_plain_thread_shares_no_result_while_another_run_is_open(self, flavour):
        charge, jobs, results = Bank().tool(flavour), queue.Queue(), queue.Queue()

        def serve():
            for _ in range(2):
                try:
                    results.put(charge(jobs.get(timeout=30)))
                except Repeated as repeated:
                    results.put(repeated.result)

        with trueact.run(tenant="acme"):
            threading.Thread(target=serve).start()
            jobs.put("a")
            assert results.get(timeout=30) == "receipt-1"
            with trueact.run(tenant="globex"):
                jobs.put("a")
                assert results.get(timeout=30) is None

    def test_a_plain_thread_has_the_run_and_only_its_own_results(self, flavour):
        bank = Bank()
        charge = bank.tool(flavour)
        with trueact.run(tenant="acme") as run:
            assert on_a_thread(lambda: [charge("a"), charge("a")]) == ["receipt-1"] * 2
            other = on_a_thread(charge, "a")
            assert (type(other), other.result) == (Repeated, None)
            assert "copy_context" in other.__notes__[0]
            assert charge("a") == "receipt-1"
        assert (len(run.calls), len(bank.charges)) == (4, 1)

    def test_and_only_until_that_run_ends(self, flavour):
        charge, jobs, results = Bank().tool(flavour), queue.Queue(), queue.Queue()
        with trueact.run(tenant="acme") as run:
            worker = threading.Thread(target=lambda: results.put(charge(jobs.get(timeout=30))))
            worker.start()
            charge("a")
        jobs.put("a")
        assert (results.get(timeout=30), len(run.calls)) == ("receipt-2", 1)

    def test_an_older_thread_that_serves_two_tenants_shares_no_result(self, flavour):
        charge, jobs, results = Bank().tool(flavour, key="order"), queue.Queue(), queue.Queue()

        def serve():
            for _ in range(2):
                results.put(on_a_thread(charge, jobs.get(timeout=30)))

        threading.Thread(target=serve).start()
        for tenant in ("acme", "globex"):
            with trueact.run(tenant=tenant):
                jobs.put("a")
                last = results.get(timeout=30)
        assert (type(last), last.result) == (Repeated, None)


class TestInjectedContext:
    def credit(self, bank, **options):
        @verified(**options)
        def credit(cents: int, deps: Injected) -> str:
            return bank.charge(str(deps))

        return credit

    def test_another_user_makes_another_call(self):
        bank = Bank()
        credit = self.credit(bank)
        for users in ("abc", "cba"):
            with trueact.run("job"):
                results = {user: credit(5, {"user_id": user}) for user in users}
        assert results == {"a": "receipt-1", "b": "receipt-2", "c": "receipt-3"}

    def test_what_changes_by_the_way_does_not(self, run):
        credit = self.credit(Bank())
        contexts = [{"user": "a", "mood": "calm"}, {"user": "a", "mood": "cross", "email": "a@b.c"}]
        assert [credit(5, each) for each in contexts] == ["receipt-1"] * 2

    def test_another_scope_is_new_only_if_its_context_differs(self):
        bank = Bank()
        credit = self.credit(bank)
        for attempt in range(2):
            with trueact.run("job"):
                for number, shop in enumerate(["eu", "us"]):
                    with in_scope(attempt, number):
                        assert credit(5, {"shop": shop}) == f"receipt-{number + 1}"
                with in_scope("third"), pytest.raises(Repeated, match="another agent"):
                    credit(5, {"shop": "us"})

    def test_another_id_in_it_is_not_replayed(self, run):
        credit = self.credit(Bank())
        credit(5, {"order_id": "a"})
        with pytest.raises(Repeated, match="an id in its context"):
            credit(5, {"order_id": "b"})

    def test_one_users_doubt_does_not_hold_another(self):
        credit = self.credit(Bank("lost_reply"))
        for _ in range(2):
            with trueact.run(), pytest.raises(InDoubt):
                credit(5, {"user": "ann"})
        with trueact.run():
            assert credit(5, {"user": "bob"}) == "receipt-2"

    @pytest.mark.parametrize("conversation", ["first", "second"])
    def test_a_business_key_needs_a_tenant(self, conversation):
        credit = self.credit(Bank(), key="cents")
        with trueact.run(conversation="first"):
            credit(5, {"user": "ann"})
        with trueact.run(conversation=conversation), pytest.raises(ConfigError) as raised:
            credit(5, {"user": "bob"})
        assert "tenant=" in raised.value.__notes__[0]

    def test_is_not_stored(self, run, tmp_path):
        @verified
        def credit(deps: Injected) -> None: ...

        credit({"user": "ann@example.com", "contacts": {"ann@example.com": "Ann"}})
        stored = b"".join(each.read_bytes() for each in tmp_path.glob("ledger.db*"))
        assert (b"credit" in stored, b"ann@" in stored) == (True, False)


class TestADefaultTenant:
    def refund(self, bank):
        @verified(key="order")
        def refund(order: str) -> dict:
            return {"receipt": bank.charge(order)}

        return refund

    def test_gives_stored_results_everywhere_and_finds_older_calls(self):
        bank = Bank()
        refund = self.refund(bank)
        with trueact.run():
            refund("a")
        with trueact.run(), pytest.raises(ResultLost) as withheld:
            refund("a")
        assert "configure(tenant=" in withheld.value.__notes__[0]
        trueact.configure(tenant="us")
        refund("b")
        with trueact.run():
            assert [refund(order)["receipt"] for order in "ab"] == ["receipt-1", "receipt-2"]
        with trueact.run(tenant="other"):
            assert refund("a") == {"receipt": "receipt-3"}

    def test_may_come_from_the_environment(self, monkeypatch):
        monkeypatch.setenv("TRUEACT_TENANT", "us")
        self.refund(Bank())("a")
        assert [each.tenant for each in trueact.calls.find("all")] == ["us"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("access_token", ["ann's", "bob's"]),
        ("task_id", ["T1", "T2"]),
        ("shop", [1, 2]),
        ("config", [{"account_id": "ann"}, {"account_id": "bob"}]),
        ("headers", [{"Authorization": "ann's"}, {"Authorization": "bob's"}]),
    ],
)
def test_short_lived_objects_for_different_targets_share_no_record(run, name, values):
    class Client:
        def __init__(self, value):
            setattr(self, name, value)

        @verified
        def close(self): ...

    Client(values[0]).close()
    with pytest.raises(ConfigError, match="trueact_id"):
        Client(values[1]).close()


WORKER = """
import os, sys, types, trueact

class Shop:
    def __init__(self, **account):
        self.session_id, self.sent, self.cache = os.urandom(4).hex(), os.getpid(), {}
        vars(self).update(account)

    @trueact.verified(key="order")
    def refund(self, order):
        return sys.argv[1]

client = types.SimpleNamespace(api_key=sys.argv[1])
for order, shop in ("a", Shop(shop=sys.argv[1])), ("b", Shop(client=client)):
    try:
        print(shop.refund(order))
    except trueact.ConfigError:
        print("refused")
"""


def test_objects_for_different_accounts_share_no_record_across_processes():
    # The first has a hash seed of its own.
    said = [subprocess.check_output([sys.executable, "-c", WORKER, "europe"], text=True).split()]
    said += [python("-c", WORKER, account).stdout.split() for account in ("america", "europe")]
    assert said == [["europe"] * 2, ["refused"] * 2, ["europe"] * 2]
