"""Settings: what `configure` was given, then the environment, then the defaults."""

import contextlib
import difflib
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from trueact._core.errors import ConfigError, suggest
from trueact._core.policy import to_seconds

DEFAULT_LEDGER = "default"  # No URL: see `_ledger/default.py`.
# Names the folder of a campaign's trial, whose ledger and span file win over every other setting.
TRIAL = "_TRUEACT_TRIAL"
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_MODES = ("enforce", "observe")
_TELEMETRY = (
    "TRUEACT_SPANS",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
    "OTEL_METRICS_EXPORTER",
    CAPTURE_CONTENT,
)
_VARIABLES = (
    *("TRUEACT_LEDGER", "TRUEACT_NAMESPACE", "TRUEACT_LEASE", "TRUEACT_RETENTION", "TRUEACT_MODE"),
    *("TRUEACT_TENANT", "TRUEACT_CHAOS", TRIAL, *_TELEMETRY),
)

_VITAL = ("TRUEACT_LEDGER", "TRUEACT_NAMESPACE")

configured: dict[str, Any] = {}
# Where a relative TRUEACT_LEDGER starts, by its value. A tool may change directory before a call.
_began_in: dict[str, str] = {}


class Settings(NamedTuple):
    ledger: str
    namespace: str
    lease: float
    retention: float
    is_observing: bool
    asks_for_chaos: bool
    asks_for_telemetry: bool
    tenant: str | None = None
    problem: str = ""  # With a setting of the ledger, which a read does not need.


def settings() -> Settings:
    return _checked(lenient_settings())


def lenient_settings() -> Settings:
    return _parse(tuple(configured.items()), *map(os.environ.get, _VARIABLES))


class Snapshot:
    """The settings for the calls of one run, since looking for a dozen unset variables is slow.

    They are taken again if the number of variables changes, or one that was set, or one that says
    which records a call meets.
    """

    def __init__(self) -> None:
        size, given = len(os.environ), dict(configured)
        found = {name: os.environ.get(name) for name in _VARIABLES}
        self._names = [name for name in _VARIABLES if found[name] is not None or name in _VITAL]
        self._seen = size, given, [found[name] for name in self._names]
        self.settings = _parse(tuple(given.items()), *found.values())

    def is_current(self) -> bool:
        return (len(os.environ), configured, [*map(os.environ.get, self._names)]) == self._seen


def update(options: dict[str, Any]) -> None:
    """Add to `configured`, unless an option is bad."""
    given = tuple((configured | options).items())
    _checked(_parse.__wrapped__(given, *map(os.environ.get, _VARIABLES)))
    configured.update(options)


def is_observing() -> bool:
    return lenient_settings().is_observing


def chaos_allowed() -> bool:
    return bool(configured.get("chaos", True))


def variable(name: str) -> str:
    if trial := os.environ.get(TRIAL):
        if name == "TRUEACT_SPANS":
            return os.path.join(trial, "spans.jsonl")
        if name.startswith("OTEL_EXPORTER_"):
            return ""
    return _unquoted(os.environ.get(name))


def starting_folder(url: str) -> str:
    """The working directory as Trueact was imported, if TRUEACT_LEDGER has been `url` since."""
    return _began_in.get(url, "")


def note_for_trial(file: str, word: str) -> None:
    """Written at once, since the process may be killed next."""
    if trial := os.environ.get(TRIAL):
        with contextlib.suppress(OSError), Path(trial, file).open("a", encoding="utf-8") as notes:
            notes.write(f"{word}\n")


def refuse_misspelt_variables() -> None:
    """Without one of these two, calls would quietly meet the wrong records."""
    unset = [
        option
        for option in ("LEDGER", "NAMESPACE")
        if option.lower() not in configured and f"TRUEACT_{option}" not in os.environ
    ]
    for name in list(os.environ):
        prefix, _, option = name.partition("_")
        if prefix == "TRUEACT" and (near := difflib.get_close_matches(option, unset, cutoff=0.75)):
            raise ConfigError(f"There is no variable {name}. Did you mean TRUEACT_{near[0]}?")


@functools.lru_cache(maxsize=1)
def _parse(options: tuple[tuple[str, Any], ...], *values: str | None) -> Settings:
    given, found = dict(options), dict(zip(_VARIABLES, map(_unquoted, values), strict=True))
    mode = (given.get("mode") or found["TRUEACT_MODE"] or "enforce").lower()
    if mode not in _MODES:
        raise ConfigError(f"There is no TRUEACT_MODE {mode!r}. {suggest(mode, _MODES)}")
    namespace = given.get("namespace", found["TRUEACT_NAMESPACE"])
    tenant = given.get("tenant", found["TRUEACT_TENANT"])
    problems = [
        f"TRUEACT_{name} must be at most 200 printable characters."
        for name, text in (("NAMESPACE", namespace), ("TENANT", tenant))
        if not text.isprintable() or len(text) > 200
    ]

    def seconds(name: str, default: float) -> float:
        variable = f"TRUEACT_{name.upper()}"
        with contextlib.suppress(ValueError):
            if value := to_seconds(
                given[name] if name in given else float(found[variable] or default)
            ):
                return value
        source = f"configure({name}=...)" if name in given else variable
        problems.append(f"{source} must be a positive number of seconds, such as {default:g}.")
        return default

    return Settings(
        ledger=found[TRIAL] or given.get("ledger") or found["TRUEACT_LEDGER"] or DEFAULT_LEDGER,
        namespace=namespace,
        lease=seconds("lease", 15.0),
        retention=seconds("retention", 7 * 86400.0),
        is_observing=mode == "observe",
        asks_for_chaos=bool(found["TRUEACT_CHAOS"]),
        asks_for_telemetry=any(found[name] for name in (TRIAL, *_TELEMETRY)),
        tenant=tenant or None,
        problem=problems[0] if problems else "",
    )


def _checked(found: Settings) -> Settings:
    if found.problem:
        raise ConfigError(found.problem)
    return found


def _unquoted(text: str | None) -> str:
    """Without the blanks and quotes that env files leave on a value."""
    text = (text or "").strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


with contextlib.suppress(OSError):
    _began_in[variable("TRUEACT_LEDGER")] = os.getcwd()
