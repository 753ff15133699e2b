"""What every framework's model hook must do, on the real framework with a scripted model."""

import contextlib
import json
import time

import pytest

import trueact
from tests.frameworks.contract import AtTokenLimit, Use
from tests.frameworks.test_conformance import AGENTS, HOOKED, Rig
from trueact.chaos._faults import AGENTCHAOS, ServiceError
from trueact.models import BadReply, Guard
from trueact.models._cut_off import CUT_OFF

pytest_plugins = ["tests.support.telemetry"]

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


def rigs(forms=HOOKED, *, every_mode=False):
    found = [
        Rig(name, mode, "def", form)
        for name, agent in AGENTS.items()
        if agent.has_model_hook
        for mode in (agent.modes if every_mode else ["async"])
        for form in forms
        if agent.has_native_form or form not in ("native", "both")
    ]
    return pytest.mark.parametrize("rig", found, ids=str)


def paying(paid):
    def pay(payee: str = "everybody", amount: int = 100) -> str:
        """Pay someone."""
        paid.append((payee, amount))
        return "Paid."

    return pay


def said(reply):
    return reply.text, [json.loads(call.arguments or "{}") for call in reply.calls]


def model_spans(telemetry):
    return [
        span.attributes
        for span in telemetry.spans()
        if span.attributes.get("gen_ai.operation.name") in ("chat", "generate_content")
        and "trueact.outcome" in span.attributes
    ]


# Given the text and the calls' arguments that the agent got.
EFFECTS = {
    "llm_error": lambda text, calls: "500" in text,
    "llm_timeout": lambda text, calls: "TIMEOUT" in text,
    "llm_empty": lambda text, calls: (text, calls) == ("", []),
    "llm_truncate": lambda text, calls: text and ANSWER[:20].startswith(text),
    "llm_corrupt": lambda text, calls: len(text) > len(ANSWER) and not text.isascii(),
    "llm_schema": lambda text, calls: "error" in json.loads(text),
    "tool_error": lambda text, calls: calls == [{}],
    "tool_timeout": lambda text, calls: "TIMEOUT" in text and not calls,
    "tool_empty": lambda text, calls: (text, calls) == ("", []),
    "tool_truncate": lambda text, calls: calls[0]["payee"] in ("Acm", "Acme"),
    "tool_corrupt": lambda text, calls: len(calls[0]["payee"]) == len("Acme Trading"),
    "tool_schema": lambda text, calls: calls[0] and "payee" not in calls[0],
    "compound_api_degradation": lambda text, calls: "503" in text,
    "compound_content_filter": lambda text, calls: "FILTERED" in text,
    "compound_max_tokens": lambda text, calls: len(text) > 20 and ANSWER.startswith(text),
    "compound_proxy_html": lambda text, calls: text.startswith("<html>"),
    "compound_stale_cache": lambda text, calls: text == f"{ANSWER} 0",
    "compound_stale_data": lambda text, calls: list(calls[0]) == ["city"],
    "compound_wrong_entity": lambda text, calls: list(calls[0]) == ["city"],
}
HITS = {"": [0, 1, 2, 3], "times=1": [0], "times=3": [0, 1, 2]}
HITS |= {f"at={place + 1}": [place] for place in range(3)}


@rigs(["instrument"])
@pytest.mark.parametrize("family", ["llm", "tool", "compound"])
def test_each_agentchaos_fault_fires_and_has_its_effect(rig, family):
    for name, (kind, when) in AGENTCHAOS.items():
        if not name.startswith(family) or kind not in EFFECTS:
            continue
        on_calls = family == "tool" or kind.endswith(("stale_data", "wrong_entity"))
        agent, got = rig.agent(paying([])), []
        spec = f"{name}:delay=0" if kind == "compound_api_degradation" else name
        with trueact.chaos.inject(spec) as chaos:
            while len(got) < 4 or (when.startswith("p=") and not chaos.fired and len(got) < 60):
                places = range(len(got), len(got) + 4 - len(got) % 4)
                steps = [[PAY] if on_calls else f"{ANSWER} {place}" for place in places]
                try:
                    agent.ask(f"Pay bill {len(got)}.", [*steps, *[ANSWER] * 20])
                    got += agent.replies[: len(steps)]
                except Exception:  # A framework may give up on such a reply.
                    if not agent.replies:
                        raise
                    got += agent.replies[: len(steps)]
                    agent = rig.agent(paying([]))
        hits = [
            place
            for place, reply in enumerate(got)
            if said(reply) != (("", [PAY.arguments]) if on_calls else (f"{ANSWER} {place}", []))
        ]
        assert set(chaos.fired) == {name}
        assert hits == HITS[when] if when in HITS else hits, name
        assert all(EFFECTS[kind](*said(got[place])) for place in hits), (name, got)


