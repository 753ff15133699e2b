"""The `trueact` command."""

import importlib.metadata
from typing import Annotated

import typer

from trueact.cli import (
    _audit,
    _calls,
    _campaign,
    _chaos,
    _diagnose,
    _recovery,
    _report,
    _reviews,
    _run,
    _spec,
    _traces,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(_calls.app, name="calls")
app.add_typer(_chaos.app, name="chaos")
app.add_typer(_recovery.app, name="recovery")
app.add_typer(_reviews.app, name="reviews")
app.add_typer(_spec.app, name="spec")
app.add_typer(_traces.app, name="traces")
app.command()(_audit.audit)
app.command()(_diagnose.diagnose)
app.command()(_calls.pause)
app.command()(_calls.resume)
app.command()(_report.report)
app.command(context_settings=_run.SETTINGS)(_run.run)
app.command(context_settings=_run.SETTINGS)(_campaign.campaign)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"trueact {importlib.metadata.version('trueact')}")
        raise typer.Exit


@app.callback()
def trueact(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Make an AI agent's tool calls safe."""


@app.command()
def demo(
    seed: Annotated[int, typer.Option(help="Chooses which requests fail, and how.")] = 4,
) -> None:
    """Compare blind retries with Trueact on a faulty local service."""
    from trueact.cli._demo import show

    show(seed)


def main() -> None:
    app(prog_name="trueact")
