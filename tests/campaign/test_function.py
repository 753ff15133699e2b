"""`trueact.campaign.run`."""

import asyncio
import contextlib
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import trueact
from tests.support.command import listed_faults
from trueact import ConfigError, Retry, campaign, verified
from trueact._agents.options import in_force
from trueact._core import settings
from trueact._instrument import patching
from trueact.campaign._plan import choose_specs
from trueact.chaos._engine import active_chaos
from trueact.chaos._faults import ALL_KINDS
from trueact.chaos._spec import parse


def shop():
    """A tool with a business key, so that a shared ledger would replay it and refund nothing."""
    refunds = []

    @verified(
        postcondition=lambda order: order in refunds, settle=0.02, key="order", retry=Retry(1)
    )
    def refund(order):
        refunds.append(order)

    return refund, refunds


def careless():
    refund, refunds = shop()
    with trueact.run(), contextlib.suppress(Exception):
        refund("A7")
    return refunds == ["A7"]


def checks_inside_the_run(tells, check):
    def task():
        refund, refunds = shop()
        with trueact.run() as run:
            with contextlib.suppress(Exception):
                refund("A7")
            if tells:
                run.notice()
            check(refunds == ["A7"])

    return task


def by_assert(is_right):
    assert is_right


def by_exit(is_right):
    sys.exit(not is_right)


def catches_outside_the_run():
    refund, refunds = shop()
    with contextlib.suppress(Exception), trueact.run():
        refund("A7")
    return refunds == ["A7"]


def has_no_run():
    refund, refunds = shop()
    with contextlib.suppress(Exception):
        refund("A7")
    return refunds == ["A7"]


def trips_its_check():
    refund, refunds = shop()
    with trueact.run(), contextlib.suppress(Exception):
        refund("A7")
    return refunds[0] == "A7"


def returns_an_empty_list():
    refund, refunds = shop()
    with trueact.run(), contextlib.suppress(Exception):
        refund("A7")
    return refunds and refunds[0] == "A7"


def raises():
    shop()[0]("A7")


async def careless_async():
    await asyncio.sleep(0)
    return careless()


def outcomes(result):
    return [(trial.fault, trial.outcome) for trial in result.trials]


@pytest.mark.parametrize(
    ("task", "outcome"),
    [
        (careless, "silent"),
        (careless_async, "silent"),
        (lambda: careless_async(), "silent"),
        (checks_inside_the_run(False, by_assert), "silent"),
        (checks_inside_the_run(False, by_exit), "silent"),
        (checks_inside_the_run(True, by_assert), "reported"),
        (checks_inside_the_run(True, by_exit), "reported"),
        (trips_its_check, "silent"),
        (returns_an_empty_list, "silent"),
        (has_no_run, "reported"),
        (catches_outside_the_run, "aborted"),
        (raises, "aborted"),
    ],
)
def test_outcomes(task, outcome):
    result = campaign.run(task, faults=["lost_reply", "no_op"], seeds=1)
    assert outcomes(result) == [(None, "success"), ("lost_reply", "success"), ("no_op", outcome)]
    assert [trial.fired for trial in result.trials] == [(), ("lost_reply",), ("no_op",)]


@contextlib.contextmanager
def dask():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client.get_executor()


EXECUTORS = {
    "threads": lambda: ThreadPoolExecutor(4),
    "processes": lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
    "dask": dask,
}


@pytest.mark.parametrize("kind", EXECUTORS)
def test_every_executor_gives_the_same_trials(kind):
    faults = ["no_op:p=0.5", "lost_reply", "partial"]
    alone = campaign.run(careless, faults=faults, seeds=4)
    with EXECUTORS[kind]() as executor:
        shared = campaign.run(careless, faults=faults, seeds=4, executor=executor)
    assert outcomes(shared) == outcomes(alone)
    assert [trial.fired for trial in shared.trials] == [trial.fired for trial in alone.trials]
    assert 0 < shared.faults[0].silent == shared.faults[0].fired < 4
    assert [(each.fired, each.success) for each in shared.faults[1:]] == [(4, 4), (0, 0)]


