"""A live spec's history is in the ledger. Effects are the lines of the shop's own file."""

import asyncio
import multiprocessing
import os
import sqlite3
import threading
import time
from pathlib import Path

import pytest

import trueact
from tests.support.command import printed
from tests.support.recordings import save_rules
from trueact import Key, LedgerError, Policy
from trueact._agents import options
from trueact._agents.dispatch import dispatch, dispatch_async
from trueact._engine.paused import mark_id_of
from trueact._engine.requests import Request
from trueact._ledger import expiry
from trueact._ledger.pauses_and_reviews import PausedRun
from trueact._ledger.sqlite import SQLiteLedger
from trueact._ledger.tally import TALLIED, Tally
from trueact._ledger.urls import current_ledger
from trueact._spec import tallies

ONCE = {"tool": "refund", "at_most": 1}
LOOK_FIRST = {"tool": "refund", "requires": "look", "same": "order"}
IF_OPEN = {
    "kind": "argument",
    "tool": "refund",
    "result_of": "look",
    "field": "state",
    "one_of": "open",
}
EDGE = {"kind": "forbidden_edge", "from": "ship", "to": "refund"}
forking = multiprocessing.get_context("fork")
pytestmark = pytest.mark.usefixtures("in_scratch")


def enforce(*rules, **policies):
    usual = {"kind": "transition", "text": "Our rule."}
    path = save_rules(
        Path("spec.toml"), *({"id": f"r{n}"} | usual | r for n, r in enumerate(rules))
    )
    # As `instrument` does, without importing any framework.
    options.set_instrumented(options.Options(policies, spec=options.to_spec(path)))


def effects():
    return Path("shop").read_text().splitlines() if Path("shop").exists() else []


def use(tool, order="a", run=None, id=None, then=lambda: "ok", where=None, **more):
    """The error that the model reads, if any. `then` follows the effect, and gives the result."""

    def invoke(arguments):
        with Path("shop").open("a") as shop:
            shop.write(f"{tool} {order}\n")
        return then()

    request = Request(tool, {"order": order, **more}, id or os.urandom(4).hex())
    with trueact.run(run, **({"conversation": "c"} if where is None else where)):
        return dispatch(request, invoke).error


