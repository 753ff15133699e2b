"""The `trueact` command. Its commands and flags are public; its Python is not."""

import importlib.metadata
from typing import Annotated

import typer

from trueact.cli import (
    _audit,
    _calls,
    _campaign,
    _chaos,
    _console,
    _diagnose,
    _doctor,
    _proxy,
    _recovery,
    _reviews,
    _run,
    _spec,
    _traces,
)
from trueact.cli._errors import Commands

app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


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


def demo(
    seed: Annotated[int, typer.Option(help="Chooses which requests fail, and how.")] = 4,
    console: Annotated[
        bool, typer.Option("--console", help="Open the web console on sample calls instead.")
    ] = False,
    port: _console.Port = _console.PORT,
) -> None:
    """Compare blind retries with Trueact on a faulty local service."""
    from trueact.cli._demo import open_console, show

    if console:
        open_console(port)
    else:
        show(seed)


_START, _OPERATE, _BREAK, _LEARN = "Start", "Operate", "Test under faults", "Learn from traces"
app.command(rich_help_panel=_START)(demo)
app.command(rich_help_panel=_START, context_settings=_run.SETTINGS)(_run.run)
app.command(rich_help_panel=_START)(_doctor.doctor)
app.command(rich_help_panel=_START, context_settings=_run.SETTINGS)(_proxy.proxy)
app.command(rich_help_panel=_OPERATE)(_console.console)
app.add_typer(_calls.app, name="calls", rich_help_panel=_OPERATE)
app.add_typer(_reviews.app, name="reviews", rich_help_panel=_OPERATE)
app.command(rich_help_panel=_OPERATE)(_calls.pause)
app.command(rich_help_panel=_OPERATE)(_calls.resume)
app.command(rich_help_panel=_BREAK, context_settings=_run.SETTINGS)(_campaign.campaign)
app.command(rich_help_panel=_BREAK)(_campaign.report)
app.command(rich_help_panel=_BREAK)(_diagnose.diagnose)
app.add_typer(_chaos.app, name="chaos", rich_help_panel=_BREAK)
app.command(rich_help_panel=_LEARN)(_audit.audit)
app.add_typer(_traces.app, name="traces", rich_help_panel=_LEARN)
app.add_typer(_spec.app, name="spec", rich_help_panel=_LEARN)
app.add_typer(_recovery.app, name="recovery", rich_help_panel=_LEARN)


def main() -> None:
    app(prog_name="trueact")
