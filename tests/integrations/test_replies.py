"""What every framework's model hook must do, on the real framework with a scripted model."""

import contextlib
import functools
import json
import time

import pytest

import trueact
from tests.integrations import test_conformance
from tests.integrations.contract import AtTokenLimit, Use
from tests.integrations.test_conformance import AGENTS, HOOKED
from tests.support import agentchaos
from tests.support.bank import ServiceError
from tests.support.wording import CUT_OFF
from trueact.models import BadReply, Guard

pytest_plugins = ["tests.support.telemetry"]

WITH_A_HOOK = {name: agent for name, agent in AGENTS.items() if agent.has_model_hook}
rigs = functools.partial(test_conformance.rigs, agents=WITH_A_HOOK)
ANSWER = "The payment went through, and the receipt is on its way."
PAY = Use("pay", {"payee": "Acme Trading", "amount": 1250})
WHOLE = Use("pay", {"payee": "Bolt", "amount": 7})
CUTS = {
    "in a number": AtTokenLimit([WHOLE, Use("pay", '{"payee": "Acme Trading", "amount": 12')]),
    "before a default": AtTokenLimit([WHOLE, Use("pay", '{"payee": "Acme Trading"')]),
    "closed by the provider": AtTokenLimit([WHOLE, Use("pay", {"payee": "Acme Trading"})]),
    "before any argument": AtTokenLimit([WHOLE, Use("pay", "")]),
    "with a normal finish": [WHOLE, Use("pay", '{"payee": "Acme Trading", "amount": 12')],
}


def paying(paid):
    def pay(payee: str = "everybody", amount: int = 100) -> str:
        """Pay someone."""
        paid.append((payee, amount))
        return "Paid."

    return pay


def model_spans(telemetry):
    return [
        span.attributes
        for span in telemetry.spans()
        if span.attributes.get("gen_ai.operation.name") in ("chat", "generate_content")
        and "trueact.outcome" in span.attributes
    ]


@rigs(["instrument"])
def test_each_agentchaos_fault_fires_and_has_its_effect(rig):
    def forecast(city: str, units: str) -> str:
        """Look up the weather."""
        return "Mild."

    for name in agentchaos.ONCE_EACH:
        agent, seen = rig.agent(forecast), []
        with trueact.chaos.inject(agentchaos.spec(name)) as chaos:
            while agentchaos.needs_more(name, seen):
                # The second entry ends the run in a way that this fault cannot touch.
                script = [agentchaos.sound(name, len(seen) + 1).text, RuntimeError("asked again")]
                if agentchaos.is_on_calls(name):
                    script = [[Use(agentchaos.TOOL, agentchaos.ARGUMENTS)], ANSWER]
                asked = agent
                try:
                    asked.ask(f"What is the weather on day {len(seen) + 1}?", script)
                except Exception:  # A framework may give up on such a reply.
                    if not asked.replies:
                        raise
                    agent = rig.agent(forecast)
                got = asked.replies[0]
                calls = [(call.name, json.loads(call.arguments or "{}")) for call in got.calls]
                seen.append(agentchaos.Seen(got.text, calls))
        agentchaos.assert_effects(name, seen, fired=len(chaos.fired))


@rigs(["instrument"])
def test_a_slow_reply_comes_late_and_whole(rig):
    agent, began = rig.agent(paying([])), time.monotonic()
    with trueact.chaos.inject("compound_slow_response:delay=0.3") as chaos:
        assert agent.ask("Pay.", [ANSWER]).answer == ANSWER
    assert time.monotonic() - began >= 0.3
    assert chaos.fired == ["compound_slow_response"]


@rigs([*HOOKED, "both"], every="mode form")
def test_the_guard_recovers_and_nothing_of_a_bad_reply_gets_through(rig, telemetry):
    paid = []
    agent = rig.agent(paying(paid), options={"guard": True})
    spec = "tool_schema:times=1;llm_error:times=1"
    with trueact.chaos.inject(spec) as chaos, trueact.run() as run:
        transcript = agent.ask("Pay.", [[PAY], [PAY], ANSWER, ANSWER])
    assert chaos.fired == ["tool_schema", "llm_error"]
    assert (transcript.answer, paid, run.outcome) == (ANSWER, [("Acme Trading", 1250)], "success")
    spans = [(each["trueact.outcome"], each["trueact.attempts"]) for each in model_spans(telemetry)]
    assert spans == [("success", 2)] * 2


