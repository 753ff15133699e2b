"""`trueact report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from trueact.cli._terminal import say

if TYPE_CHECKING:
    from trueact.campaign._summary import Campaign

_MOST_PROBLEMS = 5


def report(
    files: Annotated[list[Path], typer.Argument(help="A campaign's JSON, or span files.")],
    html: Annotated[Path | None, typer.Option(help="Write the full report to this file.")] = None,
    before: Annotated[Path | None, typer.Option(help="An earlier file to compare with.")] = None,
) -> None:
    """Say how an agent failed, and what to change."""
    from trueact.report._findings import terminal_lines

    try:
        campaign, earlier = _read(files), _read([before]) if before else None
        if html:
            if html.exists() and any(_is_same(html, path) for path in (*files, before)):
                raise ValueError(f"--html would overwrite the input {html}")
            html.write_text(campaign.html(earlier), "ascii")
    except OSError as error:
        _fail(f"{error.filename or html}: {error.strerror}")
    except ValueError as error:
        _fail(str(error))
    for line in terminal_lines(campaign, earlier):
        say(line)
    if html:
        say()
        say(f"Wrote {html}")


def _is_same(output: Path, given: Path | None) -> bool:
    return given is not None and given.exists() and output.samefile(given)


def _read(paths: list[Path]) -> "Campaign":
    from trueact.report._inputs import read_campaign

    problems: list[str] = []
    campaign = read_campaign(paths, problems.append)
    if not campaign.trials:
        raise ValueError(problems[0] if problems else f"no runs in {', '.join(map(str, paths))}")
    for problem in problems[:_MOST_PROBLEMS]:
        say(f"trueact: skipped {problem}", error=True)
    if rest := problems[_MOST_PROBLEMS:]:
        say(f"trueact: skipped {len(rest)} more", error=True)
    return campaign


def _fail(problem: str) -> NoReturn:
    say(f"trueact: {problem}", error=True)
    raise typer.Exit(2)
