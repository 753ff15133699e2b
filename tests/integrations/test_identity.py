"""When a model's repeat is the same call, and whose call it is, on each real framework."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from pydantic import BaseModel

import trueact
from tests.integrations import test_conformance
from tests.integrations.contract import Use
from tests.integrations.restart import restart
from tests.integrations.test_conformance import (
    AGENTS,
    CHARGE,
    DOUBT,
    HOOKED,
    OTHER_CHARGE,
    SHAPES,
    SHIP,
    charging,
    shipping,
)
from tests.support.bank import Bank
from tests.support.wording import REPEAT
from trueact import Key, Policy

rigs = functools.partial(test_conformance.rigs, agents=AGENTS | SHAPES)
ALL_FORMS = (*HOOKED, "both")
ON, OFF = Use("switch", {"on": True}), Use("switch", {"on": False})
CREDIT = Use("credit", {"order": "a"})
NOT_RUN = "was not run now, because the same call was done earlier"
EIGHT_DAYS = 8 * 86400
EACH_CALL = Key(scope="call")

WHOSE_RUN = {"own_run": False, "users_run": True}
BETWEEN = {"here": lambda: None, "restarted": restart}
EITHER = ["decorator", "policy"]


def job(is_users=True):
    return trueact.run("job") if is_users else contextlib.nullcontext()


def switching(light):
    def switch(on: bool) -> str:
        """Switch the light."""
        light.append(on)
        return "on" if on else "off"

    return switch


def protected(rig, by, function, *others, policy=None, **settings):
    policy = policy or Policy()
    if by == "decorator":
        return rig.agent(trueact.verified(policy)(function), *others, **settings)
    options = {"policies": {function.__name__: policy}}
    return rig.agent(function, *others, options=options, **settings)


def kinds(results):
    """What the model was told of each call."""
    return [
        "repeated" if NOT_RUN in each.text and not each.is_error
        else "error" if each.is_error
        else "replayed" if REPEAT in each.text
        else "done"
        for each in results
    ]  # fmt: skip


def orders(bank):
    return "".join(each.order for each in bank.charges)


# A repeat after another write


@rigs(ALL_FORMS, engine=True)
def test_on_off_on_tells_the_model_and_is_no_success(rig):
    light = []
    agent = rig.agent(rig.verified()(switching(light)))
    with job() as run:
        results = agent.ask("Blink.", [[ON], [OFF], [ON], "Done."]).results
    assert (light, kinds(results)) == ([True, False], ["done", "done", "repeated"])
    assert run.outcome != "success"
    assert "switch was done once" in run.notice()


@rigs(engine=True, by=EITHER)
def test_on_off_on_with_a_postcondition_switches_it_on(rig, by):
    light = []
    policy = Policy(postcondition=lambda on: light[-1:] == [on], settle=0)
    agent = protected(rig, by, switching(light), policy=policy)
    results = agent.ask("Blink.", [[ON], [OFF], [ON], "Done."]).results
    assert (light, kinds(results)) == ([True, False, True], ["done"] * 3)


@test_conformance.rigs()
def test_on_off_on_over_three_messages_of_one_run(rig):
    light = []
    agent = rig.agent(rig.verified()(switching(light)))
    with job():
        results = [agent.ask("Now.", [[use], "Done."]).results[0] for use in (ON, OFF, ON, ON)]
    assert (light, kinds(results)) == ([True, False, True], ["done", "done", "repeated", "done"])


@rigs(every="mode")
def test_the_same_call_in_the_next_reply_confirms(rig):
    light = []
    agent = rig.agent(rig.verified()(switching(light)))
    results = agent.ask("Blink.", [[ON], [OFF], [ON], [ON], [ON], "Done."]).results
    assert light == [True, False, True]
    assert kinds(results) == ["done", "done", "repeated", "done", "replayed"]


class Receipt(BaseModel):
    number: int


@test_conformance.rigs(every="case", by=EITHER)
def test_a_tool_with_a_typed_result_is_told_repeated_in_words(rig, by):
    light = []

    def switch(on: bool) -> Receipt:
        """Switch the light."""
        light.append(on)
        return Receipt(number=4710 + len(light))

    results = protected(rig, by, switch).ask("Blink.", [[ON], [OFF], [ON], "Done."]).results
    assert (light, kinds(results)) == ([True, False], ["done", "done", "repeated"])
    assert "4711" in results[-1].text


@rigs(
    engine=True,
    replies={
        "a-a-a": [[CHARGE]] * 4,
        "a-b-a-b": [[CHARGE], [OTHER_CHARGE]] * 3,
        "ab-ab": [[CHARGE, OTHER_CHARGE]] * 4,
        "a-a-b-a-a": [[CHARGE], [CHARGE], [OTHER_CHARGE], [CHARGE], [CHARGE]],
    },
)
def test_a_model_that_loops_never_confirms(rig, replies):
    bank = Bank()
    results = rig.agent(rig.verified()(charging(bank))).ask("Pay.", [*replies, "Done."]).results
    assert sorted(orders(bank)) == sorted({use.arguments["order"] for r in replies for use in r})
    assert "error" not in kinds(results)


@test_conformance.rigs(["instrument"], needs="approval")
def test_a_model_that_loops_on_after_an_approval_never_confirms(rig):
    bank = Bank()
    tools = rig.verified()(charging(bank)), rig.verified()(shipping(Bank()))
    agent = rig.agent(*tools, gated=("ship",))
    agent.ask("Pay and ship.", [[CHARGE], [CHARGE], [SHIP]])
    agent.approve([[CHARGE], [CHARGE], "Done."])
    assert orders(bank) == "a"


@rigs(needs="approval", is_users=WHOSE_RUN, between=BETWEEN)
def test_a_confirmation_crosses_an_approval(rig, is_users, between):
    bank = Bank()
    tools = rig.verified()(charging(bank)), rig.verified()(shipping(Bank()))
    agent = rig.agent(*tools, gated=("charge",))
    with job(is_users):
        agent.ask("Pay twice.", [[CHARGE]])
    for script, charged in [([[SHIP], [CHARGE]], "a"), ([[CHARGE]], "a"), (["Done."], "aa")]:
        between()
        with job(is_users) as run:
            answer = agent.approve(script).answer
        assert orders(bank) == charged
        assert run is None or run.outcome == (answer and "success")


# One reply asks twice


@rigs(ALL_FORMS)
def test_two_identical_calls_in_one_reply_are_done_once_and_the_user_is_told(rig):
    bank = Bank()
    agent = rig.agent(rig.verified()(charging(bank)))
    with job() as run:
        agent.ask("Pay twice.", [[CHARGE, CHARGE], "Done."])
    assert (orders(bank), run.outcome != "success") == ("a", True)
    assert "charge was done once" in run.notice()


@rigs(by=EITHER)
def test_each_call_counts_under_the_scope_of_a_call(rig, by):
    bank = Bank()
    agent = protected(rig, by, charging(bank), policy=Policy(key=EACH_CALL))
    results = agent.ask("Pay thrice.", [[CHARGE, CHARGE], [CHARGE], "Done."]).results
    assert (orders(bank), kinds(results)) == ("aaa", ["done"] * 3)


# Replays


@rigs(key={"default": None, "each_call": EACH_CALL})
def test_a_server_that_reuses_call_ids_makes_no_replay(rig, key):
    light, expected = [], ["done", "done", "done" if key else "repeated", "done"]
    agent = rig.agent(rig.verified(key=key)(switching(light)))
    replies = [[replace(use, id="call_0")] for use in (ON, OFF, ON, ON)]
    with job() as run:
        if agent.refuses_a_reused_call_id:  # So the calls share a run but not a message.
            for reply in replies:
                asyncio.run(agent.work([reply, "Done."]))
        else:
            assert kinds(agent.ask("Blink.", [*replies, "Done."]).results) == expected
    assert light == [True, False, *[True] * (expected.count("done") - 2)]
    assert run.outcome == "success"


@rigs(key={"default": None, "each_call": EACH_CALL})
def test_the_same_message_run_again_is_matched_in_order(rig, key):
    light = []
    switch = rig.verified(key=key, postcondition=lambda on: light[-1:] == [on], settle=0)
    switch, script = switch(switching(light)), [[ON], [OFF], [ON]]
    with pytest.raises(Exception, match="HTTP 500"), job():
        rig.agent(switch).ask("Blink.", [*script, RuntimeError("HTTP 500")])
    if key is None:
        restart()
    with job() as run:
        results = rig.agent(switch).ask("Blink.", [*script, [OFF], "Done."]).results
    assert (light, kinds(results)) == ([True, False] * 2, [*["replayed"] * 3, "done"])
    assert run.outcome == "success"


@rigs(needs="approval")
def test_a_resume_that_is_delivered_twice_is_a_replay(rig):
    bank = Bank()
    agent = rig.agent(rig.verified(key=EACH_CALL)(charging(bank)), gated=("charge",))
    agent.ask("Pay twice.", [[CHARGE]])
    agent.approve([[CHARGE]])
    restore = agent.save()
    for between in (lambda: None, lambda: None, restart):
        restore()
        between()
        assert agent.approve(["Done."]).answer == "Done."
        assert orders(bank) == "aa"


@rigs(needs="approval", between=BETWEEN)
def test_a_resume_replays_no_sibling_as_a_new_call(rig, between):
    bank, warehouse = Bank(), Bank()
    tools = rig.verified(key=EACH_CALL)(charging(bank)), rig.verified()(shipping(warehouse))
    agent = rig.agent(*tools, gated=("ship",))
    agent.ask("Pay and ship.", [[CHARGE], [CHARGE, CHARGE, SHIP]])
    between()
    assert agent.approve(["Done."]).answer == "Done."
    assert (orders(bank), orders(warehouse)) == ("aaa", "a")


@rigs(ALL_FORMS, needs="approval", is_users=WHOSE_RUN)
def test_a_model_that_resumes_after_eight_days_has_seen_its_calls(rig, is_users, trueact_sandbox):
    light = []
    tools = rig.verified()(switching(light)), rig.verified()(shipping(Bank()))
    agent = rig.agent(*tools, gated=("ship",))
    with job(is_users) as run:
        agent.ask("Blink and ship.", [[ON], [OFF], [SHIP]])
    assert run is None or run.outcome is None
    trueact_sandbox.sleep(EIGHT_DAYS)
    assert trueact.calls.purge() == 0
    restart()
    with job(is_users):
        results = agent.approve([[ON], "Done."]).results
    assert (light, kinds(results)[-1]) == ([True, False], "repeated")
    trueact_sandbox.sleep(EIGHT_DAYS)
    assert trueact.calls.purge() == 3


@rigs(engine=True, is_users=WHOSE_RUN)
def test_the_calls_of_a_run_that_never_paused_expire(rig, is_users, trueact_sandbox):
    with job(is_users):
        rig.agent(rig.verified()(charging(Bank()))).ask("Pay.", [[CHARGE], [OTHER_CHARGE], "Done."])
    trueact_sandbox.sleep(EIGHT_DAYS)
    assert trueact.calls.purge() == 2


# Doubt


@rigs(engine=True, by=EITHER)
def test_a_doubt_holds_its_call_everywhere_and_no_other_order(rig, by):
    bank = Bank("lost_reply")

    def charge(order: str, memo: str = "") -> str:
        """Charge an order."""
        return bank.charge(order)

    tool, options = charge, {"policies": {"charge": Policy()}}
    if by == "decorator":
        tool, options = trueact.verified(charge), None
    agent, stranger = (rig.agent(tool, options=options, conversation=each) for each in "xy")
    reworded = Use("charge", {"order": "a", "memo": "again"})
    results = [
        *agent.ask("Pay.", [[CHARGE], "It may have failed."]).results,
        *agent.ask("Pay.", [[CHARGE], [reworded], "It may have failed."]).results,
        *stranger.ask("Pay.", [[CHARGE], "It may have failed."]).results,
        *agent.ask("Pay for b.", [[OTHER_CHARGE], "Done."]).results,
    ]
    assert (orders(bank), kinds(results)) == ("ab", [*["error"] * 4, "done"])
    assert DOUBT in results[3].text


# Sub-agents


def delegating(rig, tool, contexts, is_parallel=False, options=None, lead=None):
    """An agent whose one tool starts a sub-agent for each context, and what those were told."""
    told, clerks = [], [rig.agent(tool, options=options) for _ in contexts]
    for clerk, context in zip(clerks, contexts, strict=True):
        clerk.given = context

    async def make_amends() -> str:
        """Credit each customer."""
        jobs = [each.work([[CREDIT], "Done."]) for each in clerks]
        for results in await asyncio.gather(*jobs) if is_parallel else [await j for j in jobs]:
            told.extend(results)
        return "Credited."

    lead = (lead or rig).agent(make_amends, options=options)
    lead.ask("Make amends.", [[Use("make_amends", {})], "Done."])
    return kinds(told)


def crediting(bank):
    def credit(order: str) -> str:
        """Credit the customer."""
        return bank.charge(order)

    return credit


def noting(rig, credits):
    def note(given, order):
        credits.append(given if isinstance(given, dict) else given.to_dict())
        return "credited"

    return rig.kind.with_context(note)


@rigs(needs="context", field=["shop", "customer_id"], is_parallel=[False, True], by=EITHER)
def test_sub_agents_with_different_contexts_each_make_their_call(rig, by, is_parallel, field):
    credits, contexts = [], [{field: each} for each in ("ann", "bo", "cy")]
    tool, options = noting(rig, credits), {"policies": {"credit": Policy()}}
    if by == "decorator":
        tool, options = trueact.verified(tool), None
    assert delegating(rig, tool, contexts, is_parallel, options) == ["done"] * 3
    assert sorted(credits, key=str) == contexts


@rigs(ALL_FORMS, needs="context", is_parallel={"in_turn": False, "at_once": True})
def test_sub_agents_with_equal_contexts_are_told_repeated(rig, is_parallel):
    credits = []
    told = delegating(rig, trueact.verified(noting(rig, credits)), [{"shop": "a"}] * 3, is_parallel)
    assert (len(credits), sorted(told)) == (1, ["done", "repeated", "repeated"])


LEADS = [name for name in ("autogen", "langgraph", "pydantic_ai") if name in AGENTS]


@test_conformance.rigs(lead=LEADS or list(AGENTS))
def test_a_sub_agent_of_any_framework_is_a_scope(rig, lead):
    bank, lead = Bank(), replace(rig, framework=lead)
    told = delegating(rig, trueact.verified(crediting(bank)), [None] * 2, lead=lead)
    assert (orders(bank), told) == ("a", ["done", "repeated"])


@rigs(needs="sub_agent")
def test_the_frameworks_own_sub_agent_confirms_within_its_scope(rig):
    light = []
    agent = rig.agent(rig.verified()(switching(light)), delegate=True)
    results = agent.ask("Blink.", [[ON], [OFF], [ON], [ON], "Done."]).results
    assert (light, kinds(results)) == ([True, False, True], ["done", "done", "repeated", "done"])


@test_conformance.rigs(needs="context")
def test_agents_at_work_at_once_in_the_users_run_are_branches(rig):
    credits, contexts = [], [{"shop": each} for each in "abcc"]
    tool = trueact.verified(noting(rig, credits))

    async def work(agent, context):
        agent.given = context
        return kinds(await agent.work([[CREDIT], "Done."]))[0]

    async def main():
        async with trueact.run():
            return await asyncio.gather(*(work(rig.agent(tool), each) for each in contexts))

    assert sorted(asyncio.run(main())) == ["done", "done", "done", "repeated"]
    assert sorted(credits, key=str) == contexts[:3]


# Callers


@rigs(needs="context", by=EITHER)
def test_a_business_key_of_another_user_is_an_error_with_no_tenant(rig, by):
    credits, results = [], []
    tool, options = noting(rig, credits), {"policies": {"credit": Policy(key="order")}}
    if by == "decorator":
        tool, options = trueact.verified(key="order")(tool), None
    for user in ("ann", "bo"):
        agent = rig.agent(tool, options=options, conversation=user)
        agent.given = {"customer_id": user}
        results += agent.ask("Credit me.", [[replace(CREDIT, id="call_0")], "Done."]).results
    assert (credits, kinds(results)) == ([{"customer_id": "ann"}], ["done", "error"])


@test_conformance.rigs()
def test_a_business_key_on_a_tool_with_no_context_is_shared(rig):
    bank, options = Bank(), {"policies": {"charge": Policy(key="order")}}
    for day in ("monday", "tuesday"):
        agent = rig.agent(charging(bank), options=options, conversation=day)
        assert not agent.ask("Pay.", [[CHARGE], "Done."]).results[0].is_error
    assert orders(bank) == "a"


@rigs(engine=True)
def test_tenants_stay_apart_through_a_thread_pool(rig):
    bank = Bank()
    charge = rig.verified(key="order")(charging(bank))
    agents, told = [rig.agent(charge) for _ in range(3)], []
    with ThreadPoolExecutor(1) as pool:
        for tenant, agent in zip(("acme", "globex", "acme"), agents, strict=True):
            with trueact.run(tenant=tenant):
                told += pool.submit(agent.ask, "Pay.", [[CHARGE], "Done."]).result().results
    assert (orders(bank), kinds(told)) == ("aa", ["done", "done", "replayed"])
    assert ["receipt-2" in each.text for each in told] == [False, True, False]


@test_conformance.rigs(["instrument"], needs="context")
def test_an_id_that_a_tool_puts_in_its_context_makes_no_other_user(rig):
    accounts = []

    def open_account(given, order):
        accounts.append(order)
        given["account_id"] = f"account-{len(accounts)}"
        return "opened"

    agent = rig.agent(trueact.verified(rig.kind.with_context(open_account)))
    agent.given = {"account_id": "guest"}
    agent.ask("Open an account.", [[CREDIT], [CREDIT], [CREDIT], "Done."])
    assert accounts == ["a"]


# Deploys


@test_conformance.rigs(change=["new_parameter", "new_default"], key=[None, "order"])
def test_a_policys_tool_keeps_its_identity_over_a_deploy(rig, change, key):
    bank = Bank()

    def before(order: str, currency: str = "eur") -> str:
        """Charge an order."""
        return bank.charge(order)

    def new_parameter(order: str, currency: str = "eur", receipt: bool = True) -> str:
        """Charge an order."""
        return bank.charge(order)

    def new_default(order: str, currency: str = "usd") -> str:
        """Charge an order."""
        return bank.charge(order)

    told = []
    for tool in (before, locals()[change]):
        tool.__name__ = "charge"
        restart()
        agent = rig.agent(tool, options={"policies": {"charge": Policy(key=key)}})
        with job():
            told += agent.ask("Pay.", [[CHARGE], "Done."]).results
    assert (orders(bank), kinds(told)) == ("a", ["done", "replayed"])


@rigs(engine=True, by=EITHER, is_redelivered={"run_again": True, "in_doubt": False})
def test_a_refreshed_token_makes_no_new_call(rig, by, is_redelivered):
    bank = Bank("ok" if is_redelivered else "lost_reply")

    def charge(order: str, access_token: str) -> str:
        """Charge an order."""
        return bank.charge(order)

    agent = protected(rig, by, charge)
    for token in ("token-monday", "token-refreshed"):
        with job(is_redelivered):
            agent.ask("Pay.", [[Use("charge", {"order": "a", "access_token": token})], "Done."])
    assert orders(bank) == "a"


@rigs(needs="context", engine=True)
def test_a_token_that_is_refreshed_in_the_context_makes_no_new_call(rig):
    credits, told = [], []
    tool = trueact.verified(noting(rig, credits))
    for token in ("token-monday", "token-refreshed"):
        agent = rig.agent(tool)
        agent.given = {"customer_id": "ann", "api_token": token}
        with job():
            told += agent.ask("Credit me.", [[CREDIT], "Done."]).results
    assert (len(credits), kinds(told)) == (1, ["done", "replayed"])
