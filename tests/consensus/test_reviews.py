"""The review queue, in each kind of ledger and from the command line."""

import asyncio
import json
import pickle
import signal
import threading

import pytest
from pydantic import SecretStr

import trueact
from tests.consensus.test_panel import Says, panel_of
from tests.ledger.workers import forked, status_of
from tests.support import servers
from tests.support.command import command
from tests.support.flavours import eventually, in_background
from trueact import ConfigError, LedgerError, Refused, calls
from trueact._ledger.urls import current_ledger
from trueact.consensus import (
    Decision,
    NeedsReview,
    Panel,
    TrackRecord,
    Vote,
    find_reviews,
    get_review,
    resolve_review,
)


def queued(panel, question="q", tenant=None):
    with trueact.run(tenant=tenant), pytest.raises(NeedsReview, match="no answer yet") as error:
        panel.ask(question)
    return pickle.loads(pickle.dumps(error.value)).reference


def cli(*arguments, status=0):
    result = command("reviews", *arguments)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(params=["sqlite", "postgres", "valkey"])
def any_ledger(request):
    if request.param == "sqlite":
        yield
        return
    with getattr(servers, request.param)() as server:
        trueact.configure(ledger=server.url)
        yield
        current_ledger().close()


def test_a_question_queues_once_and_a_persons_answer_holds_for_its_tenant(any_ledger):
    together = threading.Barrier(4, timeout=20)

    def late(question):
        together.wait()
        return "no"

    askers = [in_background(queued, panel_of("yes", late), "q", "acme") for _ in range(4)]
    [reference] = {each.result() for each in askers}
    [review] = find_reviews()
    assert (review.id, review.votes) == (reference, (Vote("a", "yes"), Vote("b", "no")))
    assert len(review.history) == 1

    unanimous = panel_of("yes", "yes")
    assert queued(unanimous, tenant="acme") == reference  # Asking again cannot dodge the person.
    resolve_review(reference[:8], "no")
    for tenant, answer in [("acme", "no"), ("other", "yes"), (None, "yes")]:
        with trueact.run(tenant=tenant):
            assert unanimous.ask("q").answer == answer
    with trueact.run(tenant="acme"):
        assert panel_of("yes", name="another").ask("q").answer == "yes"
    assert (calls.find("all"), calls.paused(), calls.purge(0), find_reviews()) == ([], {}, 0, [])
    assert len(find_reviews(include_resolved=True, tenant="acme")) == 1
    trueact.configure(namespace="elsewhere")
    assert find_reviews(include_resolved=True) == []


def test_a_review_outlives_kill_9_and_is_resolved_from_the_command_line(tmp_path):
    def ask_and_die():
        with pytest.raises(NeedsReview) as error:
            Panel({"a": lambda _: 41, "b": lambda _: 42}).ask("6 x 7?\x1b[2J")
        (tmp_path / "reference").write_text(error.value.reference)
        signal.raise_signal(signal.SIGKILL)

    assert status_of(forked(ask_and_die)) == -signal.SIGKILL
    reference = (tmp_path / "reference").read_text()
    assert [each["id"] for each in json.loads(cli("list", "--json"))] == [reference]
    for shown in (cli("list"), cli("show", reference[:6])):
        assert "6 x 7?" in shown
        assert "\x1b" not in shown
    assert "cannot be empty" in cli("resolve", reference, "null", status=2)
    assert "No review" in cli("show", "0" * 32, status=2)
    cli("resolve", reference, "41", "--by", "ann")
    assert "by ann" in cli("resolve", reference, "42", status=2)
    assert json.loads(cli("resolve", reference, "42", "--force", "--json"))["answer"] == 42
    assert cli("list") == "No waiting reviews.\n"

    agent, record = Says(), TrackRecord()
    panel = panel_of(agent, record=record)
    assert (panel.ask("6 x 7?\x1b[2J").answer, agent.heard) == (42, [])
    panel.learn(get_review(reference))
    assert record.weight(Vote("b", 0)) > record.weight(Vote("a", 0))


def test_a_tie_is_never_an_answer_and_an_open_review_teaches_nothing():
    panel = panel_of("yes", "no", min_margin=0)
    with pytest.raises(ConfigError, match="has been resolved"):
        panel.learn(get_review(queued(panel)))


