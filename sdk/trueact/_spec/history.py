"""The order and argument rules, as a question about one call and those before it.

Audits and live calls both ask it here. Each call costs the same, however many came before.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from trueact._spec.rules import Rule, is_among
from trueact._values.contents import leaves, parsed

Arguments = Mapping[str, Any]
Mark = tuple[str, str, int]  # A rule's id, one of its keys, and its `same` values.


class Past(NamedTuple):
    """What came before a call, among those that agree with it on a rule's `same`."""

    possible: Callable[[str], int]  # Calls that may be done, of the tools under a key of the rule.
    met: bool | None  # By the latest call that succeeded.
    previous: str | None


def is_about_one_call(rule: Rule) -> bool:
    """Whether earlier calls are all that it takes to judge a call by this rule."""
    kinds = ("transition", "forbidden_edge", "argument")
    return rule.kind in kinds and not (rule.needs_judge or rule.followed_by or rule.confirmed)


class History:
    """What the rules need to know of a trace's calls so far. It keeps no argument or result."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = [rule for rule in rules if is_about_one_call(rule)]
        self.previous: str | None = None
        self._possible: Counter[Mark] = Counter()  # Calls that are running, in doubt or done.
        self._met: dict[Mark, bool] = {}  # By the latest call that succeeded.

    def rules_for(self, tool: str) -> list[Rule]:
        return [rule for rule in self._rules if applies(rule, tool)]

    def began(self, tool: str, arguments: Arguments) -> list[Mark]:
        """Count a call as possibly done, until `discount` is given what this returns."""
        self.previous = tool
        marks = [
            _mark(rule, key, arguments)
            for rule in self._rules
            if rule.kind == "transition" and not rule.requires
            for key in ("tool", "excludes", "not_after")
            if is_among(tool, getattr(rule, key))
        ]
        self._possible.update(marks)
        return marks

    def discount(self, marks: list[Mark]) -> None:
        self._possible.subtract(marks)

    def succeeded(self, tool: str, arguments: Arguments, result: str) -> None:
        for rule, known, is_met in conditions(self._rules, tool, arguments, result):
            self._met[_mark(rule, "met", known)] = is_met

    def objection(self, rule: Rule, tool: str, arguments: Arguments) -> tuple[str, str] | None:
        same = same_values(rule, arguments)
        met = self._met.get((rule.id, "met", same))
        past = Past(lambda key: self._possible[rule.id, key, same], met, self.previous)
        return objection(rule, tool, arguments, past)


def applies(rule: Rule, tool: str) -> bool:
    return is_among(tool, rule.tool + rule.to + rule.excludes)


def conditions(
    rules: Iterable[Rule], tool: str, arguments: Arguments, result: str
) -> Iterator[tuple[Rule, Arguments, bool]]:
    """Each rule that asks for this success, what it was about, and whether its result will do."""
    rules = [rule for rule in rules if is_among(tool, rule.requires + rule.result_of)]
    value = parsed(result) if any(rule.same or rule.field for rule in rules) else None
    known = with_result(arguments, value)
    return ((rule, known, rule.field is None or _fits(rule, value)) for rule in rules)


def objection(rule: Rule, tool: str, arguments: Arguments, past: Past) -> tuple[str, str] | None:
    """How the call breaks a rule that `applies`, and what to do instead. Quotes no value."""
    same = f" with the same {' and '.join(rule.same)}" if rule.same else ""
    give_up = "Do not repeat it. Tell the user that it is not allowed."
    if needed := rule.requires or rule.result_of:
        if past.met is None:
            first = f"{either(needed)}{same}"
            advice = f"First call {first} and wait for its result, then make this call again."
            return f"{tool} came with no earlier successful {first}.", advice
        wrong = f"{tool} came when {rule.field} in the latest {either(needed)} ruled it out."
        return None if past.met else (wrong, give_up)
    if rule.kind == "argument":
        problem = _wrong_argument(rule, arguments)
        advice = "Use arguments that keep the rule, or tell the user that it is not allowed."
        return (f"In {tool}, {problem}.", advice) if problem else None
    if rule.to:
        is_edge = past.previous is not None and is_among(past.previous, rule.from_)
        return (f"{tool} came straight after {past.previous}.", give_up) if is_edge else None
    if rule.at_most is not None:
        is_over = past.possible("tool") >= rule.at_most
        over = f"{tool} went over the limit of {rule.at_most}{same}."
        return (over, give_up) if is_over else None
    conflicting = "not_after" if rule.not_after else "excludes"
    if not is_among(tool, rule.tool):
        conflicting = "tool"
    if past.possible(conflicting) > 0:
        return f"{tool} came after {either(getattr(rule, conflicting))}{same}.", give_up
    return None


def either(globs: tuple[str, ...]) -> str:
    return " or ".join(globs)


def finds(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None


def with_result(arguments: Arguments, result: object) -> Arguments:
    """The call that makes a thing has its id only in the result."""
    return {**result, **arguments} if isinstance(result, dict) else arguments


def values_at(value: object, path: str) -> list[object]:
    """What a dotted path leads to. A list stands for each of its items."""
    found = [value]
    for name in path.split("."):
        found = [each.get(name) for each in _items(found) if isinstance(each, Mapping)]
    return [each for each in _items(found) if each is not None]


def same_texts(rule: Rule, arguments: Arguments) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(map(plain, leaves(values_at(arguments, path)))) for path in rule.same)


def same_values(rule: Rule, arguments: Arguments) -> int:
    return hash(same_texts(rule, arguments))


def plain(value: object) -> str:
    """One spelling for 7, 7.0 and "7", which a framework would take for each other."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _items(values: list[object]) -> list[object]:
    return [item for each in values for item in (each if isinstance(each, list) else [each])]


def _mark(rule: Rule, key: str, arguments: Arguments) -> Mark:
    return rule.id, key, same_values(rule, arguments)


def _fits(rule: Rule, result: object) -> bool:
    found = set(map(plain, values_at(result, rule.field or "")))
    listed = set(map(plain, rule.one_of or rule.none_of))
    return bool(found) and (found <= listed if rule.one_of else found.isdisjoint(listed))


def _wrong_argument(rule: Rule, arguments: Arguments) -> str | None:
    if rule.schema_:
        from trueact._values.schemas import violation

        problem = violation(arguments, rule.schema_, coerce=True) or ""
        return problem.removeprefix("$.").replace("$", "the input", 1)
    names = either(rule.argument)
    texts = [plain(value) for path in rule.argument for value in values_at(arguments, path)]
    if rule.at_most is not None:
        count = sum(finds(rule.matching or "", text) for text in texts)
        too_many = f"{names} has {count} values of a sort that is limited to {rule.at_most}"
        return too_many if count > rule.at_most else None
    pattern = rule.must_match or rule.must_not_match or ""
    if all(finds(pattern, text) == bool(rule.must_match) for text in texts):
        return None
    return f"{names} has a value that is not allowed"
