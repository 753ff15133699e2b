"""structlog events, through the application's configuration but never to standard output."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, Literal, ParamSpec

import structlog

Level = Literal["debug", "info", "warning", "error"]
_P = ParamSpec("_P")

_LEVELS = logging.getLevelNamesMapping()
_MAX_SAID = 10_000
_stdlib = logging.getLogger("trueact")
_said: set[tuple[object, ...]] = set()


def quietly(function: Callable[_P, None]) -> Callable[_P, None]:
    """Telemetry's failures are its own."""

    @functools.wraps(function)
    def quiet(*args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            _stdlib.debug("%s failed with %s", function.__qualname__, type(error).__name__)

    return quiet


@quietly
def log(level: Level, event: str, **fields: object) -> None:
    if structlog.is_configured():
        getattr(_configured_logger(), level)(event, **fields)
    elif _stdlib.isEnabledFor(_LEVELS[level.upper()]):
        getattr(_default_logger(), level)(event, **fields)


def log_once(event: str, **fields: object) -> None:
    """A warning that is given once for each set of fields."""
    occasion = (event, *fields.values())
    if occasion not in _said and len(_said) < _MAX_SAID:
        _said.add(occasion)
        log("warning", event, **fields)


def _configured_logger() -> Any:
    logger = structlog.get_config()["logger_factory"]("trueact")
    # structlog's default is standard output, which belongs to the protocol in a stdio MCP server.
    file = getattr(logger, "_file", None)
    if file is not None and _is_standard_output(file):
        is_binary = isinstance(logger, structlog.BytesLogger)
        logger = type(logger)(sys.stderr.buffer if is_binary else sys.stderr)
    return structlog.wrap_logger(logger)


def _is_standard_output(file: Any) -> bool:
    streams = (sys.stdout, getattr(sys.stdout, "buffer", None), structlog._output.stdout)  # type: ignore[attr-defined]
    return any(file is stream for stream in streams) or getattr(file, "name", "") == "<stdout>"


@functools.cache
def _default_logger() -> Any:
    # With no handlers, the standard library prints warnings and errors to standard error.
    render = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.wrap_logger(
        _stdlib, processors=[render], wrapper_class=structlog.stdlib.BoundLogger
    )