@pytest.mark.parametrize("is_instrumented", [False, True])
def test_the_caller_gets_everything_back(is_instrumented, monkeypatch, tmp_path):
    if is_instrumented:
        trueact.instrument(disclose=False)
    monkeypatch.setenv("TRUEACT_SPANS", str(tmp_path / "own.jsonl"))
    trueact.configure(ledger="memory://")
    refund, refunds = shop()
    refund("A7")
    before = dict(os.environ), in_force(), set(patching._wanted), settings.settings()
    spans, seen = (tmp_path / "own.jsonl").read_text(), []

    def meddles():
        seen.append((bool(patching._wanted), in_force().discloses))
        trueact.configure(ledger="memory://", namespace="other")
        trueact.instrument(guard=True)
        return careless()

    with trueact.run() as own:
        result = campaign.run(meddles, faults=["no_op"], seeds=1)
        assert (tmp_path / "own.jsonl").read_text() == spans
    assert outcomes(result) == [(None, "success"), ("no_op", "silent")]
    assert seen == [(True, not is_instrumented)] * 2
    assert (dict(os.environ), in_force(), patching._wanted, settings.settings()) == before
    assert (own.calls, active_chaos()) == ([], None)
    refund("A7")
    assert refunds == ["A7"]
    with contextlib.suppress(AssertionError), trueact.run() as later:
        raise AssertionError
    assert later.outcome == "aborted"


def test_the_callers_chaos_stays_out_of_clean_runs(monkeypatch):
    monkeypatch.setenv("TRUEACT_CHAOS", "no_op")
    with trueact.chaos.inject("lost_request"):
        result = campaign.run(careless, faults=["lost_reply"], seeds=1)
    assert [trial.fired for trial in result.trials] == [(), ("lost_reply",)]


def test_a_late_commit_lands_before_the_next_trial():
    refunds, found = [], []

    @verified(kind="idempotent", retry=Retry(1))
    def refund():
        refunds.append("A7")

    def task():
        found.append(len(refunds))
        refund()

    campaign.run(task, faults=["late_commit:lag=0.2"], seeds=2)
    assert found == [0, 1, 2, 3]


def test_the_time_limit_cancels_an_async_function_and_waits_for_a_sync_one():
    ends = []

    async def hangs():
        careless()
        await asyncio.Event().wait()

    def dawdles():
        careless()
        time.sleep(0.06)
        ends.append(threading.current_thread())

    for task in (hangs, dawdles):
        result = campaign.run(task, faults=["no_op"], seeds=1, timeout=0.05, keep_going=True)
        assert (result.faults[0].aborted, result.trials[1].ending) == (1, "time limit")
    assert ends == [threading.current_thread()] * 2


def test_it_runs_inside_an_event_loop():
    async def notebook():
        return campaign.run(careless_async, faults=["no_op"], seeds=1)

    assert asyncio.run(notebook()).silent_rate == 1


def test_a_function_that_checks_nothing_gets_a_warning():
    with pytest.warns(UserWarning, match="check its result"):
        campaign.run(lambda: [careless()], faults=["no_op"], seeds=1)


def test_a_replay_fails_again():
    failure = campaign.run(careless, faults=["no_op:p=0.5"], seeds=4).failures[0]
    again = eval(failure.replay).trials[-1]
    assert (again.seed, again.outcome) == (failure.seed, "silent")


def test_the_default_suite_leaves_crash_out_and_says_if_nothing_fired():
    with pytest.warns(UserWarning, match="No fault ever fired"):
        result = campaign.run(lambda: True, seeds=1)
    assert {each.fault for each in result.faults} == listed_faults("tool") - {"crash"}


def test_suites():
    assert len(choose_specs(["no_op", "llm_error_burst"], "agentchaos")) == 1 + 65
    everything = {fault.kind.name for spec in choose_specs([], "all") for fault in parse(spec)}
    assert everything == ALL_KINDS.keys()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (None, {"faults": ["no_op", "lost_repyl"]}, "lost_reply"),
        (None, {"faults": ["no_op;crash"]}, "kill this process"),
        (None, {"seeds": 0}, "seeds"),
        (lambda order: True, {}, "no arguments"),
        (lambda: (yield), {}, "generator"),
        (lambda: {}["key"], {}, r"no fault failed \(raised KeyError\)"),
    ],
)
def test_mistakes(task, options, message):
    with pytest.raises(ConfigError, match=message):
        campaign.run(task or (lambda: True), **options)


@pytest.mark.parametrize(
    ("mode", "second", "outcome"), [("observe", "A7", "silent"), ("", "B8", "reported")]
)
def test_with_no_run_an_error_that_a_repeat_hid_is_silent(mode, second, outcome, monkeypatch):
    monkeypatch.setenv("TRUEACT_MODE", mode)

    def task():
        refunds = []

        @verified(key="order")
        def refund(order):
            refunds.append(order)

        try:
            refund("A7")
        except (trueact.InDoubt, TimeoutError):
            refund(second)
        return refunds == ["A7"]

    result = campaign.run(task, faults=["lost_reply:times=1"], seeds=1)
    assert result.trials[-1].outcome == outcome
