"""`trueact recovery test`: its interval, its verdicts, and planted rules on real processes."""

import json
import sys
from math import comb
from pathlib import Path

import pytest

from tests.support.command import command
from tests.support.trials import start_trials_quickly
from trueact._core.statistics import fewest_gains, paired
from trueact._mining import proof as _proof
from trueact._mining.verdicts import write_verdicts
from trueact._traces.model import Step
from trueact.campaign import Trial
from trueact.chaos._spec import parse
from trueact.recovery._file import load_rules
from trueact.recovery._rules import Rule

# A scripted agent. It needs the latest price; the banner is only decoration.
AGENT = """
import sys, trueact
from trueact._agents.dispatch import Request, dispatch

shop = {"banner": "Sale", "price": "$10"}
read = trueact.Policy(kind="read", retry=trueact.Retry(attempts=1))
trueact.instrument(policies={"*": read}, rules="rules.toml")

def ask(name):
    return dispatch(Request(name, {}), lambda _: shop[name]).value

with trueact.run() as run:
    ask("banner"), ask("price")
    shop["price"] = "$12"
    if (price := ask("price")) is None:
        run.notice()
sys.exit("$12" not in str(price))
"""
RULES = """\
# Reviewed in May.
format = 1

[[rule]]
id = "good"  # Keep this one.
when = { tool = "price", family = "timeout" }
action = "retry"
wait = 0

[[rule]]
id = "lucky"
verdict = 'helpful'  # It looked so.
when = { tool = "banner", family = "timeout" }
action = "retry"
wait = 0
evidence = { for = { count = 500 }, against = { count = 0 } }

[[rule]]
id = "stale"
when = { tool = "price" }
action = "use_cached"
max_age = 3600
"""


@pytest.fixture(autouse=True)
def rule_file(in_scratch):
    Path("rules.toml").write_text(RULES)
    return Path("rules.toml")


def prove(options, *words):
    return command("recovery", "test", *options.split(), "--", *words)


def test_planted_rules_from_end_to_end(rule_file, monkeypatch):
    start_trials_quickly(monkeypatch)
    faults = "--fault timeout:times=1,tool=banner --fault timeout:at=2,tool=price"
    result = prove(f"rules.toml --seeds 7 --json --write {faults}", sys.executable, "-c", AGENT)
    assert result.exit_code == 1, result.output
    good, lucky, stale = json.loads(result.stdout)["rules"]
    keys = ("verdict", "pairs", "finished_after_recovery", "wrong_fallback")
    assert [good[key] for key in keys] == ["helpful", 7, 1, 0]
    assert [lucky[key] for key in keys] == ["unproven", 7, 1, 0]
    assert [stale[key] for key in keys] == ["harmful", 7, 0, 1]
    assert (stale["passed"]["difference"], stale["silent"]["difference"]) == (0, 1)
    assert "TRUEACT_RULES=" in stale["replay"]
    assert rule_file.read_text() == (
        RULES.replace("'helpful'", '"unproven"')
        .replace("this one.\n", 'this one.\nverdict = "helpful"\n')
        .replace('"stale"\n', '"stale"\nverdict = "harmful"\n')
    )


def test_no_rule_ever_applies(rule_file):
    result = prove("rules.toml --seeds 1 --write", "sh", "-c", "echo No API key; exit 3")
    assert result.exit_code == 2
    assert "good: It never applied: no call of price ended in an error." in result.stdout
    assert "  No API key" in result.stderr
    assert "No rule ever applied" in result.stderr
    assert rule_file.read_text() == RULES


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("missing.toml", "missing.toml"),
        ("empty.toml", "has no rules"),
        ("uneven.toml --write", "cannot mark uneven.toml and keep its layout"),
        ("rules.toml --seeds 0", "seeds"),
        ("rules.toml --jobs 0", "--jobs"),
        ("rules.toml --timeout 0", "timeout"),
        ("rules.toml --fault timeuot", "timeuot"),
    ],
)
def test_bad_usage_runs_nothing(options, cause):
    Path("empty.toml").write_text("format = 1")
    Path("uneven.toml").write_text(RULES.replace("[[rule]]", "[[ rule ]]", 1))
    result = prove(options, "touch", "ran")
    assert (result.exit_code, Path("ran").exists()) == (2, False)
    assert cause in result.stderr


def rule(**when):
    return Rule(id="r", when=when, action="retry")


def trial(outcome, how=None, ending="", error="504"):
    steps, recoveries = (Step("tool", "stock", error=error),), (("retry", how),) if how else ()
    return Trial(
        fault=None, seed=1, outcome=outcome, steps=steps, recoveries=recoveries, ending=ending
    )


GAIN = trial("reported"), trial("success", "applied")
LOSS = trial("success"), trial("reported", "advised")
HIDDEN = trial("reported"), trial("silent", "applied")
UNAIDED = trial("reported"), trial("success")
OVERRULED = trial("reported"), trial("success", "overruled")
UNLIKE = trial("silent", error=None), trial("success", "applied")
AS_TEXT = trial("silent", error=None), trial("success", "advised", error=None)
STALLED = trial("success"), trial("aborted", ending="time limit")


