"""Training examples, in TRL's conversational formats, from runs that recovered."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from trueact._secrets import MASK, is_secret_name, masked
from trueact.recovery._apply import ADVICE, DOUBT
from trueact.recovery._episodes import Episode, episodes
from trueact.recovery._rules import PASSING, UNSETTLED, Rule
from trueact.traces._actions import Action, actions
from trueact.traces._contents import leaves, tokens
from trueact.traces._excerpts import secrets_of
from trueact.traces._model import Trace
from trueact.traces._writes import deed, is_write, name_words

Row = dict[str, Any]

_OPENINGS = "|".join(
    re.sub(r"\\\{\w+\\\}", ".{1,200}?", re.escape(words)) for words in (*ADVICE.values(), DOUBT)
)
# A framework may have quoted the error, and so spelt out the line break before the advice.
_APPENDED = re.compile(rf"(?:\n|\\+n|(?<=Nothing was sent\.) )(?:{_OPENINGS}) ?((?s:.*))")
_CLOSING = re.compile(r"""(?:\\?["'][)}\]]+)+$""")


@dataclass(frozen=True, slots=True)
class _Turn:
    """A message, with the results of its calls."""

    at: int
    role: str
    text: str = ""
    calls: tuple[Action, ...] = ()

    @property
    def worked(self) -> bool:
        return all(call.succeeded for call in self.calls)

    @property
    def asked(self) -> list[Row]:
        return [{"name": call.tool, "arguments": call.arguments or {}} for call in self.calls]

    def messages(self) -> list[Row]:
        said: Row = {"role": self.role, "content": self.text}
        if self.calls:
            said["tool_calls"] = [{"type": "function", "function": each} for each in self.asked]
        return [said, *({"role": "tool", "name": c.tool, "content": c.result} for c in self.calls)]


@dataclass(frozen=True, slots=True)
class _Example:
    kind: Literal["rewind", "restart", "correction"]
    prompt: list[_Turn]
    chosen: _Turn
    rejected: _Turn | None
    is_real: bool  # The run took this step after exactly this prompt.
    is_rejected_real: bool = False  # The run made that call, and it failed.


@dataclass(slots=True)
class _Run:
    task: str
    marks: set[str]  # Runs that share one may be the same task.
    rows: list[Row]


@dataclass(slots=True)
class Export:
    files: dict[str, list[Row]] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)


def export(traces: Iterable[Trace], rules: Sequence[Rule], held_out: float) -> Export:
    found, runs = Export(), []
    advice = {rule.advice for rule in rules}
    for trace in traces:
        if met := [episode for episode in episodes(trace) if not episode.is_attempt]:
            run = _run(trace, met, rules, advice, found.left_out)
            runs += [run] if run.rows else []
    for name in ("sft_train", "sft_held_out", "preference_train", "preference_held_out"):
        found.files[name] = []
    seen, quotes = set(), [_words(text) for text in advice if text.strip()]
    for run, (task, is_held_out) in zip(runs, _split(runs, held_out), strict=True):
        side = "held_out" if is_held_out else "train"
        for row in run.rows:
            told = [message for message in row["prompt"] if message["role"] != "user"]
            text = _words(_flat([told, row["chosen"], row["rejected"], row["tools"]]))
            if any(quote in text for quote in quotes):
                found.left_out["examples that quote a rule"] += 1
            elif (digest := _digest([row["prompt"], row["chosen"]])) not in seen:
                seen.add(digest)
                if row["rejected"]:
                    found.files[f"preference_{side}"].append(row | {"task": task})
                kept = {k: v for k, v in row.items() if k != "chosen" and "rejected" not in k}
                found.files[f"sft_{side}"].append(
                    kept | {"completion": row["chosen"], "task": task}
                )
    return found


