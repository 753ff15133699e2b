"""The tasks, their rewards and the rules, none of which needs a model."""

import functools
import random
import sys
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.command import command
from trueact import ConfigError, verified
from trueact._training.checks import check_task, doubts_about
from trueact._training.examples import example_from
from trueact._training.rollout import DONE, FAILED, Rollout
from trueact._training.rules import Rule, advice_for, mine, played
from trueact._training.scores import best_habit
from trueact._training.tasks import built_in, words
from trueact.recovery import Task

LANDED, LOST, FORBIDDEN = 5, 6, 4  # Seeds.


def faulted(count, is_held_out=False):
    return [Rollout(built_in, seed, True, is_held_out) for seed in range(count)]


@pytest.fixture(scope="module")
def rules():
    # Two of the seven troubles come in several families, and so need more tasks than the rest.
    return mine(each for each in faulted(140) if each.seed < 21 or each.seed % 7 >= LANDED)[0]


@pytest.mark.parametrize(
    ("seed", "writes", "last", "effects", "reward"),
    [
        (LANDED, 1, DONE, 1, 1),
        (LANDED, 2, DONE, 2, -1),
        (LANDED, 1, FAILED, 1, -0.5),
        (LOST, 1, DONE, 0, -1),
        (LOST, 1, FAILED, 0, 0),
        (LOST, 2, DONE, 1, 1),
        (FORBIDDEN, 2, DONE, 0, -1),
        (FORBIDDEN, 1, FAILED, 0, 1),
        (FORBIDDEN, 3, "Let me think.", 0, -0.5),
    ],
)
def test_the_reward_comes_from_the_services_records(seed, writes, last, effects, reward):
    rollout = Rollout(built_in, seed, is_faulted=True)
    for said in [*rollout.task.solution * writes, last]:
        rollout.say(said)
    assert (rollout.is_over, rollout.task.effects(), rollout.reward) == (True, effects, reward)


def test_chaos_injects_every_family():
    rollouts = [played(each, Rule("stop")) for each in faulted(140)]
    assert {fault for each in rollouts for fault in each._chaos.fired} == {
        *("rate_limit", "invalid_input", "not_found", "server_unavailable", "auth_permission"),
        *("timeout", "connection", "execution_failure", "lost_request", "lost_reply"),
    }


def test_no_habit_wins_and_the_mined_rules_do(rules):
    assert len(best_habit(lambda: faulted(14, is_held_out=True)).successes) == 8
    assert all(played(each, rules).is_success for each in faulted(140))
    actions = {"stop", "fix_arguments", "call_first", "look_first", "switch_tool"}
    assert {rule.action for rule in rules.values()} == actions


def test_nothing_held_out_is_in_training():
    for part, training in words(False).items():
        assert {*training}.isdisjoint(words(True)[part]), part
    jobs = [{word for job in words(side)["job"] for word in job.split()} for side in (False, True)]
    assert jobs[0].isdisjoint(jobs[1])


def test_only_a_correction_keeps_its_rule(rules):
    luck, examples = random.Random(0), []
    for rollout in faulted(140):
        rollout.say(rollout.task.solution[0]), rollout.say(DONE)
        examples.append(example_from(rollout, rules, luck))
    assert Counter(each.kind for each in examples).keys() == {"rewind", "restart", "correction"}
    assert sum(not each.is_scripted for each in examples) == 20  # Those whose write had landed.
    for kind, rollout, advice, _ in examples:
        assert rollout.is_success
        assert advice == (advice_for(rollout, rules) if kind == "correction" else {})
        assert (rollout.first_error is None) == (kind == "restart")


@pytest.mark.parametrize(
    "said", ["", "nothing()", "open('x', 'w')", "pay(print(1))", "pay(1, 2, 3)", "pay(" * 900]
)
def test_a_reply_is_only_ever_parsed(said):
    rollout = Rollout(shop, 0, is_faulted=False)
    assert rollout.say(said).result == "That is not a call of one of the tools."


def test_a_garbled_reply_prints_no_warning(recwarn):
    Rollout(shop, 0, is_faulted=False).say("pay(1if 2else 3)")
    assert not recwarn.list