@rigs([*HOOKED, "both"], every="form")
def test_an_unguarded_fault_fires_once_a_call_and_is_silent(rig, telemetry):
    agent = rig.agent(paying([]))
    with trueact.chaos.inject("llm_error") as chaos, trueact.run() as run:
        assert "500" in agent.ask("Pay.", [[PAY], ANSWER]).answer
    assert (chaos.fired, run.outcome) == (["llm_error"], "silent")
    assert [each["trueact.outcome"] for each in model_spans(telemetry)] == ["success", "silent"]


@rigs(every="form")
def test_the_guard_falls_back_to_another_model(rig):
    paid, spare = [], AGENTS[rig.framework].fallback([[PAY], ANSWER])
    agent = rig.agent(paying(paid), options={"guard": Guard(1, fallbacks=[spare])})
    transcript = agent.ask("Pay.", [ServiceError(503), AtTokenLimit("The paym")])
    assert (transcript.answer, paid) == (ANSWER, [("Acme Trading", 1250)])


@rigs(every="mode")
def test_the_guard_reports_when_no_reply_is_usable(rig, telemetry):
    agent = rig.agent(paying([]), options={"guard": Guard(2)})
    with pytest.raises(BadReply) as raised:
        agent.ask("Pay.", [AtTokenLimit("The paym"), AtTokenLimit("The payme"), ANSWER])
    assert (raised.value.problem, len(agent.heard)) == ("cut", 2)
    assert [each["trueact.outcome"] for each in model_spans(telemetry)] == ["reported"]


@rigs(every="mode case", cut=CUTS)
def test_cut_off_arguments_never_run_and_the_model_is_told(rig, cut):
    paid = []
    with trueact.run() as run:
        transcript = rig.agent(paying(paid)).ask("Pay.", [cut, [PAY], ANSWER])
    assert paid == [("Bolt", 7), ("Acme Trading", 1250)]
    told = [each.is_error for each in transcript.results if CUT_OFF in each.text]
    assert (told, transcript.answer, run.outcome) == ([True], ANSWER, "success")


@rigs(["bare"], every="mode")
def test_without_the_hook_cut_off_arguments_run(rig):
    paid = []
    with contextlib.suppress(Exception):
        rig.agent(paying(paid)).ask("Pay.", [CUTS["closed by the provider"], ANSWER])
    assert ("Acme Trading", 100) in paid


@rigs(["instrument"], needs="approval")
def test_a_cut_off_call_asks_for_no_approval(rig):
    paid, cut = [], AtTokenLimit([Use("pay", {"payee": "Acme Trading"})])
    transcript = rig.agent(paying(paid), gated=["pay"]).ask("Pay.", [cut, "I could not."])
    assert (transcript.answer.startswith("I could not."), paid) == (True, [])


@rigs(
    every="case",
    bad={
        "rejected": [Use("pay", {"amount": 12})],
        "cut": AtTokenLimit([Use("pay", '{"amount": 12')]),
    },
)
def test_a_call_that_never_ran_spoils_the_run_until_it_is_made_good(rig, bad):
    paid = []

    def pay(payee: str, amount: int) -> str:  # ADK misses a wrong type, but not a missing one.
        """Pay someone."""
        return paying(paid)(payee, amount)

    with trueact.run() as abandoned:
        rig.agent(pay).ask("Pay.", [bad, ANSWER])
    assert (paid, abandoned.outcome) == ([], "reported")
    with trueact.run() as mended:
        rig.agent(pay).ask("Pay.", [bad, [PAY], ANSWER])
    assert (paid, mended.outcome) == ([("Acme Trading", 1250)], "success")


@rigs(every="case", fault=["dates", "reorder", "distract", "correction"])
def test_noise_from_the_user_reaches_the_model_but_not_the_history(rig, fault):
    request = "Pay Acme Trading 1250 by 2026-03-14. Use the main account. Keep the receipt."
    agent = rig.agent(paying([]))
    with trueact.chaos.inject(f"user_{fault}") as chaos:
        agent.ask(request, [[PAY], ANSWER])
    assert set(chaos.fired) == {f"user_{fault}"}
    assert agent.heard[-1] != [request]
    assert "Acme Trading" in " ".join(agent.heard[-1])
    agent.ask("Thanks.", [ANSWER])
    assert agent.heard == [[request, "Thanks."]]