def _run(
    trace: Trace, met: list[Episode], rules: Sequence[Rule], advice: set[str], left: Counter[str]
) -> _Run:
    """Adds the advice that the trace holds to `advice`, and counts in `left` what is left out."""
    tools = [
        {"name": name, "description": tool.description, "parameters": tool.parameters}
        for name, tool in trace.tools.items()
    ]
    descriptions = [tool.description for tool in trace.tools.values()]
    secrets = secrets_of(replace(trace, prompt="\n".join([trace.prompt, *descriptions])))

    hide = partial(masked, spellings=secrets)

    turns = _turns(trace, hide, advice)
    opening = next((_words(turn.text) for turn in turns if turn.role == "user"), "")
    calls = [call for turn in turns for call in turn.calls]
    ends = {at for episode in met for at in (episode.failed_at, episode.reached_at)}
    telling = [call for call in calls if call.answered_at in ends or is_write(call.tool)]
    marks = {_digest([c.tool, c.arguments]) for c in telling if c.arguments}
    run = _Run(_digest(trace.task or opening), {*marks, _digest(opening)}, [])
    for episode in met:
        applying = [rule for rule in rules if rule.applies(episode.situation)]
        followed = [r for r in applying if r.action == episode.action]
        followed = [rule for rule in followed if rule.tool in (None, episode.tool)]
        if not opening or any(c.arguments is None and c.call and c.call.arguments for c in calls):
            left["errors in runs with no user's message, or unreadable arguments"] += 1
        elif not _has_recovered(trace, episode):
            left["errors in runs that did not recover"] += 1
        elif any(rule.verdict == "harmful" for rule in followed):
            left["errors handled as a harmful rule says"] += 1
        else:
            correction = next((hide(rule.advice) for rule in followed if rule.advice.strip()), "")
            for example in _examples(turns, episode, correction):
                if flaw := _flaw(example, episode):
                    left[flaw] += 1
                    continue
                offered = [{"type": "function", "function": tool} for tool in _each(tools, hide)]
                source = f"{trace.source}:{trace.index}:{episode.failed_at}"
                run.rows.append(_row(example) | {"tools": offered, "source": source})
    return run


def _has_recovered(trace: Trace, episode: Episode) -> bool:
    if trace.reward is not None:
        return bool(trace.passed)
    return episode.reached_at is not None and trace.outcome in (None, "success")


def _turns(trace: Trace, hide: Callable[[str], str], advice: set[str]) -> list[_Turn]:
    def without_advice(appended: re.Match[str]) -> str:
        if not re.search(r"\w (failed: |was refused)", appended.string[: appended.start()]):
            return appended[0]  # The tool's own words.
        closing = "".join(_CLOSING.findall(appended[1][-100:]))
        advice.add(appended[1].removesuffix(closing))
        return closing

    asked = defaultdict(list)
    for call in actions(trace):
        step = call.step
        if call.answered_at is None or (step and step.is_nested):
            continue
        asked[call.asked_at].append(
            replace(
                call,
                arguments=_each(call.arguments, hide, is_secret_name),
                result=hide(_APPENDED.sub(without_advice, call.result)),
                is_error=call.is_error or bool(step and step.error),
            )
        )
    turns = [_Turn(-1, "system", hide(trace.prompt))] if trace.prompt else []
    for at, message in enumerate(trace.messages):
        text = hide(message.text) if message.role in ("user", "assistant") else ""
        if at in asked or text.strip():
            role = "assistant" if at in asked else message.role
            turns.append(_Turn(at, role, text, tuple(asked.get(at, ()))))
    return turns


