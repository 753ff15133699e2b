"""The options of every command that can ask a model."""

from typing import Annotated

import typer

from trueact._errors import ConfigError
from trueact._settings import variable
from trueact.cli._terminal import say
from trueact.models._endpoint import Endpoint

ModelName = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="NAME", help="Also ask this model. Its key is TRUEACT_MODEL_KEY."
    ),
]
ModelUrl = Annotated[
    str | None,
    typer.Option("--model-url", metavar="URL", help="The model's OpenAI-compatible base URL."),
]
ModelTimeout = Annotated[
    int,
    typer.Option(
        "--model-timeout", metavar="SECONDS", min=1, max=86_400, help="How long a reply may take."
    ),
]


def chosen_endpoint(model: str | None, url: str | None) -> Endpoint | None:
    """`None` if no model was asked for. A mistake becomes one line and exit status 2."""
    if model is None and url is None:
        return None
    try:
        if model is None or url is None:
            raise ConfigError("Give both --model and --model-url. There is no default for either.")
        return Endpoint(url, model, variable("TRUEACT_MODEL_KEY") or None)
    except ConfigError as error:
        say(f"Error: {error}", error=True)
        raise typer.Exit(2) from None