def test_an_answer_lapses_with_the_retention_but_a_question_does_not():
    trueact.configure(retention=0.01)
    panel = panel_of("yes", "no")
    waiting = queued(panel, "left open")
    answered = resolve_review(queued(panel), "yes")
    eventually(lambda: current_ledger().expired(5))
    assert current_ledger().expired(5) == [answered.id]
    assert queued(panel) == answered.id
    assert [each.id for each in find_reviews()] == [waiting, answered.id]


def test_a_queue_that_cannot_be_written_is_loud():
    with servers.valkey() as server:
        trueact.configure(ledger=server.url)
        with pytest.raises(LedgerError, match="could not be queued"):
            panel_of("yes", lambda question: server.kill() or "no").ask("q")


def test_secrets_never_reach_the_ledger(tmp_path):
    question = {"api_key": "hunter2", "card": SecretStr("4242-4242"), "note": "try hunter2"}
    review = get_review(queued(panel_of("use hunter2", "4242-4242"), question))
    assert review.question["note"] == "try **********"
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))
    assert b"try ****" in stored
    assert b"hunter2" not in stored
    assert b"4242-4242" not in stored


@pytest.mark.parametrize("question", ["x" * 40_000, "\ud800\x00", float("nan")], ids=type)
def test_awkward_questions_can_be_queued_and_shown(question):
    assert "AGENT" in cli("show", queued(panel_of("yes", "no"), question))


def test_a_yes_covers_one_tool_and_its_arguments_whose_secrets_stay_out(flavour, tmp_path):
    sent, agent = [], Says("yes")
    panel = panel_of(agent, "no")
    approves = (panel.approves_async if flavour.is_async else panel.approves)("Due?")

    def tool(name):
        def body(pin, memo="", cls="economy"):
            sent.append(name)

        async def async_body(pin, memo="", cls="economy"):
            body(pin)

        guard = trueact.verified(name=name, precondition=approves, secrets="pin")
        if flavour.is_async:
            guarded = guard(async_body)
            return lambda *arguments: asyncio.run(guarded(*arguments))
        return guard(body)

    def refused(call, *arguments):
        with trueact.run(), pytest.raises(Refused, match="waiting for a person"):
            call(*arguments)

    refund, charge, memo = (
        tool(f"refund{flavour.is_async}"),
        tool(f"charge{flavour.is_async}"),
        "is x7319",
    )
    refused(refund, "x7319", memo)
    [review] = find_reviews()
    assert review.question["arguments"]["memo"] == "is **********"
    assert agent.heard[0]["arguments"]["pin"] == "**********"
    assert b"x7319" not in b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))

    resolve_review(review.id, "yes")
    refused(charge, "x7319", memo)
    refused(refund, "x0000", memo)
    refused(refund, "x7319", memo, "first")
    with trueact.run():
        refund("x7319", memo)
    assert sent == [f"refund{flavour.is_async}"]


@pytest.mark.parametrize("method", ["cp-wbft", "cp-wbft-prompt"])
def test_the_exchange_does_not_hide_a_narrow_lead_from_review(method):
    doubters = [Says("no", 0.89), Says("no", 0.89)]
    queued(panel_of(Says("yes", 0.9), *doubters, method=method))
    clear = panel_of(Says("yes", 0.85), Says("no", 0.6), Says("no", 0.6), method=method).ask("r")
    assert (clear.answer, clear.margin) == ("yes", 0.25)


def test_a_confident_minority_cannot_win_by_the_benching_of_those_who_admit_doubt():
    panel = panel_of(*[Says("wrong", 1.0)] * 2, *[Says("right", 0.4)] * 3, min_margin=0)
    assert {panel.ask(number).answer for number in range(12)} == {"right"}


def test_a_review_cannot_be_reached_as_a_call():
    reference = queued(panel_of("yes", "no"))
    for name in (reference, reference[:8]):
        shown = command("calls", "show", name)
        assert (shown.exit_code, f"`trueact reviews show {reference}`" in shown.stderr) == (2, True)
    assert command("calls", "list").output.count(reference[:8]) == 0


def test_a_dispute_recalls_neither_an_agent_that_is_down_nor_one_proven_wrong():
    down, liar = Says(OSError()), Says("no", 1.0)
    panel = panel_of("yes", "yes", "no", down, liar, min_margin=0, cooldown=3600)
    for number in range(8):
        panel.learn(Decision("yes", 1, (Vote("a", "yes"), Vote("e", "no"))), "yes")
        panel.ask(number)
    asked = len(down.heard), len(liar.heard)
    assert len(panel.ask("q").votes) == 3
    assert (len(down.heard), len(liar.heard)) == asked