@pytest.mark.parametrize(
    ("pairs", "among", "verdict", "reason"),
    [
        ([GAIN] * 6, 1, "helpful", "only with it: 6"),
        ([GAIN] * 5 + [UNAIDED] * 20, 1, "unproven", "at least 6"),
        ([GAIN] * 6, 2, "unproven", "at least 7"),
        ([GAIN] * 7 + [LOSS], 1, "unproven", "only without it: 1"),
        ([LOSS] * 6, 1, "harmful", "only without it: 6"),
        ([STALLED] * 6, 1, "harmful", "only without it: 6"),
        ([GAIN] * 20 + [HIDDEN] * 6, 1, "harmful", "Silent"),
        ([GAIN] * 20 + [HIDDEN], 1, "unproven", "hiding"),
        ([UNAIDED] * 9, 1, "unproven", "never applied: in 9 pairs"),
        ([OVERRULED] * 9, 1, "unproven", "may have taken effect"),
        ([UNLIKE] * 9, 1, "unproven", "in both runs"),
        ([AS_TEXT] * 6, 1, "helpful", "only with it: 6"),
    ],
)
def test_verdicts(pairs, among, verdict, reason):
    proof = _proof.weigh(rule(), [], pairs, among)
    assert proof.verdict == verdict
    assert reason in proof.reason


@pytest.mark.parametrize(("protection", "is_hinted"), [("none", True), ("read", False)])
def test_a_mined_retry_says_when_its_tool_is_not_declared_a_read(protection, is_hinted):
    mined = Rule(id="r", when={}, unless=[{"is_write": True}], action="retry")
    step = Step("tool", "stock", error="504", protection=(protection,))
    failed = Trial(fault=None, seed=1, outcome="reported", steps=(step,))
    assert ('kind="read"' in _proof.weigh(mined, [], [(failed, failed)], 1).reason) == is_hinted


def test_faults_come_from_when_and_share_no_seed():
    rules = [
        rule(family="rate_limit", tool="get_*"),
        rule(family="rate_limit", tool="get_*", message="quota"),
        rule(family="business_rule"),
        rule(family="timeout", tool="a,b;c=d"),
    ]
    limited, both, clean, timeouts = _proof.plan(rules, [], 1)
    assert limited == [("rate_limit:p=0.7,tool=get_*", 1)]
    assert (clean, both) == ([(None, 2)], limited + clean)
    faults = [(f.kind.name, f.tool, seed) for spec, seed in timeouts for f in parse(spec)]
    assert faults == [("timeout", "a?b?c?d", 3), ("lost_reply", "a?b?c?d", 4)]


def test_writing_keeps_all_else_and_passes_over_an_edited_rule(rule_file):
    decoy = 'advice = """\nid = "good"\nverdict = "helpful"\n"""\nid = "good"'
    text = "\ufeff" + RULES.replace('id = "good"', decoy).replace("\n", "\r\n")
    rule_file.write_bytes(text.encode())
    verdicts = dict.fromkeys(load_rules(rule_file), "harmful")
    rule_file.write_bytes((text := text.replace("3600", "60")).encode())
    write_verdicts(rule_file, verdicts)
    text = text.replace("'helpful'", '"harmful"').replace("one.", 'one.\r\nverdict = "harmful"')
    assert rule_file.read_bytes() == text.encode()


def test_the_interval_agrees_with_r():
    """exact2x2::mcnemarExactDP(x = 1, m = 14, n = 30)"""
    assert paired(1, 13, 30) == pytest.approx((-0.6080, -0.1313), abs=0.001)


@pytest.mark.parametrize(("n", "among"), [(1, 1), (6, 1), (8, 4)])
def test_the_interval_by_enumeration(n, among):
    found = {(g, x): paired(g, x, n, among) for g in range(n + 1) for x in range(n + 1 - g)}
    tail = 0.025 / among
    for (g, x), (low, _) in found.items():
        assert (low > 0) == (sum(comb(g + x, k) for k in range(x + 1)) / 2 ** (g + x) < tail)
        assert x or (low > 0) == (g >= fewest_gains(among))
    for up, down in ((a / 20, b / 20) for a in range(21) for b in range(21 - a)):
        missed = sum(
            comb(n, g) * comb(n - g, x) * up**g * down**x * abs(1 - up - down) ** (n - g - x)
            for (g, x), (low, high) in found.items()
            if not low <= up - down <= high
        )
        assert missed <= 2 * tail


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            '[[rule]]\n  id = "a"\n  action = "stop"\n  when.tool = "t"\n\n# The end.\n',
            '[[rule]]\n  id = "a"\n  verdict = "helpful"\n  action = "stop"\n  when.tool = "t"\n'
            "\n# The end.\n",
        ),
        (
            '[[rule]]\naction = "stop"\nwhen = {}\nid = "a" ',
            '[[rule]]\naction = "stop"\nwhen = {}\nid = "a" \nverdict = "helpful"\n',
        ),
        (
            'rule = [{id = "a", when = {}, action = "stop", verdict = "harmful"}]  # Mine.',
            'rule = [{id = "a", when = {}, action = "stop", verdict = "helpful"}]  # Mine.',
        ),
    ],
    ids=["dotted key last", "id last", "inline"],
)
def test_where_a_verdict_goes(rule_file, before, after):
    rule_file.write_text(f"format = 1\n{before}")
    write_verdicts(rule_file, dict.fromkeys(load_rules(rule_file), "helpful"))
    assert rule_file.read_text() == f"format = 1\n{after}"
