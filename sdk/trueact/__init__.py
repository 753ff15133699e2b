"""Make an AI agent's tool calls safe.

PYTEST_DONT_REWRITE: `trueact run` imports this before pytest could.
"""

from trueact import calls, chaos, models
from trueact._call import Call
from trueact._context import current
from trueact._decorator import verified
from trueact._errors import (
    ConfigError,
    Conflicted,
    InDoubt,
    KeyConflict,
    LedgerError,
    NotApplied,
    PartlyApplied,
    Refused,
    ResultLost,
    TrueactError,
)
from trueact._failures import unsent
from trueact._hooks.patching import instrument, uninstrument
from trueact._policy import Key, Policy, Retry
from trueact._run import Run, run
from trueact._settings import configure
from trueact._verdicts import Applied, Conflict, Partial, Unknown

__all__ = [
    "Applied",
    "Call",
    "ConfigError",
    "Conflict",
    "Conflicted",
    "InDoubt",
    "Key",
    "KeyConflict",
    "LedgerError",
    "NotApplied",
    "Partial",
    "PartlyApplied",
    "Policy",
    "Refused",
    "ResultLost",
    "Retry",
    "Run",
    "TrueactError",
    "Unknown",
    "calls",
    "chaos",
    "configure",
    "current",
    "instrument",
    "models",
    "run",
    "uninstrument",
    "unsent",
    "verified",
]
