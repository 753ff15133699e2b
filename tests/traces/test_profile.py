import contextlib
from collections import Counter

import pytest

import trueact
from tests.support.command import command
from tests.traces.agents import unlabelled
from trueact import Retry, chaos, verified
from trueact.models import guarded

pytestmark = pytest.mark.usefixtures("trueact_sandbox")

CALLS = 200


def tool():
    done = set()

    @verified(postcondition=lambda n: n in done, settle=0, retry=Retry(attempts=1))
    def pay(n: int) -> None:
        done.add(n)

    return pay


def model():
    @guarded(attempts=1)
    def answer(question):
        call = {"id": question, "function": {"name": "pay", "arguments": '{"to": "Alberta"}'}}
        message = {"content": f"The answer to question {question} is written out in this sentence."}
        message = {"tool_calls": [call]} if int(question) % 2 else message
        return {"object": "chat.completion", "choices": [{"message": message}]}

    return lambda n: answer(str(n))


def fired(spec, seed, call, count=CALLS):
    with chaos.inject(spec, seed) as injected:
        for n in range(count):
            with contextlib.suppress(Exception), trueact.run():
                call(n)
    return Counter(injected.fired)


@pytest.mark.parametrize(
    ("make", "spec"),
    [
        (tool, "rate_limit:p=0.4;lost_request:p=0.3;no_op:p=0.3;lost_reply:p=0.6"),
        (model, "http_429:p=0.3;llm_error:p=0.5;llm_corrupt:p=0.6;cut_arguments:p=0.5"),
    ],
)
def test_the_round_trip(spans, monkeypatch, make, spec):
    first = fired(spec, 1, make())
    result = command("chaos", "profile", unlabelled(spans))
    monkeypatch.delenv("TRUEACT_SPANS")
    second = fired(result.stdout, 2, make(), 3 * CALLS)

    assert len(first) == 4
    for fault, count in first.items():
        assert f"{fault} in {count} of {CALLS} attempts" in result.stderr
        # Plain shares, which ignore the faults drawn before, would miss by up to 70%.
        assert second[fault] / 3 == pytest.approx(count, rel=0.2)


@pytest.mark.parametrize(
    "name", ["a,b;c=d", "it's #1\u2028", "get[*]?", "m:7b/\u691c", "x://u:p@h"]
)
def test_a_name_that_the_syntax_cannot_hold(spans, name):
    def named(name):
        return verified(name=name, kind="read", retry=Retry(attempts=1))(lambda n: n)

    odd, plain = named(name), named("getter")
    fired("not_found", 1, odd, 1)
    spec = command("chaos", "profile", spans).stdout

    assert (spec.count("not_found"), spec.count(";"), spec.count("\n")) == (1, 0, 1)
    assert fired(spec, 1, odd, 1) == {"not_found": 1}
    assert not fired(spec, 1, plain, 1)


def test_a_failure_that_chaos_has_no_fault_for(spans):
    @verified(kind="read")
    def divide(n):
        return 1 / n

    fired("off", 1, divide, 2)
    result = command("chaos", "profile", spans)

    assert result.stdout == "off\n"
    assert "other in 1 of 2 attempts" in result.stderr
    assert "cannot inject" in result.stderr
