"""`instrument(spec=...)` on real frameworks with a scripted model. Effects are the bank's."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

import trueact
from tests.integrations.contract import Use
from tests.integrations.covering import covering
from tests.integrations.test_conformance import (
    AGENTS,
    CHARGE,
    OTHER_CHARGE,
    SHIP,
    charging,
    shipping,
)
from tests.support.bank import Bank, Declined
from tests.support.model_calls import call
from tests.support.recordings import save_rules
from tests.support.wording import REPEAT
from trueact import Policy, verified

pytest_plugins = ["tests.support.telemetry"]

PAY_FIRST = {"tool": "ship", "requires": "charge", "same": "order"}
ONCE = {"tool": "charge", "at_most": 1}
SMALL = {
    "kind": "argument",
    "tool": "charge",
    "schema": {"properties": {"amount": {"maximum": 50}}},
}
each_framework = pytest.mark.parametrize("framework", AGENTS)


def bare(tool):
    return tool


decorated_or_not = covering(framework=AGENTS, wrap=[verified, bare])


@pytest.fixture
def enforce(tmp_path):
    def enforce(*rules, **options):
        usual = {"kind": "transition", "text": "Our rule."}
        rules = [{"id": f"r{n}", **usual, **rule} for n, rule in enumerate(rules)]
        path = save_rules(tmp_path / "spec.toml", *rules) if rules else None
        trueact.instrument(spec=path, **options)

    return enforce


def agent_of(framework, *tools, **settings):
    modes = AGENTS[framework].modes
    return AGENTS[framework](
        list(tools), mode="async" if "async" in modes else modes[0], **settings
    )


@each_framework
@pytest.mark.parametrize(
    ("wrap", "failure"),
    [(verified, {"status": "error"}), (bare, {"error": "card declined"}), (bare, "Error: no")],
)
def test_a_call_that_returned_an_error_does_not_count(enforce, framework, wrap, failure):
    def charge(order: str, amount: float = 10, memo: str = ""):
        """Charge an order."""
        return failure

    warehouse = Bank()
    enforce(PAY_FIRST)
    with trueact.run():
        agent = agent_of(framework, wrap(charge), wrap(shipping(warehouse)))
        assert "First call charge" in agent.ask("Go.", [[CHARGE], [SHIP], "No."]).results[-1].text
    assert not warehouse.requests


@decorated_or_not
def test_a_call_out_of_order_is_refused_and_later_made_good(enforce, framework, wrap):
    bank, warehouse = Bank(), Bank()
    tools = wrap(charging(bank)), wrap(shipping(warehouse))
    enforce(PAY_FIRST)
    with trueact.run() as run:
        told = agent_of(framework, *tools).ask("Go.", [[OTHER_CHARGE], [SHIP], "No."]).results[-1]
        assert "Nothing was sent" in told.text
        assert "Our rule." in told.text
        assert "First call charge with the same order" in told.text
        assert not warehouse.requests
        assert (run.calls[-1].outcome, run.calls[-1].effect) == ("reported", "absent")
        assert run.outcome == "reported"
        agent_of(framework, *tools).ask("Go.", [[CHARGE], [SHIP], "Done."])
    assert (len(warehouse.charges), run.outcome) == (1, "success")


@each_framework
@pytest.mark.parametrize(("rules", "effects"), [((), 4), ((ONCE, SMALL, PAY_FIRST), 1)])
def test_only_the_spec_stops_these_calls(enforce, framework, rules, effects):
    bank = Bank()
    enforce(*rules)
    agent = agent_of(framework, verified(charging(bank)), shipping(bank))
    large = Use("charge", {"order": "c", "amount": "900"})
    agent.ask("Go.", [[SHIP], [large], [CHARGE, OTHER_CHARGE], "Done."])
    assert len(bank.charges) == effects
    assert ("c" in [each.order for each in bank.charges]) == (not rules)


def test_a_rule_sees_the_fields_that_pydantic_ai_shows_as_arguments(enforce):
    class Payment(BaseModel):
        order: str
        amount: float

    def charge(payment: Payment) -> str:
        """Charge an order."""
        return bank.charge(payment.order)

    bank = Bank()
    enforce(SMALL)
    uses = [Use("charge", {"order": str(amount), "amount": amount}) for amount in (5, 900)]
    agent_of("pydantic_ai", charge).ask("Go.", [uses, "Done."])
    assert [each.order for each in bank.charges] == ["5"]


class Order(BaseModel):
    id: str
    state: str


@each_framework
def test_a_rule_reads_an_earlier_result(enforce, framework):
    def look(order: str) -> Order:
        """Read an order."""
        return Order(id=order, state="open" if order == "b" else "shut")

    bank = Bank()
    on_state = {"result_of": "look", "same": "order", "field": "state", "one_of": "open"}
    enforce({"kind": "argument", "tool": "charge", **on_state})
    looks = [Use("look", {"order": order}) for order in "ab"]
    agent_of(framework, look, charging(bank)).ask("Go.", [looks, [CHARGE, OTHER_CHARGE], "Done."])
    assert [each.order for each in bank.charges] == ["b"]


@decorated_or_not
def test_a_repeat_is_a_second_call_only_if_it_would_be_sent(enforce, framework, wrap):
    bank = Bank()
    enforce(ONCE)
    agent = agent_of(framework, wrap(charging(bank)))
    told = agent.ask("Go.", [[CHARGE], [CHARGE], "Done."]).results[-1]
    assert (REPEAT if wrap is verified else "Our rule.") in told.text
    assert "Our rule." in agent.ask("Again.", [[CHARGE], "No."]).results[-1].text
    assert len(bank.charges) == 1


@pytest.mark.parametrize("framework", [n for n in AGENTS if "approval" in AGENTS[n].abilities])
def test_a_resume_is_not_a_second_call(enforce, framework):
    bank = Bank()
    enforce(ONCE, {"kind": "forbidden_edge", "from": "charge", "to": "charge"})
    agent = agent_of(framework, charging(bank), gated=("charge",))
    assert agent.ask("Go.", [[CHARGE]]).answer is None
    agent.approve(["Done."])
    assert len(bank.charges) == 1


def test_a_running_call_counts(enforce, run):
    bank, began, may_end = Bank(), threading.Event(), threading.Event()

    def charge(order):
        began.set()
        assert order == "b" or may_end.wait(60)
        return bank.charge(order)

    enforce(ONCE)
    with ThreadPoolExecutor() as pool:
        pool.submit(contextvars.copy_context().run, call, charge)
        assert began.wait(60)
        call(charge, order="b")
        may_end.set()
    assert [each.order for each in bank.charges] == ["a"]


def test_a_call_in_doubt_may_be_done_and_may_not(enforce):
    bank, warehouse = Bank("lost_request"), Bank()
    charge, ship = verified(charging(bank)), shipping(warehouse)
    enforce(ONCE, PAY_FIRST)
    with trueact.run(conversation="c"):
        assert "may or may not" in call(charge).error
        assert "Rule r1" in call(ship).error
    with trueact.run(conversation="c"):
        assert "Rule r0" in call(charge, order="b").error
        assert "may or may not" in call(charge).error
    assert (len(bank.requests), warehouse.requests) == (1, [])


def test_a_partial_call_repeated_in_a_later_run_is_a_second_one(enforce):
    bank = Bank()
    charge = verified(postcondition=lambda: trueact.Partial("half"), settle=0.01)(charging(bank))
    enforce(ONCE)
    for error in ("only in part", "Rule r0"):
        with trueact.run(conversation="c"):
            assert error in call(charge).error
    assert len(bank.charges) == 1


def test_a_call_that_failed_neither_counts_nor_qualifies(enforce, run):
    bank, warehouse = Bank(Declined()), Bank()
    enforce(ONCE, PAY_FIRST)
    with pytest.raises(Declined):
        call(charging(bank))
    call(shipping(warehouse))
    call(charging(bank))
    assert (len(bank.charges), warehouse.requests) == (1, [])


def test_an_error_given_as_text_does_not_qualify(enforce, run):
    def charge(order):
        return "Error: declined"

    warehouse = Bank()
    enforce(PAY_FIRST)
    call(charge)
    assert call(shipping(warehouse)).error
    assert not warehouse.requests


def test_a_call_that_was_undone_is_held_to_the_rules_again(enforce, run):
    bank = Bank()

    def refund(order):
        bank.refund(order)

    checked = Policy(postcondition=bank.exists, settle=0.01)
    enforce({"tool": "charge", "not_after": "refund"}, policies={"charge": checked, "*": Policy()})
    for tool in (charging(bank), refund, charging(bank)):
        call(tool)
    assert (len(bank.requests), bank.charges) == (1, [])


def test_history_is_by_tenant_and_conversation(enforce):
    bank, sent = Bank(), []
    for tenant, conversation in ["1a", "2a", "1b", "1a", "1c", "1a", "2a"]:
        enforce(ONCE)  # The same spec again forgets nothing.
        with trueact.run(conversation=conversation, tenant=tenant):
            call(charging(bank))
        sent.append(len(bank.charges))
    assert sent == [1, 2, 3, 3, 4, 4, 4]


def test_with_no_run_an_order_rule_fails_loudly(enforce):
    bank = Bank()
    enforce(ONCE)
    assert "trueact.run(" in call(charging(bank)).error
    assert not bank.requests


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_what_is_logged(enforce, telemetry, monkeypatch, mode):
    monkeypatch.setenv("TRUEACT_MODE", mode)
    warehouse = Bank()
    enforce(PAY_FIRST, {"kind": "output"}, {"tool": "ship", "confirmed": True})
    with trueact.run():
        call(shipping(warehouse))
    is_observing = mode == "observe"
    assert len(warehouse.charges) == is_observing
    [warning] = telemetry.events("trueact.rules_not_enforced")
    assert warning["rules"] == ["r1", "r2"]
    [note] = telemetry.events("trueact.rule_broken" if is_observing else "trueact.rule_refused")
    assert note["rule"] == "r0"
    [span] = telemetry.spans("execute_tool ship")
    assert span.attributes["trueact.outcome"] == ("success" if is_observing else "reported")
