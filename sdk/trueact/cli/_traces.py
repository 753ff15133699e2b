"""`trueact traces`."""

from typing import Annotated, Any

import typer

from trueact.cli._diagnose import traces_in
from trueact.cli._terminal import say_json, say_table

app = typer.Typer(no_args_is_help=True, help="Look at recorded conversations and spans.")

_HEADINGS = ("FILE", "TRACES", "CALLS", "ERRORS", "TEXT+CALL", "SEVERAL CALLS", "PASS^1..K")


@app.command()
def stats(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Traces, gzipped or not, or folders.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False,
) -> None:
    """Count traces, tool calls and errors, and give pass^k where there are rewards."""
    from trueact.traces._stats import COUNTS, statistics

    total = statistics(traces_in(files))
    if as_json:
        say_json(total)
        return

    def row(figures: dict[str, Any]) -> list[str]:
        passing = " ".join(f"{share:.3f}" for share in figures["pass_hat_k"].values())
        return [figures.get("file", "All"), *(str(figures[name]) for name in COUNTS), passing]

    each = total["files"]
    say_table([_HEADINGS, *map(row, [*each, total] if len(each) > 1 else each)])
