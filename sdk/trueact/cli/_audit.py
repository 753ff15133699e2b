"""`trueact audit`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trueact._errors import ConfigError
from trueact.cli._model import ModelName, ModelTimeout, ModelUrl, chosen_endpoint
from trueact.cli._terminal import say, say_json, say_table

if TYPE_CHECKING:
    from trueact.audit._audit import Audit
    from trueact.traces._model import ToolSchema

_MOST_WARNINGS = 10


def audit(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Traces, gzipped or not, or folders.")
    ],
    spec: Annotated[Path | None, typer.Option(help="Also check the rules in this file.")] = None,
    tools: Annotated[
        Path | None, typer.Option(help="A JSON list of tool schemas, for traces that have none.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write the full report to this file.")] = None,
    model: ModelName = None,
    model_url: ModelUrl = None,
    model_timeout: ModelTimeout = 120,
    budget: Annotated[int, typer.Option(min=0, help="The most requests to the model.")] = 100,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Requests to send at once.")] = 4,
    max_findings: Annotated[
        int | None, typer.Option(min=0, help="Exit with 1 if there are more findings.")
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(help="Exit with 1 if the score, from 0 to 100, is lower.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Leave out a rule. May be repeated.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Leave out the findings that this file lists.")
    ] = None,
    write_baseline: Annotated[
        bool, typer.Option("--write-baseline", help="Make the baseline list today's findings.")
    ] = False,
) -> None:
    """Find the rules that an agent broke, even where its outcome was right."""
    from trueact.audit import _baseline
    from trueact.audit._audit import Audit, checked
    from trueact.audit._judge import Judges
    from trueact.audit._spec import Spec, load_spec
    from trueact.report._audit import render
    from trueact.traces._read import read_traces

    endpoint = chosen_endpoint(model, model_url)
    try:
        if min_score is not None and not 0 <= min_score <= 100:
            raise ConfigError("--min-score takes a number from 0 to 100")
        if write_baseline and (not baseline or (max_findings, min_score) != (None, None)):
            raise ConfigError("--write-baseline needs --baseline FILE, and takes no gate")
        if html:
            _check_output(html, [*files, spec, tools, baseline])
        rules, known = load_spec(spec) if spec else Spec(), None
        if baseline:
            # Read even when it is to be replaced, so that no other kind of file ever is.
            is_new = write_baseline and not baseline.exists()
            known = Counter() if is_new else _baseline.read_baseline(baseline)
        found = Audit(Counter() if write_baseline else known)
        schemas = _schemas(tools) if tools else {}
        if endpoint and not any(rule.needs_judge for rule in rules.rules):
            say("The model is not asked: no rule of a --spec needs a judge.", error=True)
        judge = None
        if endpoint:
            judge = Judges(endpoint, budget=budget, jobs=jobs, timeout=model_timeout).submit
        traces = read_traces(files, found.skip)
        for trace, verdicts in checked(traces, rules, schemas, ignore or (), judge, 4 * jobs):
            found.add(trace, verdicts)
        if not found.total.traces:
            raise ConfigError(found.problems[0] if found.problems else f"{files[0]}: has no trace")
        if html:
            html.write_text(render(found), "ascii")
        if baseline and write_baseline:
            _baseline.write_baseline(baseline, found.fingerprints)
    except (ConfigError, OSError) as error:
        problem = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        say(f"Error: {problem}", error=True)
        raise typer.Exit(2) from None
    objections = found.objections(max_findings, min_score)
    _show(found, objections, as_json)
    for written in filter(None, (html, baseline if write_baseline else None)):
        say(f"Wrote {written}", error=True)
    for objection in objections:
        say(f"Gate failed. {objection}", error=True)
    raise typer.Exit(1 if objections else 0)


def _check_output(html: Path, inputs: Sequence[Path | None]) -> None:
    """Before the audit, which may cost money."""
    if not html.parent.is_dir():
        raise ConfigError(f"{html}: its folder does not exist")
    if html.exists() and any(path and path.exists() and html.samefile(path) for path in inputs):
        raise ConfigError(f"--html would overwrite the input {html}")


def _schemas(path: Path) -> dict[str, "ToolSchema"]:
    from trueact.traces._conversations import _tools

    try:
        listed = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: is not JSON: {error}") from None
    schemas = _tools(listed.get("tools") if isinstance(listed, dict) else listed)
    if not any(schema.parameters for schema in schemas.values()):
        raise ConfigError(f"{path}: is not a list of tools, each with a name and parameters")
    return schemas


def _show(found: "Audit", objections: list[str], as_json: bool) -> None:
    from trueact.report import _audit as report

    if as_json:
        say_json(report.as_data(found) | {"gate_failures": objections})
    else:
        for line in report.terminal_lines(found):
            say(line)
        if rows := report.comparison(found):
            say()
            say_table([report.COMPARISON, *rows])
            say(report.cut_note(found))
    for problem in found.problems[:_MOST_WARNINGS]:
        say(f"Skipped {problem}.", error=True)
    if found.unreadable > _MOST_WARNINGS:
        say(f"Skipped {found.unreadable - _MOST_WARNINGS:,} more.", error=True)
