"""What observe mode saw, from its spans, with the line that would have stopped each thing."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trueact._report import page
from trueact._report.page import Content, counted, quoted
from trueact._traces.model import Step
from trueact._values.deeds import deed, is_write
from trueact.campaign._trial import Trial

# The worst first. Each has its name, and what happened, in which {} is the request.
_KINDS = {
    "duplicate": ("Duplicate", "was called again, and {} took effect a second time"),
    "resend": ("Possible duplicate", "sent {} again after an earlier try that may have landed"),
    "hidden_retry": ("Hidden retry", "resent {} within one call, after no clear reply"),
    "rerun": ("Run again", "sent {} before a pause, and again when it was resumed"),
    "sent_twice": (
        "Sent twice",
        "sent the very same {} again within one call, after it had landed",
    ),
    "false_success": ("False success", "returned as if it had worked, and {} had no effect"),
    "swallowed": ("Swallowed failure", "returned as if it had worked, though {} had failed"),
    "partial": ("Swallowed failure", "returned as if all had worked, though {} was refused"),
    "in_doubt": ("In doubt", "failed, though {} may have taken effect"),
    "unmended": ("Failed", "failed, and the run ended with that not put right"),
    "repeat": ("Repeat", "sent {} again later, which may have been meant"),
}
# What a bare decorator would not stop.
_REMEDIES = {
    "rerun": "Move that request after the pause, or into a `@verified` function of its own.",
    "sent_twice": "No decorator stops this, so mend the tool. If that request only reads, name it"
    " in `@verified(watch=trueact.Watch(reads=[...]))`.",
    "partial": "Let the tool raise when that request fails, and put `@verified` on it. If another"
    " request stands in for that one, all is well.",
    "unmended": "Outside observe mode, `trueact.instrument()` tells the user in the answer.",
}
_ISSUES = r"/repos/[^/]+/[^/]+/issues(?:/[^/]+/comments)?/?$"
_SERVICES = {
    r"POST api\.stripe\.com(?::443)?/": "services.stripe()",
    rf"POST api\.github\.com(?::443)?{_ISSUES}": "services.github()",
    rf"POST ([^*]+)/api/v1{_ISSUES}": 'services.gitea("{}")',
    r"POST slack\.com(?::443)?/api/chat\.postMessage$": "services.slack()",
}
# The requests do not show whether these fit.
_HINTS = {
    r"POST [^#]+#SendMessage(?:Batch)?$": "For a FIFO queue, `@verified(services.sqs_fifo())`",
    r"COMMIT ": "For one transaction through SQLAlchemy or psycopg,"
    " `@verified(services.sql(engine, one_write=True))`",
}
_NEXT = (
    "Import `verified` and `services` from `trueact`. Then use `trueact run` without --observe,"
    " or call `trueact.instrument()`."
)
_LOCAL = re.compile(r"(?:localhost|127\.[\d.]+|\[::1\])(?:[:/]|$)|[^/]+:(?:80|3000)(?:/|$)")
_ID = re.compile(r"(?<=/)(?!v\d+(?:/|$))[^/#]*[\d@][^/#]*")
_TARGETS_SHOWN, _RUNS_SHOWN = 3, 3


class Problem(NamedTuple):
    title: str
    remedy: str
    runs: str
    in_how_many: str


@dataclass(slots=True)
class _Tool:
    name: str
    calls: int = 0
    where: str = ""
    protection: tuple[str, ...] = ()
    targets: Counter[str] = field(default_factory=Counter)

    @property
    def writes(self) -> bool:
        is_declared = not {"none", "read"} & {*self.protection}
        return (
            bool(self.targets) or is_declared or ("none" in self.protection and is_write(self.name))
        )

    def shown_targets(self) -> str:
        names = [target for target, _ in self.targets.most_common()]
        more = f" and {len(names) - _TARGETS_SHOWN} more" if names[_TARGETS_SHOWN:] else ""
        return ", ".join(names[:_TARGETS_SHOWN]) + more or "no request seen"

    def remedy(self, option: str = "") -> str:
        """The one line that protects it."""
        if "none" not in self.protection:
            more = f" Give it `{option}`." if option else ""
            return f'Stop observing it, or give it `mode="enforce"`{self._at()}.{more}'
        ready = self._ready_policy()
        if ready or is_write(self.name):
            return self._line(ready, option)
        return f'{self._line("", option)} If it only reads, say `kind="read"` there.'

    def hint(self) -> str:
        fits = (hint for pattern, hint in _HINTS.items() if self._only_sends(pattern))
        hint = next(fits, "") if "none" in self.protection and self.where else ""
        return hint and f" {hint} also settles a lost reply."

    def _ready_policy(self) -> str:
        for pattern, policy in _SERVICES.items():
            if len(places := self._only_sends(pattern)) == 1:
                place = "".join(*places)
                return policy.format(f"{'http' if _LOCAL.match(place) else 'https'}://{place}")
        return ""

    def _only_sends(self, pattern: str) -> set[tuple[str, ...]]:
        """The pattern's groups in each target. It is empty unless they all match."""
        found = [re.match(pattern, target) for target in self.targets]
        return {each.groups() for each in found if each} if all(found) else set()

    def _line(self, ready: str, option: str) -> str:
        if self.where:
            options = ", ".join(filter(None, (ready, option)))
            decorator = f"@verified({options})" if options else "@verified"
            return f"Put `{decorator}` directly on its `def`{self._at()}."
        policy = ready if ready and not option else f"trueact.Policy({option})"
        return f"Add {quoted(f'trueact.instrument(policies={{{self.name!r}: {policy}}})')}."

    def _at(self) -> str:
        return f" ({self.where})" if self.where else ""


