"""What to change, from how the steps that went wrong were protected."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trueact._report.page import quoted
from trueact._traces.model import Step
from trueact._values.deeds import deed
from trueact.campaign._trial import Trial


class Change(NamedTuple):
    problem: str
    remedy: str


def changes(failures: Iterable[Trial]) -> list[tuple[Change, list[Trial]]]:
    """Each change with the failed runs that it bears on: most first, and then most silent."""
    found: dict[Change, list[Trial]] = {}
    for trial in failures:
        for change in dict.fromkeys(_for_run(trial)):
            found.setdefault(change, []).append(trial)
    return sorted(
        found.items(),
        key=lambda item: (-len(item[1]), -sum(trial.outcome == "silent" for trial in item[1])),
    )


def went_wrong(step: Step) -> bool:
    return step.outcome not in ("success", None)


def _for_run(trial: Trial) -> Iterator[Change]:
    wrong = [step for step in trial.steps if went_wrong(step)]
    for step in trial.steps:
        if "twin" in step.faults and "none" in step.protection:
            yield Change(
                f"{quoted(step.name)} runs for each of two identical calls",
                "With `@verified`, the second waits for the first and gets its result.",
            )
    for step in wrong:
        if "observe" in step.protection:
            yield Change(
                "Observe mode protects nothing",
                "It tags failures and lets them through. Enforce these tools.",
            )
        if step.protection:  # Other programs' spans do not say.
            yield from _for_model(step) if step.kind == "model" else _for_tool(step)
    if trial.outcome == "silent" and any(step.outcome == "reported" for step in wrong):
        yield Change(
            "A call failed, and the user was never told",
            "Leave `disclose` on in `instrument()`, or add `run.notice()` to the final answer.",
        )
    if trial.outcome == "aborted" and trial.steps and trial.steps[-1].outcome == "reported":
        yield Change(
            f"An error from {quoted(trial.steps[-1].name)} stops the run",
            "Catch it inside the run, and give the user `run.notice()`.",
        )


def _for_model(step: Step) -> Iterator[Change]:
    name = quoted(step.name) if step.name else "the model"
    last = step.events[-1] if step.events else {}
    if step.outcome != "reported" and not last.get("problem"):
        if step.outcome == "silent":
            yield Change(
                f"A wrong reply from {name} looked well formed",
                "No guard can see that. Check the arguments in the tool's `precondition`.",
            )
    elif "guard" not in step.protection:
        yield Change(
            f"Replies from {name} have no guard",
            "`trueact.instrument(guard=True)` asks again after an error or a damaged reply.",
        )
    elif "observe" not in step.protection:
        yield Change(
            f"The guard got no good reply from {name}",
            "Give it another provider with `Guard(fallbacks=[...])`, or more `attempts`.",
        )


def _for_tool(step: Step) -> Iterator[Change]:
    name, has = quoted(step.name), set(step.protection)
    # A name only hints that a tool changes nothing, so the advice says "if".
    is_lookup = "read" in has or ("postcondition" not in has and deed(step.name) == "read")
    if step.outcome == "silent" and (is_lookup or "postcondition" in has):
        if "observe" not in has or step.effect == "applied":
            yield Change(
                f"A wrong result from {name} passed unchecked",
                "Check it in a postcondition that takes `result`.",
            )
    elif step.outcome == "reported" and step.effect == "absent":
        # Anything else here is a plain refusal, which no check would turn into a success.
        if step.error == "NotApplied" and step.attempts == 1:
            yield Change(
                f"{name} returned with no effect, and was not resent",
                "If you trust its postcondition, give it `retry=Retry(on_silent=True)`.",
            )
    elif is_lookup:
        if not has & {"read", "idempotent"}:
            yield Change(
                f"{name} looks like a lookup, and is not retried",
                'If it changes nothing, mark it `@verified(kind="read")`. Otherwise give it a'
                " postcondition.",
            )
    elif step.effect == "partial":
        if "repair" not in has:
            yield Change(f"{name} has no `repair`", "Give it a function that finishes the job.")
    elif "postcondition" not in has:
        yield Change(
            f"{name} has no postcondition",
            "With `@verified(postcondition=..., settle=...)`, Trueact checks what really happened.",
        )
    elif step.effect == "unknown" and "settle" not in has:
        yield Change(
            f"{name} has no `settle`",
            "Say how long its write can take to show. Until then, a missing effect stays in doubt.",
        )
