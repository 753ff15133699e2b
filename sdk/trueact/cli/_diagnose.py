"""`trueact diagnose`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trueact._errors import TrueactError
from trueact.cli._model import ModelName, ModelUrl, chosen_endpoint
from trueact.cli._terminal import say, say_json
from trueact.models._endpoint import Endpoint

if TYPE_CHECKING:
    from trueact.traces._model import Trace

SpanFiles = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Span files, gzipped or not, or folders.")
]
_MAX_WARNINGS = 10


def traces_in(files: Sequence[str], needs_spans: bool = False) -> Iterator["Trace"]:
    """Warns of bad records. A file or folder with no run in it ends the command with status 2."""
    from trueact.traces._read import read_runs, read_traces

    for file in files:
        problems: list[str] = []
        count = runs = 0

        def note(problem: str, problems: list[str] = problems) -> None:
            nonlocal count
            count += 1
            problems += [problem] * (count <= _MAX_WARNINGS)

        for trace in (read_runs if needs_spans else read_traces)([file], note):
            runs += 1
            yield trace
        if not runs:
            say(f"Error: {problems[0] if problems else f'{file}: holds no runs'}.", error=True)
            raise typer.Exit(2)
        for problem in problems:
            say(f"Skipped {problem}.", error=True)
        if count > _MAX_WARNINGS:
            say(f"Skipped {count - _MAX_WARNINGS} more in {file}.", error=True)


def diagnose(
    files: SpanFiles,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
    model: ModelName = None,
    model_url: ModelUrl = None,
) -> None:
    """Say which kind of fault hit each run, and at which step."""
    endpoint = chosen_endpoint(model, model_url)
    findings = (_finding(trace, endpoint) for trace in traces_in(files, needs_spans=True))
    if as_json:
        say_json(list(findings))
        return
    for found in findings:
        say(f"{found['run'] or found['file']}: {_headline(found)}")
        if found["fault"]:
            say(f"  Evidence: {found['reason']}")
        if found["others"]:
            say(f"  Or: {', '.join(found['others'])}")
        if found["by"] == "model":
            say(f"  That is the model's answer. By the rules: {_headline(found['rules'])}")
        if found["note"]:
            say(f"  {found['note']}")


def _finding(trace: "Trace", endpoint: Endpoint | None) -> dict[str, Any]:
    from trueact.traces import _diagnose, _second_opinion

    steps = trace.steps

    def fields(found: _diagnose.Diagnosis | None) -> dict[str, Any]:
        if found is None:
            return dict.fromkeys(("fault", "step", "reason", "kind", "name")) | {"others": []}
        return asdict(found) | {"kind": steps[found.step].kind, "name": steps[found.step].name}

    by_rules = _diagnose.diagnose(steps)
    finding = {"file": trace.source, "run": trace.id, **fields(by_rules)}
    finding |= {"by": "rules", "note": None}
    if endpoint is None or not steps:
        return finding
    try:
        by_model = _second_opinion.ask_for_diagnosis(endpoint, steps, by_rules)
    except TrueactError as error:
        return finding | {"note": f"{error} This is the rules' answer."}
    return finding | fields(by_model) | {"by": "model", "rules": fields(by_rules)}


def _headline(found: dict[str, Any]) -> str:
    if found["fault"] is None:
        return "no fault seen"
    return f"{found['fault']} at step {found['step']} ({found['kind']} {found['name']})"
