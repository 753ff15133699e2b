"""What the operator's commands share: finding the application and its ledger."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from trueact._errors import ConfigError, TrueactError
from trueact._settings import configure, current_ledger
from trueact.cli._terminal import say
from trueact.ledger._memory import MemoryLedger
from trueact.ledger._sqlite import SQLiteLedger

Apps = Annotated[
    list[str] | None,
    typer.Option(
        "--app", metavar="MODULE", help="Import this module first, for its tools and settings."
    ),
]
LedgerUrl = Annotated[
    str | None, typer.Option("--ledger", metavar="URL", help="In place of TRUEACT_LEDGER.")
]
Namespace = Annotated[str | None, typer.Option(help="In place of TRUEACT_NAMESPACE.")]


@contextlib.contextmanager
def opened(
    apps: Sequence[str] | None, ledger: str | None, namespace: str | None
) -> Iterator[list[object]]:
    """Give the applications' top-level objects. An error becomes one line and exit status 2."""
    try:
        objects = [each for name in apps or () for each in _load(name)]
        configure(ledger=ledger, namespace=namespace)
        _refuse_missing_ledger()
        yield objects
    except TrueactError as error:
        say(f"Error: {' '.join(str(error).split())}", error=True)
        raise typer.Exit(2) from None


def _load(name: str) -> list[object]:
    module = name.partition(":")[0].removesuffix(".py").removeprefix("./").replace("/", ".")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            objects = list(vars(importlib.import_module(module)).values())
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Cannot import {name}: {type(error).__name__}: {error}") from None
    for each in objects[:]:
        if type(each) in (dict, list, tuple):
            objects += each.values() if type(each) is dict else each
    return objects


def _refuse_missing_ledger() -> None:
    """A new, empty ledger would say that all is well."""
    ledger = current_ledger()
    if isinstance(ledger, MemoryLedger):
        raise ConfigError("A memory:// ledger lives inside one process. No command can reach it.")
    if isinstance(ledger, SQLiteLedger) and not os.path.exists(ledger._path):
        raise ConfigError(
            f"There is no ledger at {ledger._path}. Run this in the application's working"
            " directory, or set TRUEACT_LEDGER or --ledger."
        )
    if not ledger.exists():
        raise ConfigError(
            "That database holds no ledger. Check its name or number in TRUEACT_LEDGER or --ledger."
        )
