"""`trueact recovery`."""

import typer

app = typer.Typer(no_args_is_help=True, help="Learn, test and export rules for tools' errors.")