class Assessment:
    def __init__(self, trials: Iterable[Trial]) -> None:
        self._tools: dict[str, _Tool] = {}
        self._outcomes: Counter[str] = Counter()
        # By kind, tool, request and a parameter that could be the key: how often in each run.
        self._found: dict[tuple[str, str, str, str], Counter[str]] = {}
        for trial in trials:
            steps = [step for step in trial.steps if was_observed(step)]
            self._outcomes[trial.outcome] += bool(steps)
            run = _name_of(trial, steps)
            for step in steps:
                self._add(step, run)
            for step in _unmended(trial, steps):
                self._found.setdefault(("unmended", step.name, "", ""), Counter())[run] += 1

    def __bool__(self) -> bool:
        return bool(self._tools)

    def _add(self, step: Step, run: str) -> None:
        tool = self._tools.setdefault(step.name, _Tool(step.name))
        tool.calls, tool.protection = tool.calls + 1, step.protection
        for event in step.events:
            if event.get("name") == "trueact.observed":
                tool.where = str(event.get("where", ""))
            elif event.get("name") == "trueact.write":
                tool.targets[_target(event)] += 1
            elif event.get("name") == "trueact.finding" and event.get("kind") in _KINDS:
                key = str(event.get("key", "")) if event["kind"] == "repeat" else ""
                kind = _kind_of(event, step)
                runs = self._found.setdefault((kind, step.name, _target(event), key), Counter())
                runs[run] += count if type(count := event.get("count")) is int else 1

    def headline(self) -> str:
        calls = counted(sum(tool.calls for tool in self._tools.values()), "tool call")
        outcomes = ", ".join(f"{n:,} {name}" for name, n in self._outcomes.most_common() if n)
        return f"Observed {calls} in {counted(self._outcomes.total(), 'run')}: {outcomes}."

    def writers(self) -> list[tuple[str, str, str, str]]:
        """Each one's name, calls, targets and remedy."""
        tools = (tool for tool in self._tools.values() if tool.writes)
        return [
            (t.name, counted(t.calls, "call"), t.shown_targets(), t.remedy() + t.hint())
            for t in tools
        ]

    def problems(self) -> Iterator[Problem]:
        order = list(_KINDS)
        ranked = sorted(self._found.items(), key=lambda each: order.index(each[0][0]))
        for (kind, name, target, key), runs in ranked:
            heading, happened = _KINDS[kind]
            what = happened.format(quoted(target) if target else "its write")
            times = "once" if runs.total() == 1 else f"{runs.total():,} times"
            more = f" and {len(runs) - _RUNS_SHOWN:,} more" if len(runs) > _RUNS_SHOWN else ""
            yield Problem(
                f"{heading}, {times}: {quoted(name)} {what}.",
                self._remedy(kind, self._tools[name], key),
                ", ".join(list(runs)[:_RUNS_SHOWN]) + more,
                counted(len(runs), "run"),
            )

    def _remedy(self, kind: str, tool: _Tool, key: str) -> str:
        if kind in _REMEDIES:
            return _REMEDIES[kind]
        if kind == "repeat" and deed(tool.name) != "read":
            if not key:
                return "If once is enough, give it a business key, as in `@verified(key='order')`."
            return f"If once is enough for each {quoted(key)}: {tool.remedy(f'key={key!r}')}"
        return tool.remedy()

    def lines(self) -> Iterator[str]:
        yield self.headline()
        writers, problems = self.writers(), list(self.problems())
        yield from ("", "Tools that write:" if writers else "No tool was seen to write.")
        for name, calls, targets, remedy in writers:
            yield from (f"  {quoted(name)}, {calls}: {targets}", f"    {remedy}")
        if any("none" in self._tools[name].protection for name, *_ in writers):
            yield f"  {_NEXT}"
        yield from ("", "What went wrong:" if problems else "Nothing was seen to go wrong.")
        for rank, problem in enumerate(problems, 1):
            yield f"  {rank}. {problem.title}"
            yield from (f"     In {problem.runs}.", f"     {problem.remedy}")

    def section(self) -> Content:
        rows = [(page.tag("code", name), *map(page.prose, rest)) for name, *rest in self.writers()]
        problems = [(p.title, f"In {p.runs}. {p.remedy}", p.in_how_many) for p in self.problems()]
        return page.section(
            "What observe mode saw",
            "" if problems else "Nothing was seen to go wrong.",
            page.ranking(problems) if problems else None,
            page.table(("Tool that writes", "Calls", "To", "What to add"), rows) if rows else None,
        )


