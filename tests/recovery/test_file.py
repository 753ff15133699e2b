"""Reading and writing the rule file."""

import pytest

import trueact
from trueact import ConfigError
from trueact.recovery._file import dump_rules, load_rules
from trueact.recovery._rules import Rule

HEAD = 'format = 1\n[[rule]]\nid = "a"\n'
STOP = HEAD + 'when = {}\naction = "stop"\n'
BAD = {
    "is not a rule file": "",
    "has format 2": "format = 2",
    "is not TOML": "format =",
    "Did you mean 'rule'?": "format = 1\n[[rules]]",
    "under a [[rule]] line": "format = 1\n[rule]",
    "rule 'a': needs `when`": HEAD + 'action = "stop"',
    "`when` takes keys and values": HEAD + 'when = "timeout"\naction = "stop"',
    "Did you mean 'action'?": HEAD + 'when = {}\nacton = "stop"',
    "Did you mean 'retry'?": HEAD + 'when = {}\naction = "rerty"',
    "'when.famly'. Did you mean 'family'?": HEAD + 'when.famly = "timeout"\naction = "stop"',
    "Did you mean 'rate_limit'?": STOP + 'unless = [{ family = "ratelimit" }]',
    "Did you mean 'cost'?": STOP + 'changes = ["costs"]',
    "Did you mean 'count'?": STOP + "evidence.for.cuont = 1",
    "`unless` is a list": STOP + "unless = { failures = 2 }",
    "would never apply": STOP + "unless = [{}]",
    "goes in `when`": STOP + 'tool = "get"',
    "`wait` is for retry": STOP + "wait = 0",
    "call_first needs `tool`": STOP.replace("stop", "call_first"),
    "switch_tool needs `tool`": STOP.replace("stop", "switch_tool"),
    "use_cached needs `max_age`": STOP.replace("stop", "use_cached"),
    "a finite number": STOP.replace("stop", "use_cached") + "max_age = inf",
    "wait: Input should be": STOP.replace("stop", "retry") + "wait = nan",
    "two rules have the id 'a'": STOP + STOP.removeprefix("format = 1\n"),
}


@pytest.mark.parametrize("problem", BAD)
def test_a_mistake_is_named_in_one_line(problem, tmp_path):
    (path := tmp_path / "rules.toml").write_text(BAD[problem])
    with pytest.raises(ConfigError) as caught:
        trueact.instrument(rules=path)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(f"{path}: ")
    assert problem in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_rules_come_back_as_they_were_written(encoding, tmp_path):
    rules = [
        Rule(id="any", when={}, action="fix_arguments", arguments=["zip"]),
        Rule(
            id="full",
            when={"tool": "get_*", "message": 'é "x" \\ *', "is_write": False},
            unless=[{"failures": 3}],
            action="retry",
            wait=0,
            changes=["cost"],
            advice='a\n"evidence.for" = \x1b\n[[rule]]',
            verdict="helpful",
            evidence={"for": {"count": 3, "places": ["C:\\runs.jsonl:0:1"]}},
        ),
    ]
    (path := tmp_path / "rules.toml").write_text(dump_rules(rules), encoding, newline="\r\n")
    assert load_rules(path) == rules


def test_a_written_rule_is_easy_to_review():
    rule = Rule(
        id="a",
        when={"message": "C:\\runs"},
        action="stop",
        advice="Stop.\u202e",
        evidence={"for": {"count": 3}, "against": {"count": 1}},
    )
    assert dump_rules([rule]).splitlines()[2:] == [
        "[[rule]]",
        'id = "a"',
        "when = {message = 'C:\\runs'}",
        'action = "stop"',
        'advice = "Stop.\\U0000202e"',
        "evidence.for = {count = 3}",
        "evidence.against = {count = 1}",
    ]


def test_a_released_rule_that_switches_tools_with_a_max_age_still_opens(tmp_path):
    rule = STOP.replace("stop", "switch_tool") + 'tool = "mirror"\nmax_age = 60'
    (path := tmp_path / "rules.toml").write_text(rule)
    assert [(each.tool, each.max_age) for each in load_rules(path)] == [("mirror", 60)]