def elsewhere(*jobs):
    """Each in a process of its own, all at once."""
    workers = [forking.Process(target=job) for job in jobs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    return [worker.exitcode for worker in workers]


def stored():
    return list(current_ledger().entries("", [TALLIED]))


def break_ledger(monkeypatch):
    def down(*_, **__):
        raise LedgerError("The ledger is down.")

    monkeypatch.setattr(SQLiteLedger, "read", down)


@pytest.mark.parametrize(
    ("rule", "first", "is_sent"),
    [
        (ONCE, "refund", False),
        ({"tool": "ship", "excludes": "refund"}, "ship", False),
        ({"tool": "refund", "not_after": "ship", "same": "order"}, "ship", False),
        (EDGE, "ship", False),
        (LOOK_FIRST, "look", True),
        (IF_OPEN, "look", True),
    ],
)
def test_another_process_knows_the_earlier_call(rule, first, is_sent):
    enforce(rule)
    assert elsewhere(lambda: use(first, then=lambda: {"state": "open"})) == [0]
    assert (use("refund") is None) == is_sent
    assert len(effects()) == 1 + is_sent


@pytest.mark.parametrize("policies", [{}, {"refund": Policy()}], ids=["bare", "protected"])
def test_workers_that_race_cannot_all_pass(monkeypatch, policies):
    enforce({**ONCE, "at_most": 2}, {**ONCE, "same": "order"}, **policies)
    barrier, add = forking.Barrier(4), tallies.Tallies._add

    def after_all_have_looked(*arguments):
        monkeypatch.setattr(tallies.Tallies, "_add", add)
        barrier.wait(60)
        add(*arguments)

    monkeypatch.setattr(tallies.Tallies, "_add", after_all_have_looked)
    assert elsewhere(*(lambda order=order: use("refund", order) for order in "aabc")) == [0] * 4
    assert len(effects()) == len(set(effects())) == 2
    assert sum(len(each.latest) for each in stored()) == 4  # The losers hold nothing.


def test_a_killed_call_counts_and_is_not_sent_again():
    enforce(ONCE, {"tool": "ship", "requires": "refund"})
    assert elsewhere(lambda: use("refund", run="1", id="x", then=lambda: os._exit(9))) == [9]
    assert "Rule r0" in use("refund", run="1", id="x")
    assert "Rule r1" in use("ship")
    assert effects() == ["refund a"]


@pytest.mark.parametrize("run", ["1", "2"], ids=["resume", "next message"])
def test_a_killed_protected_call_is_finished_by_its_repeat(run):
    trueact.configure(lease=0.2)
    checked = Policy(postcondition=lambda order: f"refund {order}" in effects(), settle=0.01)
    enforce({**ONCE, "at_most": 2}, {**ONCE, "same": "order"}, refund=checked)
    assert elsewhere(lambda: use("refund", run="1", id="x", then=lambda: os._exit(9))) == [9]
    time.sleep(0.2)
    assert use("refund", run=run, id="x" if run == "1" else "y") is None
    assert "Rule r1" in use("refund", run="3")
    assert [use("refund", order) is None for order in "bc"] == [True, False]
    assert effects() == ["refund a", "refund b"]


@pytest.mark.parametrize(
    "policy", [Policy(), Policy(key=Key(scope="call")), Policy(kind="idempotent")]
)
def test_a_replay_is_not_refused_by_what_followed_it(policy):
    enforce(ONCE, {"tool": "refund", "not_after": "ship"}, refund=policy)
    assert elsewhere(lambda: (use("refund", run="1", id="x"), use("ship", run="1"))) == [0]
    assert use("refund", run="1", id="x") is None
    assert "Rule r0" in use("refund", run="2")


def test_a_call_that_is_new_by_its_key_is_a_second_one():
    enforce(ONCE, refund=Policy(key=Key(scope="call")))
    assert [use("refund", run="1") is None for _ in "12"] == [True, False]


@pytest.mark.parametrize("most", [1, 2])
def test_a_repeat_that_the_model_confirms_is_a_second_one(most):
    enforce({**ONCE, "at_most": most}, refund=Policy(), ship=Policy())

    def ask(tool, reply):
        def invoke(arguments):
            sent.append(tool)

        return dispatch(Request(tool, {"order": "a"}, reply, reply=reply), invoke).error

    sent = []
    with trueact.run(conversation="c"):
        errors = [
            ask(tool, str(n)) for n, tool in enumerate(["refund", "ship", "refund", "refund"])
        ]
    assert sent.count("refund") == most
    assert ("Rule r0" in (errors[-1] or "")) is (most == 1)
    assert "Rule r0" in use("refund", "b")


def test_the_count_of_a_paused_run_does_not_expire():
    enforce(ONCE)
    trueact.configure(retention=0.001)
    with trueact.run("1", conversation="c") as run:
        current_ledger().write(PausedRun(mark_id_of(run, "1")), durable=False)
        dispatch(Request("refund", {}), lambda _: "ok")
        time.sleep(0.01)
        expiry.sweep(current_ledger())
        assert "Rule r0" in dispatch(Request("refund", {}), pytest.fail).error


def test_tenants_and_namespaces_stay_apart():
    enforce(ONCE)
    for given in [{}, {"tenant": "t"}, {"namespace": "n"}]:
        trueact.configure(**given)
        assert [use("refund") is None for _ in "12"] == [True, False]


def test_an_edited_rule_keeps_its_count():
    enforce(ONCE)
    use("refund")
    enforce({"id": "renamed", "tool": "ref*", "at_most": 2}, {"tool": "ship", "at_most": 1})
    assert [use(tool) is None for tool in ("refund", "refund", "ship")] == [True, False, True]


def test_what_needs_no_history_leaves_the_ledger_alone():
    enforce(ONCE, LOOK_FIRST)
    use("ship")
    assert use("look", where={}) is None
    assert "Rule r1" in use("refund", where={})
    assert not Path("ledger.db").exists()


def test_any_call_ends_a_forbidden_edge():
    enforce(EDGE)
    use("look")
    assert not stored()
    assert [use(tool) for tool in ("ship", "look", "refund")] == [None] * 3


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_with_the_ledger_down(monkeypatch, mode):
    trueact.configure(mode=mode)
    enforce(ONCE, EDGE)
    break_ledger(monkeypatch)
    assert use("look") is None
    with trueact.run(conversation="c") as run:
        error = dispatch(Request("refund", {}), lambda _: "ok").error
    if mode == "observe":
        assert error is None
    else:
        assert "Nothing was sent" in error
        assert "The ledger is down." in error
        assert run.outcome != "success"


def test_a_result_that_rules_a_call_out_is_not_lost_quietly(monkeypatch):
    enforce(IF_OPEN)
    break_ledger(monkeypatch)
    assert use("look", then=lambda: {"state": "open"}) is None
    assert "withheld" in use("look", then=lambda: {"state": "shut"})


def test_an_entry_stays_small_and_keeps_its_count(monkeypatch):
    monkeypatch.setattr(tallies, "MAX_HISTORY", 2)
    enforce({**ONCE, "at_most": 4})
    assert [use("refund") is None for _ in range(5)] == [True] * 4 + [False]
    assert [len(each.latest) for each in stored()] == [2]


def test_it_is_unlisted_holds_no_value_and_expires():
    enforce({**ONCE, "same": "order"})
    use("refund", "order-7319", password="hunter2")
    [tally] = stored()
    with sqlite3.connect("ledger.db") as database:
        assert not [x for x in database.iterdump() if "order-7319" in x or "hunter2" in x]
    database.close()
    assert tally.id[:8] not in str(printed("calls", "list", "--state", "all"))
    trueact.configure(retention=0.001)
    use("refund", "b")
    time.sleep(0.01)
    expiry.sweep(current_ledger())
    assert [each.id for each in stored()] == [tally.id]


def test_a_slow_ledger_blocks_no_loop_and_a_cancelled_wait_does_not_count(monkeypatch):
    enforce(ONCE)
    waiting, go_on, write = threading.Event(), threading.Event(), SQLiteLedger.write

    def slowly(ledger, entry, *rest, **more):
        if isinstance(entry, Tally):
            waiting.set()
            assert go_on.wait(20)
        return write(ledger, entry, *rest, **more)

    async def main():
        with trueact.run(conversation="c"):
            task = asyncio.create_task(dispatch_async(Request("refund", {}), pytest.fail))
            await asyncio.to_thread(waiting.wait, 20)
            task.cancel()
            go_on.set()
            await asyncio.wait([task])
            assert task.cancelled()

    monkeypatch.setattr(SQLiteLedger, "write", slowly)
    asyncio.run(main())
    assert use("refund") is None
