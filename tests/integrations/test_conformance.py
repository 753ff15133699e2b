"""What every integration must do, on the real framework with a scripted model.

A test's id is framework, mode, kind of tool and form. The form "bare" has no Trueact at all, and
shows that the fault is real. Forms and cases take turns among the frameworks: to give one framework
every test and case, name it alone in TRUEACT_TEST_FRAMEWORKS.
"""

import asyncio
import contextlib
import contextvars
import functools
import importlib
import itertools
import math
import os
import threading
import time
import zlib
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

import trueact
from tests.integrations.contract import Use
from tests.support.bank import Bank, Declined
from tests.support.flavours import eventually, in_background
from tests.support.telemetry import run_script
from tests.support.wording import REPEAT
from trueact import Policy, Retry

pytest_plugins = ["tests.support.telemetry"]

# CrewAI's pins need an environment of their own, so it runs only where it is named.
EVERY = sorted(
    {path.parent.name for path in Path(__file__).parent.glob("*/adapter.py")} - {"crewai"}
)
NAMES = os.environ.get("TRUEACT_TEST_FRAMEWORKS", "").replace(",", " ").split() or EVERY
AGENTS = {
    name: importlib.import_module(f"{__package__}.{name}.adapter").RealAgent for name in NAMES
}
SHAPES = {}
if "langgraph" in AGENTS:
    SHAPES = importlib.import_module(f"{__package__}.langgraph.shapes").SHAPES
HOOKED = ("instrument", "native")
AND_BARE = (*HOOKED, "bare")
CHARGE = Use("charge", {"order": "a"})
OTHER_CHARGE = Use("charge", {"order": "b"})
SHIP = Use("ship", {"order": "a"})
DOUBT = "may or may not"


@dataclass(frozen=True)
class Rig:
    framework: str
    mode: str
    tools: str  # "def" or "async_def".
    form: str  # "instrument", "native", "both" or "bare".

    def __str__(self):
        return f"{self.framework}-{self.mode}-{self.tools}-{self.form}"

    @property
    def is_bare(self):
        return self.form == "bare"

    @property
    def kind(self):
        return (AGENTS | SHAPES)[self.framework]

    def agent(self, *tools, options=None, **settings):
        if self.form in ("instrument", "both"):
            trueact.instrument(**options or {})
        native = (options or {}) if self.form in ("native", "both") else None
        return self.kind(list(tools), mode=self.mode, native=native, **settings)

    def plain(self, function):
        @functools.wraps(function)
        async def awaitable(*args, **kwargs):
            return function(*args, **kwargs)

        return awaitable if self.tools == "async_def" else function

    def verified(self, **options):
        if self.is_bare:
            return self.plain
        return lambda function: trueact.verified(**options)(self.plain(function))

    def run(self, *ids):
        return contextlib.nullcontext() if self.is_bare else trueact.run(*ids)


def usual_mode(agent):
    return "async" if "async" in agent.modes else agent.modes[0]


