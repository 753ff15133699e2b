"""The `trueact` command."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def trueact() -> None:
    """Make an AI agent's tool calls safe."""


def main() -> None:
    app(prog_name="trueact")
