"""`trueact recovery export`."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from trueact._errors import ConfigError
from trueact.cli._audit import _schemas
from trueact.cli._diagnose import traces_in
from trueact.cli._terminal import say, say_table

_KINDS = ("rewind", "restart", "correction")


def export(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Traces, gzipped or not, or folders.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the four files.")],
    rules: Annotated[
        Path | None, typer.Option(help="Also use these rules' advice as a user's correction.")
    ] = None,
    tools: Annotated[
        Path | None, typer.Option(help="A JSON list of tool schemas, for traces that have none.")
    ] = None,
    held_out: Annotated[float, typer.Option(help="The share of tasks to keep for testing.")] = 0.2,
) -> None:
    """Write training examples and preference pairs for TRL, from runs that recovered."""
    from trueact.recovery import _export
    from trueact.recovery._file import load_rules

    try:
        if not 0 <= held_out <= 1:
            raise ConfigError("--held-out takes a number from 0 to 1")
        known, schemas = load_rules(rules) if rules else [], _schemas(tools) if tools else {}
        traces = (replace(trace, tools=trace.tools or schemas) for trace in traces_in(files))
        found = _export.export(traces, known, held_out)
        for reason, count in sorted(found.left_out.items()):
            say(f"Left out, {reason}: {count}")
        if not any(found.files.values()):
            raise ConfigError("no run gives an example of recovering from a tool's error")
        paths = {out / f"{name}.jsonl": rows for name, rows in found.files.items()}
        if taken := {path.resolve() for path in paths} & {Path(file).resolve() for file in files}:
            raise ConfigError(f"--out would overwrite the input {min(taken)}")
        out.mkdir(parents=True, exist_ok=True)
        table = [("FILE", "TASKS", *map(str.upper, _KINDS))]
        for path, rows in paths.items():
            # Arrow, which TRL reads through, refuses a lone surrogate even when it is escaped.
            with path.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
                file.writelines(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
            kinds, tasks = Counter(row["kind"] for row in rows), {row["task"] for row in rows}
            table.append((str(path), str(len(tasks)), *(str(kinds[kind]) for kind in _KINDS)))
    except (ConfigError, OSError) as error:
        say(f"Error: {str(error).rstrip('.')}.", error=True)
        raise typer.Exit(2) from None
    say_table(table)