def was_observed(step: Step) -> bool:
    return any(event.get("name") == "trueact.observed" for event in step.events)


def _kind_of(finding: Mapping[str, Any], step: Step) -> str:
    """Enforcing, too, believes a tool that returns after one request landed and one was refused."""
    has_landed = any(event.get("ending") == "landed" for event in step.events)
    is_partial = has_landed and finding.get("ending") in ("rejected", "unsent")
    return "partial" if finding["kind"] == "swallowed" and is_partial else str(finding["kind"])


def _name_of(trial: Trial, steps: list[Step]) -> str:
    if trial.replay:
        return f"{trial.fault or 'no fault'} with seed {trial.seed}"
    named = (event["conversation"] for s in steps for event in s.events if "conversation" in event)
    return (
        f"conversation {name}"
        if (name := next(named, None))
        else trial.ending.rpartition(" in ")[0]
    )


def _target(event: Mapping[str, Any]) -> str:
    """Without its ids, so that the requests of one tool add up."""
    if "method" not in event:
        return ""
    return f"{event['method']} {event.get('host', '')}{_ID.sub('*', str(event.get('path', '')))}"


def _unmended(trial: Trial, steps: list[Step]) -> Iterator[Step]:
    """Plain failures in a silent run. Any other kind has a finding of its own."""
    if trial.outcome != "silent":
        return
    last = {(step.name, step.digest): step for step in steps if not step.is_nested}
    worked = {step.name for step in steps if step.outcome == "success"}
    for step in last.values():
        is_corrected = step.name in worked and (step.is_repeatable or deed(step.name) == "read")
        has_finding = any(event.get("name") == "trueact.finding" for event in step.events)
        if step.outcome == "reported" and not (has_finding or is_corrected):
            yield step