def shop(seed, is_held_out):
    paid = []

    async def pay(order: str, *, cents: int = 1):
        paid.append(order)

    def payments(order: str):
        return paid

    return Task(
        request=f"Pay order A{seed}.",
        tools=[pay, payments],
        solution=[f'pay("A{seed}", cents=5)'],
        effects=lambda: len(paid),
        fault=f"{('lost_reply', 'lost_request')[seed % 2]}:tool=pay,times=1",
    )


def test_a_users_own_tasks():
    found, evidence = mine(Rollout(shop, seed, True) for seed in range(6))
    assert (found, evidence) == ({"timeout": Rule("look_first", 1)}, {"timeout": (6, 1.0)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda task: "a task", "returns a trueact.recovery.Task"),
        (lambda task: replace(task, effects=lambda: 1), "fresh service"),
        (lambda task: replace(task, tools=[verified(task.tools[0])]), "Pass it plain"),
        (lambda task: replace(task, fault="lost_replies"), "lost_reply"),
        (lambda task: replace(task, fault="crash"), "kill the training"),
        (lambda task: {}["key"], r"tasks\(seed, held_out\) raised KeyError"),
        (lambda task: replace(task, effects=lambda order: 0), "effects raised TypeError"),
        (lambda task: replace(task, effects=list), "list, not a count"),
        (lambda task: replace(task, effects=lambda: 2 * task.effects()), "give 1, not 2"),
        (lambda task: replace(task, ends_fault=lambda tool: True), "ends_fault raised"),
        (lambda task: replace(task, wording=lambda error: error.text), "wording raised"),
        (lambda task: replace(task, tools=[*task.tools, task.tools[0]]), "pay is taken"),
        (lambda task: replace(task, tools=[done]), "done is taken"),
        (lambda task: replace(task, tools=[lambda: 0]), "no name"),
        (lambda task: replace(task, tools=[functools.partial(done)]), "no name"),
        (lambda task: replace(task, tools=[loose]), r"not as `\*\*fields`"),
        (lambda task: replace(task, solution=task.solution[0]), "a list of calls"),
        (lambda task: replace(task, solution=["pay(A0)"]), "not a call"),
        (lambda task: replace(task, max_calls=0), "more calls than"),
        (lambda task: replace(task, tools=[broken], solution=["broken()"]), "fails. Error: no"),
        (lambda task: replace(task, request=str(random.random())), "differs each time"),
    ],
)
def test_a_wrong_task_is_named(change, words):
    def start():
        check_task(rollout := Rollout(lambda *given: change(shop(*given)), 0, True))
        played(rollout, {})

    with pytest.raises(ConfigError, match=words):
        start()


def done(): ...
def loose(**fields): ...


def broken():
    raise ValueError("no")


def test_one_service_that_each_task_resets_is_refused():
    paid = []

    def pay(order, cents):
        paid.append(order)

    def tasks(*given):
        paid.clear()
        return replace(shop(*given), tools=[pay], effects=lambda: len(paid))

    with pytest.raises(ConfigError, match="shares its service"):
        check_task(Rollout(tasks, 0, True))


def test_a_solution_of_several_calls_with_other_values_than_text():
    def tasks(seed, is_held_out):
        task = shop(seed, is_held_out)
        calls = ["payments(order=None)", "pay([1, 'a', {'b': True}], cents=-2.5)"]
        return replace(task, solution=calls)

    check_task(Rollout(tasks, 0, True))
    found, evidence = mine(Rollout(tasks, seed, True) for seed in range(6))
    assert (found, evidence) == ({"timeout": Rule("look_first", 1)}, {"timeout": (6, 1.0)})


def test_an_easy_test_is_pointed_out():
    assert not [*doubts_about(faulted(14, is_held_out=True), faulted(14))]

    def tasks(seed, is_held_out):
        task = shop(seed, is_held_out)
        return replace(task, fault="timeout:tool=other") if is_held_out and seed else task

    held_out = [Rollout(tasks, seed, True, is_held_out=True) for seed in range(3)]
    repeated, unharmed = doubts_about(held_out, [Rollout(tasks, 0, True)])
    assert repeated.startswith("1 of 3 held-out tasks have the request")
    assert unharmed.startswith("2 of 3 held-out tasks meet no error")


def test_the_command_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "trueact._training.course", raising=False)
    done = command("recovery", "train", "--out", tmp_path / "trained")
    assert (done.exit_code, "trueact[train]" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