def rigs(forms=HOOKED, *, needs=None, every="", engine=False, agents=AGENTS, **cases):
    """Run a test once on each framework that has the ability, and once more bare if `forms` says.

    Each of `cases` is an argument of the test with its values, in a list or in a dict by id. Cases
    and hooked forms take turns, and the test's name says which begins. `every` names those of
    "mode", "tool", "form" and "case" that each framework must have all of, in some combination.
    `engine` is for what the engine decides from any framework's request, and takes one in three.
    """
    axes = [v.items() if isinstance(v, dict) else [(str(x), x) for x in v] for v in cases.values()]
    combinations = list(itertools.product(*axes))

    def decorate(test):
        found, first = [], zlib.crc32(test.__name__.encode())
        able = [name for name, agent in agents.items() if needs in (None, *agent.abilities)]
        if engine and able:
            able = able[first % min(3, len(able)) :: 3]
        for place, name in enumerate(able):
            has = [f for f in forms if agents[name].has_native_form or f not in ("native", "both")]
            hooked = [form for form in has if form != "bare"] or has
            modes = ways(agents[name], every)
            share = math.ceil(len(combinations) / (1 if "case" in every else len(able)))
            for number in range(max(len(modes), share, len(hooked) * ("form" in every))):
                form = hooked[(first + place // 2 + number) % len(hooked)]
                case = combinations[(place * share + number) % len(combinations)]
                found.append((Rig(name, *modes[number % len(modes)], form), case))
            if hooked != has:
                found.append((Rig(name, *modes[0], "bare"), combinations[0]))
        if not found:  # It is not collected, where an empty parametrisation would be a skip.
            return None
        rows = [(rig, *(value for _, value in case)) for rig, case in found]
        ids = ["-".join([str(rig), *(id for id, _ in case)]) for rig, case in found]
        return pytest.mark.parametrize(("rig", *cases), rows, ids=ids)(test)

    return decorate


def ways(agent, every):
    """Each mode with its kind of tool, the usual one first. "tool" alone needs no stream."""
    found = [(usual_mode(agent), "def")]
    for mode in agent.modes:
        if "mode" in every or ("tool" in every and "stream" not in mode):
            found.append((mode, "async_def" if "tool" in every and "async" in mode else "def"))
    return list(dict.fromkeys(found))


def charging(bank):
    def charge(order: str, amount: float = 10) -> str:
        """Charge an order."""
        return bank.charge(order)

    return charge


def shipping(warehouse):
    def ship(order: str) -> str:
        """Ship an order."""
        return warehouse.charge(order)

    return ship


def insist(rig, *tools, use=CHARGE, **settings):
    """The model asks twice. A bare tool's error may end the run, and the caller tries again."""
    with contextlib.suppress(*[Exception] * rig.is_bare):
        return rig.agent(*tools, **settings).ask("Pay.", [[use], [use], "Done."])
    return rig.agent(*tools, **settings).ask("Pay.", [[use], "Done."])


def run_spans(telemetry):
    return [s for s in telemetry.spans("invoke_agent") if "trueact.run.id" in s.attributes]


def values(spans, attribute):
    return [span.attributes.get(attribute) for span in spans]


def outcomes(spans):
    return values(spans, "trueact.outcome")


# Ran twice


@rigs(AND_BARE, every="mode tool")
def test_a_call_that_the_model_repeats_has_one_effect_and_is_marked(rig):
    bank = Bank()
    spelt_out = Use("charge", {"amount": 10.0, "order": "a"})
    agent = rig.agent(rig.verified()(charging(bank)))
    transcript = agent.ask("Pay.", [[CHARGE], [spelt_out], "Done."])
    first, second = transcript.results
    assert len(bank.charges) == (2 if rig.is_bare else 1)
    assert ("receipt-1" in second.text) == (REPEAT in second.text) == (not rig.is_bare)
    assert REPEAT not in first.text
    assert (first.is_error, second.is_error, transcript.answer) == (False, False, "Done.")


@rigs(AND_BARE, every="tool")
def test_parallel_identical_calls_have_one_effect_and_their_sibling_has_its_own(rig):
    bank = Bank()
    agent = rig.agent(rig.verified()(charging(bank)))
    results = agent.ask("Pay.", [[CHARGE, CHARGE, OTHER_CHARGE], "Done."]).results
    assert sorted(each.order for each in bank.charges) == list("aab" if rig.is_bare else "ab")
    assert ["receipt-" in each.text for each in results] == [True] * 3
    # It is `Repeated` if the sibling happens to end between the two.
    marks = [REPEAT in each.text or "was done earlier" in each.text for each in results]
    assert sum(marks) == (0 if rig.is_bare else 1)


@rigs(AND_BARE, engine=True)
def test_a_lost_reply_is_recovered_from_an_index_that_lags(rig):
    bank = Bank("lost_reply", lag=0.2)
    transcript = insist(rig, rig.verified(postcondition=bank.find, settle=30)(charging(bank)))
    assert len(bank.charges) == (2 if rig.is_bare else 1)
    assert ("receipt-1" in transcript.results[0].text) == (not rig.is_bare)


@rigs(AND_BARE, every="tool")
def test_doubt_reaches_the_model_as_a_tool_error_and_is_not_resent(rig):
    bank = Bank(("after", ConnectionResetError()))
    transcript = insist(rig, rig.verified()(charging(bank)))
    assert len(bank.charges) == (2 if rig.is_bare else 1)
    assert transcript.answer.startswith("Done.")
    if not rig.is_bare:
        assert [each.is_error and DOUBT in each.text for each in transcript.results] == [True] * 2


@rigs(AND_BARE, engine=True)
def test_a_run_that_is_retried_after_the_provider_fails_charges_once(rig):
    bank = Bank()
    charge = rig.verified()(charging(bank))
    with pytest.raises(Exception, match="HTTP 500"), rig.run("job"):
        rig.agent(charge).ask("Pay.", [[CHARGE], RuntimeError("HTTP 500")])
    with rig.run("job"):
        assert rig.agent(charge).ask("Pay.", [[CHARGE], "Done."]).answer == "Done."
    assert len(bank.charges) == (2 if rig.is_bare else 1)


@rigs(AND_BARE, engine=True)
def test_a_business_key_holds_when_the_whole_job_is_run_again(rig):
    bank = Bank()
    charge = rig.verified(key="order")(charging(bank))
    for day in ("monday", "tuesday"):
        (result,) = rig.agent(charge, conversation=day).ask("Pay.", [[CHARGE], "Done."]).results
        assert not result.is_error
    assert len(bank.charges) == (2 if rig.is_bare else 1)


@rigs(AND_BARE, engine=True)
def test_a_tool_of_two_steps_continues_at_the_second(rig):
    bank, warehouse = Bank(), Bank(ConnectionResetError())
    steps = replace(rig, tools="def")
    charge = steps.verified()(charging(bank))
    ship = steps.verified(no_effect=ConnectionResetError, retry=Retry(attempts=1))(
        shipping(warehouse)
    )

    @steps.verified(kind="idempotent")
    def fulfil(order: str) -> str:
        """Charge an order and ship it."""
        return f"{charge(order)} {ship(order)}"

    insist(rig, fulfil, use=Use("fulfil", {"order": "a"}))
    assert (len(bank.charges), len(warehouse.charges)) == (2 if rig.is_bare else 1, 1)


@rigs(AND_BARE)
def test_a_second_worker_waits_for_one_whose_event_loop_is_blocked(rig, monkeypatch):
    monkeypatch.setenv("TRUEACT_LEASE", "0.5")
    bank, finish, asked = Bank(), threading.Event(), []

    def note():
        asked.append(True)
        return True

    @replace(rig, tools="async_def").verified(precondition=note)
    def charge(order: str) -> str:
        """Charge an order."""
        receipt = bank.charge(order)
        finish.wait(60)
        return receipt

    def work(agent):
        with rig.run("job"):
            return agent.ask("Pay.", [[CHARGE], "Done."])

    workers = [in_background(work, agent) for agent in (rig.agent(charge), rig.agent(charge))]
    try:
        eventually(lambda: len(bank.charges if rig.is_bare else asked) == 2, seconds=60)
        time.sleep(0 if rig.is_bare else 0.7)  # Past the lease.
    finally:
        finish.set()
    assert [worker.result(60).answer for worker in workers] == ["Done."] * 2
    assert len(bank.charges) == (2 if rig.is_bare else 1)


@rigs(AND_BARE, needs="approval", every="mode tool")
def test_a_resumed_run_repeats_nothing_and_runs_the_approved_call(rig, telemetry):
    bank, warehouse = Bank(), Bank()
    tools = rig.verified()(charging(bank)), rig.verified()(shipping(warehouse))
    agent = rig.agent(*tools, gated=("ship",))
    assert agent.ask("Pay and ship.", [[CHARGE], [SHIP]]).answer is None
    assert (len(bank.charges), len(warehouse.charges)) == (1, 0)
    assert agent.approve([[CHARGE], "Done."]).answer.startswith("Done.")
    assert (len(bank.charges), len(warehouse.charges)) == (2 if rig.is_bare else 1, 1)
    if not rig.is_bare:
        # A native form that is not told of the pause keeps one span open across it.
        # The repeat came after another write, and was not confirmed.
        allowed = [[None, "reported"], *[["reported"]] * (rig.form == "native")]
        assert outcomes(run_spans(telemetry)) in allowed
        assert len(set(values(run_spans(telemetry), "trueact.run.id"))) == 1


@rigs(needs="approval")
def test_a_gated_and_an_ungated_call_in_one_reply_each_run_once(rig):
    bank, warehouse = Bank(), Bank()
    tools = rig.verified()(charging(bank)), rig.verified()(shipping(warehouse))
    agent = rig.agent(*tools, gated=("ship",))
    assert agent.ask("Pay and ship.", [[CHARGE, SHIP]]).answer is None
    assert not warehouse.charges
    assert agent.approve(["Done."]).answer == "Done."
    assert (len(bank.charges), len(warehouse.charges)) == (1, 1)


@rigs(AND_BARE, needs="sub_agent", every="mode")
def test_a_sub_agents_calls_belong_to_the_users_message(rig, telemetry):
    bank = Bank()
    agent = rig.agent(rig.verified()(charging(bank)), delegate=True)
    agent.ask("Pay.", [[CHARGE], [CHARGE], "Done."])
    assert len(bank.charges) == (2 if rig.is_bare else 1)
    if not rig.is_bare:
        (run_id,) = values(run_spans(telemetry), "trueact.run.id")
        assert values(telemetry.spans("execute_tool charge"), "trueact.run.id") == [run_id] * 2


# Wrongly skipped


@rigs()
def test_different_calls_with_one_id_both_run(rig):
    bank = Bank()
    script = [[replace(CHARGE, id="call_0")], [replace(OTHER_CHARGE, id="call_0")], "Done."]
    charge = rig.verified()(charging(bank))
    agent = rig.agent(charge)
    if agent.refuses_a_reused_call_id:  # So the two calls share a run but not a message.
        with rig.run("job"):
            for step in script[:2]:
                rig.agent(charge).ask("Pay.", [step, "Done."])
    else:
        agent.ask("Pay.", script)
    assert [each.order for each in bank.charges] == ["a", "b"]


@rigs(every="form")
def test_the_same_words_in_a_later_message_are_a_new_run(rig, telemetry):
    bank = Bank()
    agent = rig.agent(rig.verified()(charging(bank)))
    for _ in range(2):
        agent.ask("Pay.", [[CHARGE], "Done."])
    assert len(bank.charges) == 2
    assert len(set(values(run_spans(telemetry), "trueact.run.id"))) == 2


@rigs(engine=True)
def test_an_error_that_proves_no_effect_releases_the_call(rig):
    bank = Bank(ConnectionRefusedError())
    charge = rig.verified(no_effect=ConnectionRefusedError, retry=Retry(attempts=1))(charging(bank))
    first, second = insist(rig, charge).results
    assert (first.is_error, second.is_error, len(bank.charges)) == (True, False, 1)


# Success claimed, nothing done


@rigs(AND_BARE)
def test_a_reply_of_success_with_no_effect_is_a_tool_error(rig):
    bank = Bank("no_op")
    agent = rig.agent(rig.verified(postcondition=bank.find, settle=0)(charging(bank)))
    (result,) = agent.ask("Pay.", [[CHARGE], "Done."]).results
    assert not bank.charges
    assert result.is_error == (not rig.is_bare)


@rigs(engine=True)
def test_a_claim_with_no_call_leaves_no_call_in_the_run(rig):
    agent = rig.agent(rig.verified()(charging(Bank())))
    with trueact.run() as run:
        assert agent.ask("Pay.", ["I have charged it."]).answer == "I have charged it."
        assert run.calls == []
        agent.ask("Really?", [[CHARGE], "Now I have."])
    assert [call.effect for call in run.calls] == ["applied"]


@rigs()
def test_a_result_that_says_it_failed_is_not_stored_as_a_success(rig, telemetry):
    replies = [{"success": False, "why": "no funds"}, {"success": True}]

    @rig.verified()
    def charge(order: str) -> dict:
        """Charge an order."""
        return replies.pop(0)

    first, second = insist(rig, charge).results
    assert replies == []
    assert "no funds" in first.text
    assert REPEAT not in second.text
    assert outcomes(telemetry.spans("execute_tool charge")) == ["reported", "success"]


# Values and schemas


class Order(BaseModel):
    name: str
    total: Decimal


@rigs(every="form")
def test_a_model_goes_in_and_is_replayed_out(rig):
    seen = []

    @rig.verified()
    def charge(order: Order) -> Order:
        """Charge an order."""
        seen.append(order)
        return order

    use = Use("charge", {"order": {"name": "a", "total": "12.50"}})
    assert ["12.50" in each.text for each in insist(rig, charge, use=use).results] == [True] * 2
    # Some frameworks hand it over as a dict, with or without Trueact.
    assert list(map(Order.model_validate, seen)) == [Order(name="a", total=Decimal("12.50"))]


@rigs()
def test_a_result_that_was_lost_is_a_success_to_the_model(rig):
    bank = Bank("lost_reply")

    @rig.verified(postcondition=bank.exists, settle=0)
    def charge(order: str) -> dict:
        """Charge an order."""
        return {"receipt": bank.charge(order)}

    transcript = rig.agent(charge).ask("Pay.", [[CHARGE], "Done."])
    assert [each.is_error for each in transcript.results] == [False]
    assert (transcript.answer, len(bank.charges)) == ("Done.", 1)


@rigs()
def test_the_model_is_told_the_same_of_a_tool_with_and_without_trueact(rig):
    def schemas(rig):
        # Quoted, as `from __future__ import annotations` leaves them.
        @rig.verified()
        def place(order: "Order", rush: "bool" = False) -> "str":
            """Place an order."""

        class Shop:
            @rig.verified()
            def cancel(self, order: "Order") -> "str":
                """Cancel an order."""

        return rig.agent(place, Shop().cancel).schemas()

    bare = schemas(replace(rig, form="bare"))
    assert set(bare) == {"place", "cancel"}
    assert schemas(rig) == bare


# Tools with no decorator


@rigs()
def test_an_undecorated_tool_gets_spans_and_is_not_deduplicated(rig, telemetry):
    bank = Bank()
    insist(rig, rig.plain(charging(bank)))
    assert len(bank.charges) == 2
    assert outcomes(telemetry.spans("execute_tool charge")) == ["success"] * 2


@rigs()
def test_an_undecorated_tool_gets_chaos(rig, telemetry):
    bank = Bank()
    agent = rig.agent(charging(bank))
    with trueact.chaos.inject("no_op:tool=charge") as chaos:
        agent.ask("Pay.", [[CHARGE], "Done."])
    assert (chaos.fired, bank.charges) == (["no_op"], [])
    assert outcomes([*telemetry.spans("execute_tool charge"), *run_spans(telemetry)]) == [
        "silent",
        "silent",
    ]


@rigs(every="case", error={"own": Declined, "undecorated": TimeoutError})
def test_other_errors_are_left_to_the_framework_and_not_retried(rig, error):
    def ending(rig):
        bank = Bank(error("no"))
        wrap = rig.verified() if error is Declined else rig.plain
        try:
            seen = rig.agent(wrap(charging(bank))).ask("Pay.", [[CHARGE], "Done."]).results
        except Exception as raised:
            seen = type(raised)
        return seen, len(bank.requests)

    bare = ending(replace(rig, form="bare"))
    assert ending(rig) == bare


@rigs(AND_BARE, every="tool")
def test_a_policy_protects_a_tool_that_the_user_does_not_own(rig):
    bank = Bank("lost_reply")
    options = {"policies": {"ch*": Policy(postcondition=bank.find, settle=0)}}
    transcript = insist(rig, rig.plain(charging(bank)), options=options)
    assert len(bank.charges) == (2 if rig.is_bare else 1)
    if not rig.is_bare:
        first, second = transcript.results
        assert ("receipt-1" in first.text, REPEAT in second.text) == (True, True)


# Runs and spans


@rigs((*HOOKED, "both"), every="mode tool form")
def test_each_call_has_one_span_with_an_outcome_under_its_run(rig, telemetry, caplog):
    agent = rig.agent(rig.verified()(charging(Bank())), rig.plain(shipping(Bank())))
    results = agent.ask("Pay.", [[replace(CHARGE, id="call_1"), SHIP], [CHARGE], "Done."]).results
    (run,) = run_spans(telemetry)
    calls = [*telemetry.spans("execute_tool charge"), *telemetry.spans("execute_tool ship")]
    assert outcomes([run, *calls]) == ["success"] * 4
    assert values(calls, "trueact.replayed") == [False, True, False]
    assert values(calls, "trueact.run.id") == [run.attributes["trueact.run.id"]] * 3
    assert {span.context.trace_id for span in calls} == {run.context.trace_id}
    assert calls[0].attributes["gen_ai.tool.call.id"] == "call_1"
    assert sum(each.text.count(REPEAT) for each in results) == 1
    assert "Failed to detach context" not in caplog.text


@rigs(needs="conversation")
def test_a_run_has_the_frameworks_conversation_id(rig, telemetry):
    charge = rig.verified()(charging(Bank()))
    for conversation in ("first-chat", "second-chat"):
        rig.agent(charge, conversation=conversation).ask("Pay.", [[CHARGE], "Done."])
    first, second = values(run_spans(telemetry), "gen_ai.conversation.id")
    assert "first-chat" in first
    assert "second-chat" in second


@rigs(AND_BARE, needs="conversation")
def test_doubt_carries_into_the_next_message_of_a_conversation(rig):
    bank = Bank("lost_reply")
    agent = rig.agent(rig.verified()(charging(bank)))
    with contextlib.suppress(*[Exception] * rig.is_bare):
        agent.ask("Pay.", [[CHARGE], "It may have failed."])
    agent.ask("Try again.", [[CHARGE], "Done."])
    assert len(bank.charges) == (2 if rig.is_bare else 1)


@rigs(every="form")
def test_a_run_that_the_user_opened_wins(rig, telemetry):
    bank = Bank()
    agent = rig.agent(rig.verified()(charging(bank)))
    with trueact.run("mine") as run:
        for _ in range(2):
            agent.ask("Pay.", [[CHARGE], "Done."])
    assert len(bank.charges) == 1
    assert [call.error for call in run.calls] == [None, "Repeated"]
    assert values(run_spans(telemetry), "trueact.run.id") == ["mine"]


@rigs(every="mode form")
def test_a_run_that_an_exception_stops_is_aborted(rig, telemetry):
    agent = rig.agent(rig.verified()(charging(Bank())))
    with pytest.raises(Exception, match="HTTP 500"):
        agent.ask("Pay.", [[CHARGE], RuntimeError("HTTP 500")])
    assert outcomes(run_spans(telemetry)) == ["aborted"]


@rigs()
def test_with_disclosure_off_a_run_that_says_done_over_a_failure_is_silent(rig, telemetry):
    agent = rig.agent(rig.verified()(charging(Bank("lost_reply"))), options={"disclose": False})
    assert agent.ask("Pay.", [[CHARGE], "Done."]).answer == "Done."
    assert outcomes(run_spans(telemetry)) == ["silent"]


# Threads and event loops


@rigs(every="case", by=["decorator", "policy"])
def test_a_sync_tool_that_waits_leaves_the_event_loop_free(rig, by):
    reads, shown = [], threading.Event()

    def has_shown():
        reads.append(True)
        return shown.is_set()

    async def tick() -> str:
        """Make the charge show, once it is being waited for."""
        for _ in range(2000):
            if len(reads) >= 2:
                shown.set()
                break
            await asyncio.sleep(0.01)
        return "ticked"

    policy, charge = Policy(postcondition=has_shown, settle=10), charging(Bank())
    if by == "decorator":
        agent = rig.agent(trueact.verified(policy)(charge), tick)
    else:
        agent = rig.agent(charge, tick, options={"policies": {"charge": policy}})
    results = agent.ask("Pay.", [[CHARGE, Use("tick", {})], "Done."]).results
    assert [each.is_error for each in results] == [False, False]
    assert shown.is_set()


@rigs(every="mode tool")
def test_a_verified_tool_sees_its_callers_context(rig):
    user, seen = contextvars.ContextVar("user", default=None), []

    @rig.verified()
    def charge(order: str) -> str:
        """Charge an order."""
        seen.append(user.get())
        return "receipt"

    agent = rig.agent(charge)
    user.set("ada")
    agent.ask("Pay.", [[CHARGE], "Done."])
    assert seen == ["ada"]


# Installing the hooks


@rigs(["bare"])
def test_instrument_reaches_an_earlier_agent_once_and_can_be_undone(rig, telemetry):
    bank = Bank()
    agent = rig.agent(charging(bank))

    def effects():
        bank.charges.clear()
        agent.ask("Pay.", [[CHARGE], [CHARGE], "Done."])
        return len(bank.charges)

    for _ in range(2):
        trueact.instrument(policies={"charge": Policy()})
    assert effects() == 1
    trueact.uninstrument()
    assert effects() == 2
    assert outcomes(run_spans(telemetry)) == ["success"]
    assert outcomes(telemetry.spans("execute_tool charge")).count("success") == 2
    trueact.instrument(policies={"charge": Policy()})
    assert effects() == 1


def test_instrument_hooks_a_framework_that_is_imported_later():
    modes = {name: usual_mode(agent) for name, agent in AGENTS.items()}
    out, _ = run_script(
        f"""
        import importlib
        import trueact
        trueact.instrument(policies={{"charge": trueact.Policy()}})

        from tests.integrations.contract import Use

        for name, mode in {modes}.items():
            def charge(order: str) -> str:
                "Charge an order."
                print(name)
                return "receipt"

            kind = importlib.import_module(f"tests.integrations.{{name}}.adapter").RealAgent
            use = Use("charge", {{"order": name}})
            print(kind([charge], mode=mode).ask("Pay.", [[use], [use], "Done."]).answer)
        """
    )
    assert out.split() == [word for name in AGENTS for word in (name, "Done.")]