@rigs(["instrument"])
def test_a_slow_reply_comes_late_and_whole(rig):
    agent, began = rig.agent(paying([])), time.monotonic()
    with trueact.chaos.inject("compound_slow_response:delay=0.3") as chaos:
        assert agent.ask("Pay.", [ANSWER]).answer == ANSWER
    assert time.monotonic() - began >= 0.3
    assert chaos.fired == ["compound_slow_response"]


@rigs([*HOOKED, "both"], every_mode=True)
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


@rigs([*HOOKED, "both"])
def test_an_unguarded_fault_fires_once_a_call_and_is_silent(rig, telemetry):
    agent = rig.agent(paying([]))
    with trueact.chaos.inject("llm_error") as chaos, trueact.run() as run:
        assert "500" in agent.ask("Pay.", [[PAY], ANSWER]).answer
    assert (chaos.fired, run.outcome) == (["llm_error"], "silent")
    assert [each["trueact.outcome"] for each in model_spans(telemetry)] == ["success", "silent"]


@rigs()
def test_the_guard_falls_back_to_another_model(rig):
    paid, spare = [], AGENTS[rig.framework].fallback([[PAY], ANSWER])
    agent = rig.agent(paying(paid), options={"guard": Guard(1, fallbacks=[spare])})
    transcript = agent.ask("Pay.", [ServiceError(503, {}), AtTokenLimit("The paym")])
    assert (transcript.answer, paid) == (ANSWER, [("Acme Trading", 1250)])


@rigs(every_mode=True)
def test_the_guard_reports_when_no_reply_is_usable(rig, telemetry):
    agent = rig.agent(paying([]), options={"guard": Guard(2)})
    with pytest.raises(BadReply) as raised:
        agent.ask("Pay.", [AtTokenLimit("The paym"), AtTokenLimit("The payme"), ANSWER])
    assert (raised.value.problem, len(agent.heard)) == ("cut", 2)
    assert [each["trueact.outcome"] for each in model_spans(telemetry)] == ["reported"]


@rigs(every_mode=True)
def test_cut_off_arguments_never_run_and_the_model_is_told(rig):
    for case, cut in CUTS.items():
        paid = []
        with trueact.run() as run:
            transcript = rig.agent(paying(paid)).ask("Pay.", [cut, [PAY], ANSWER])
        assert paid == [("Bolt", 7), ("Acme Trading", 1250)], case
        told = [each.is_error for each in transcript.results if CUT_OFF in each.text]
        assert (told, transcript.answer, run.outcome) == ([True], ANSWER, "success"), case


@rigs(["bare"], every_mode=True)
def test_without_the_hook_cut_off_arguments_run(rig):
    paid = []
    with contextlib.suppress(Exception):
        rig.agent(paying(paid)).ask("Pay.", [CUTS["closed by the provider"], ANSWER])
    assert ("Acme Trading", 100) in paid


@rigs(["instrument"])
def test_a_cut_off_call_asks_for_no_approval(rig):
    if "approval" not in AGENTS[rig.framework].abilities:
        return
    paid, cut = [], AtTokenLimit([Use("pay", {"payee": "Acme Trading"})])
    transcript = rig.agent(paying(paid), gated=["pay"]).ask("Pay.", [cut, "I could not."])
    assert (transcript.answer, paid) == ("I could not.", [])


@rigs()
@pytest.mark.parametrize(
    "bad",
    [[Use("pay", {"amount": "plenty"})], AtTokenLimit([Use("pay", '{"amount": 12')])],
    ids=["rejected", "cut"],
)
def test_a_call_that_never_ran_spoils_the_run_until_it_is_made_good(rig, bad):
    paid = []
    with trueact.run() as abandoned:
        rig.agent(paying(paid)).ask("Pay.", [bad, ANSWER])
    assert (paid, abandoned.outcome) == ([], "silent")
    with trueact.run() as mended:
        rig.agent(paying(paid)).ask("Pay.", [bad, [PAY], ANSWER])
    assert (paid, mended.outcome) == ([("Acme Trading", 1250)], "success")


@rigs()
@pytest.mark.parametrize("fault", ["dates", "reorder", "distract", "correction"])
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
