"""The rule file. docs/recovery.md describes each field."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trueact._core.errors import suggest
from trueact._core.limits import MAX_RULES, MAX_SHORT_TEXT
from trueact._core.toml import Generated, dump_toml, load_toml, which_rule
from trueact.recovery._rules import Condition, Rule

FORMAT = 1
MINED = Generated("mined", "Mined from traces: read each rule, then test it.")

# The actions that need each key, and the others that may have it.
_TAKEN_BY: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "tool": (("call_first", "switch_tool"), ()),
    "max_age": (("use_cached",), ("switch_tool",)),  # Format 1 allows it there, to no effect.
    "arguments": ((), ("fix_arguments", "call_first", "ask_user")),
    "wait": ((), ("retry",)),
}
_KEYS = {
    "when": Condition.model_fields,
    "unless": Condition.model_fields,
    "evidence": ("for", "against"),
    "for": ("count", "places"),
    "against": ("count", "places"),
}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rule: list[Rule] = Field([], max_length=MAX_RULES)


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """Raises `ConfigError`, with one line that names the file and the rule."""
    return load_toml(path, "rule file", FORMAT, _rules, _explained)


def dump_rules(rules: Iterable[Rule]) -> str:
    tables = [rule.model_dump(mode="json", by_alias=True, exclude_defaults=True) for rule in rules]
    for table in tables:  # Dotted keys give each side of the evidence a line.
        table |= {f"evidence.{name}": side for name, side in table.pop("evidence", {}).items()}
    return dump_toml({"format": FORMAT, "rule": tables})


def _rules(table: dict[str, Any]) -> list[Rule]:
    rules, seen = _File.model_validate(table).rule, set()
    for rule in rules:
        if rule.id in seen:
            raise ValueError(f"two rules have the id {rule.id!r}")
        seen.add(rule.id)
        if problem := _misfit(rule):
            raise ValueError(f"rule {rule.id!r}: {problem}")
    return rules


def _misfit(rule: Rule) -> str | None:
    action = rule.action
    for key, (needing, allowing) in _TAKEN_BY.items():
        actions = needing + allowing
        is_given = getattr(rule, key) not in (None, "", ())
        if is_given and action not in actions:
            hint = " The tool that failed goes in `when`." * (key == "tool")
            return f"`{key}` is for {' or '.join(actions)}, and not for {action}.{hint}"
        if not is_given and action in needing:
            return f"{action} needs `{key}`"
    globs = (glob for each in (rule.when, *rule.unless) for glob in (each.tool, each.after))
    if any(len(glob or "") > MAX_SHORT_TEXT for glob in globs):
        return f"a name is over the limit of {MAX_SHORT_TEXT:,} characters"
    if Condition() in rule.unless:
        return "an empty condition in `unless` always holds, so the rule would never apply"
    return None


def _explained(error: ValidationError, table: Mapping[str, Any]) -> str:
    # A misspelt key also shows up as a missing one.
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place, given, kind = first["loc"], first["input"], first["type"]
    if len(place) == 1 and kind == "extra_forbidden":
        return f"unknown key {place[0]!r:.102}. {suggest(str(place[0]), ['format', 'rule'])}"
    if kind == "too_long":
        return f"has over the limit of {MAX_RULES:,} rules"
    if len(place) < 3:
        return "each rule is a table under a [[rule]] line"
    where = which_rule(table["rule"], int(place[1]))
    *outer, key = (part for part in place[2:] if isinstance(part, str))
    path = ".".join([*outer, key])
    match kind:
        case "extra_forbidden":
            known = _KEYS[outer[-1]] if outer else Rule.model_fields
            return f"{where}unknown key {path!r:.102}. {suggest(key, known)}"
        case "literal_error":
            words = _words((Condition if outer else Rule).model_fields[key].annotation)
            return f"{where}unknown {key} {given!r:.102}. {suggest(str(given), words)}"
        case "string_pattern_mismatch":
            return f"{where}an id is 1 to 100 letters, digits, '_', '-' or '.'"
        case "missing":
            return f"{where}needs `{path}`"
        case "tuple_type":
            return f"{where}`{path}` is a list, in [ ]"
        case "model_type":
            return f"{where}`{path}` takes keys and values, in {{ }}"
    return f"{where}{path}: {first['msg']}"


def _words(annotation: object) -> list[str]:
    """Those of the `Literal` in it."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for part in get_args(annotation) for word in _words(part)]