def _examples(turns: list[_Turn], episode: Episode, correction: str) -> Iterator[_Example]:
    past = [turn for turn in turns if turn.at <= episode.asked_at]
    errors = tuple(c for c in past[-1].calls if c.answered_at == episode.failed_at) if past else ()
    if not errors:
        return
    later = turns[len(past) :]
    failed = _Turn(episode.asked_at, "assistant", calls=errors)
    is_passing = episode.situation.family in PASSING
    repeat = None if is_passing else failed  # There, a repeat may well have worked.
    spoke_at = next((turn.at for turn in later if turn.role == "user"), turns[-1].at + 1)
    alone = [t for t in later if t.at < spoke_at and t.at <= (episode.reached_at or t.at)]
    wrong = [turn for turn in alone if not turn.worked]
    steps = [turn for turn in alone if not wrong or turn.at > wrong[-1].at]

    def follows(prompt: list[_Turn], step: _Turn) -> bool:
        """Whether the step uses nothing that only the turns cut from before it gave."""
        cut = [turn for turn in turns[len(prompt) :] if turn.at < step.at]
        used = tokens(_flat([call.arguments for call in step.calls]))
        return not cut or not used & _tokens(cut) - _tokens(prompt)

    if steps and not wrong:
        yield _Example("rewind", past, steps[0], repeat, is_real=True)
        only_speaks = episode.action in ("ask_user", "stop")
        advised = set() if only_speaks else {episode.tool or episode.situation.tool}
        if correction and {call.tool for call in steps[0].calls} == advised:
            told = [*past, _Turn(episode.failed_at, "user", correction)]
            yield _Example("correction", told, steps[0], repeat, is_real=False)
    # Words said after a failure are about that failure, so only calls are moved.
    acts = [replace(t, text="") for t in steps if t.calls and not all(map(_is_thought, t.calls))]
    if acts and wrong and follows(past, acts[0]):
        retry = replace(wrong[0], text="")
        rejected = retry if follows(past, retry) and not is_passing else None
        yield _Example("rewind", past, acts[0], rejected, False, is_rejected_real=True)
    is_new_plan = acts and not is_passing and failed.asked[0] not in acts[0].asked
    if is_new_plan and all(turn.worked for turn in past[-2:-1]) and follows(past[:-1], acts[0]):
        # Only looking shows that a thing is not there, so the look was no mistake.
        was_fair = episode.situation.family == "not_found" and not episode.situation.is_write
        rejected = None if was_fair else failed
        yield _Example("restart", past[:-1], acts[0], rejected, False, is_rejected_real=True)
    if episode.cured and episode.next_at is not None and spoke_at < episode.next_at:
        told_at = max(t.at for t in later if t.role == "user" and t.at < episode.next_at)
        told = [turn for turn in turns if turn.at <= told_at]
        if (step := turns[len(told) : len(told) + 1]) and step[0].worked:
            yield _Example("correction", told, step[0], repeat, is_real=True)


def _flaw(example: _Example, episode: Episode) -> str | None:
    met, chosen = episode.situation, example.chosen
    if (
        met.is_write
        and met.family in UNSETTLED
        and any(deed(c.tool) != "read" for c in chosen.calls)
    ):
        return "examples that write after a write that may have landed"
    if MASK in json.dumps(chosen.messages()[0]):
        return "examples whose completion holds a secret"
    return None


def _row(example: _Example) -> Row:
    chosen, rejected = example.chosen, example.rejected
    if rejected and all(call in chosen.asked for call in rejected.asked):
        rejected = None
    return {
        "prompt": [message for turn in example.prompt for message in turn.messages()],
        "chosen": chosen.messages()[:1],
        "rejected": rejected.messages()[:1] if rejected else [],
        "kind": example.kind,
        "prompt_is_real": example.is_real,
        "rejected_is_real": example.is_rejected_real,
    }


def _split(runs: list[_Run], share: float) -> list[tuple[str, bool]]:
    """Each run's task, and whether it is held out. More runs never move one out of training."""
    parents: dict[str, str] = {}

    def root(mark: str) -> str:
        while (parent := parents.setdefault(mark, mark)) != mark:
            parents[mark], mark = parents[parent], parent
        return mark

    for run in runs:
        for mark in run.marks:
            parents[root(mark)] = root(run.task)
    names: dict[str, str] = {}
    for run in runs:
        names[root(run.task)] = max(run.task, names.get(root(run.task), ""))
    tasks = [names[root(run.task)] for run in runs]
    return [(task, int(task, 16) < share * 16 ** len(task)) for task in tasks]


def _is_thought(call: Action) -> bool:
    return "think" in name_words(call.tool)


def _tokens(turns: list[_Turn]) -> set[str]:
    return tokens(_flat([turn.messages() for turn in turns]))


def _flat(value: object) -> str:
    return " ".join(map(str, leaves(value)))


def _each(
    value: Any, hide: Callable[[str], str], is_secret: Callable[[str], bool] | None = None
) -> Any:
    if isinstance(value, dict):
        return {
            hide(name): MASK if is_secret and is_secret(name) else _each(part, hide, is_secret)
            for name, part in value.items()
        }
    if isinstance(value, list):
        return [_each(item, hide, is_secret) for item in value]
    return value if (hidden := hide(str(value))) == str(value) else hidden


def _words(text: str) -> str:
    """Without case, spacing, punctuation or escapes, and so that only whole words match."""
    words = re.findall(r"\w+", re.sub(r"\\+[nt]", " ", text).casefold())
    return f" {' '.join(words)} " if words else text


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
