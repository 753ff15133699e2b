"""What an exception says about whether a write happened.

Clients are recognised by the names in an exception's class hierarchy and by the attributes that
carry a status, so none of them is imported.
"""

import email.utils
import errno
import functools
import math
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from datetime import UTC
from typing import Any

from pydantic import ValidationError

from trueact._errors import TrueactError

_MAX_CHAIN = 200

_TRANSPORT_WORDS = re.compile(
    r"Time[dD]?[oO]ut|Connect(ion|or)?(Error|Exception|Closed|Failure|Lost|Reset)|Disconnect"
    r"|(SSL|TLS|Transport|Network|Protocol|Proxy|JSONDecode)Error|IncompleteRead"
)
_AMBIGUOUS_CLASSES = frozenset(
    {
        "builtins.EOFError",
        "builtins.UnicodeDecodeError",
        "socket.gaierror",
        "http.HTTPException",
        "urllib.URLError",
        "xml.ParseError",
        "urllib3.DecodeError",
        "urllib3.MaxRetryError",
        "requests.ChunkedEncodingError",
        "requests.ContentDecodingError",
        "requests.RetryError",
        "requests.TooManyRedirects",
        "httpx.DecodingError",
        "httpx.TooManyRedirects",
        "aiohttp.ClientPayloadError",
        "aiohttp.ClientResponseError",
        "anyio.BrokenResourceError",
        "anyio.ClosedResourceError",
        "anyio.EndOfStream",
        "botocore.HTTPClientError",
        "botocore.ResponseParserError",
        "openai.APIResponseValidationError",
        "stripe.APIError",
        "smtplib.SMTPConnectError",
    }
)
# Raised while connecting, so before any of the request left.
_CONNECT_CLASSES = frozenset(
    {
        "builtins.ConnectionRefusedError",
        "socket.gaierror",
        "ssl.SSLCertVerificationError",
        "smtplib.SMTPConnectError",
        "urllib3.ConnectTimeoutError",
        "requests.ConnectTimeout",
        "httpx.ConnectError",
        "httpx.ConnectTimeout",
        "httpx.PoolTimeout",
        "httpcore.ConnectError",
        "httpcore.ConnectTimeout",
        "httpcore.PoolTimeout",
        "aiohttp.ClientConnectorError",
        "aiohttp.ConnectionTimeoutError",
        "botocore.EndpointConnectionError",
        "botocore.ConnectTimeoutError",
        "psycopg.ConnectionTimeout",
    }
)
# Raised in either phase: only the error that they wrap tells which.
_WRAPPER_CLASSES = frozenset(
    {
        "urllib.URLError",
        "urllib3.MaxRetryError",
        "urllib3.SSLError",
        "requests.ConnectionError",
        "botocore.SSLError",
        "openai.APIConnectionError",
        "anthropic.APIConnectionError",
        "stripe.APIConnectionError",
    }
)
_SMTP_REJECTIONS = frozenset(
    {"smtplib.SMTPSenderRefused", "smtplib.SMTPRecipientsRefused", "smtplib.SMTPDataError"}
)
_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTUNREACH}
_TRY_LATER_STATUSES = {408, 421, 425, 429}
_MAYBE_APPLIED_STATUSES = {409, 424, 499}
_REJECTED_STATUSES = {400, 401, 402, 403, 404, 405, 406, 410, 411, 413, 414, 415, 422, 428, 431}
_AMBIGUOUS_GRPC_CODES = {
    *("UNAVAILABLE", "DEADLINE_EXCEEDED", "UNKNOWN", "RESOURCE_EXHAUSTED"),
    *("INTERNAL", "ABORTED", "CANCELLED", "DATA_LOSS"),
}
_SLIPS = (LookupError, AttributeError, TypeError, ValidationError, StopIteration, NameError)


def unsent(error: BaseException) -> bool:
    """Whether `error` shows that a request had no effect: no connection, a 429 or a plain 4xx.

    Use it as `no_effect=trueact.unsent`, and only for a body that sends one request with its
    client's retries off: an exception describes the last request, not the whole function.
    """
    proven = _proves_no_effect(error) or (
        error.__cause__ is not None and _proves_no_effect(error.__cause__)
    )
    return proven and not _leaves_doubt(error, None)


def is_ambiguous(error: BaseException, outside: BaseException | None = None) -> bool:
    """Whether the write may have landed. `outside` was being handled before the tool was called."""
    return any(_is_ambiguous_link(link) for link in chain(error, outside))


def is_slip(error: BaseException) -> bool:
    """Whether this looks like a bug in the tool, which may well have come after its write."""
    if isinstance(error, BaseExceptionGroup):
        return any(is_slip(member) for member in error.exceptions)
    return isinstance(error, _SLIPS) or isinstance(error.__cause__, _SLIPS)


def follows_a_maybe(error: BaseException, outside: BaseException | None) -> bool:
    """Whether `error` was raised while handling a separate failure that may have had an effect."""
    if _proves_no_effect(error):
        return _leaves_doubt(error, outside)
    earlier = error.__context__
    if earlier is None or earlier is outside or earlier in _wrapped(error):
        return False
    return _leaves_doubt(earlier, outside)


def chain(error: BaseException, outside: BaseException | None = None) -> Iterator[BaseException]:
    """`error` and everything behind it, up to any Trueact error, which has been judged already."""
    pending, seen = [error], {id(outside)} - {id(error)}
    while pending and len(seen) < _MAX_CHAIN:
        link = pending.pop()
        if id(link) not in seen and not isinstance(link, TrueactError):
            seen.add(id(link))
            yield link
            pending += _behind(link)


def retry_after(error: BaseException) -> float | None:
    """The pause that the service asked for, in seconds."""
    for link in chain(error):
        headers = _headers(link)
        for name, scale in (("retry-after-ms", 1e-3), ("x-amz-retry-after", 1e-3)):
            if (seconds := _number(headers.get(name))) is not None:
                return seconds * scale
        if (text := headers.get("retry-after")) is not None:
            seconds = _number(text)
            return _seconds_until(text) if seconds is None else seconds
    return None


def label(error: BaseException) -> str:
    """The error's class and status. Its message may hold secrets, so that is left out."""
    status = _status(error)
    return type(error).__name__ + (f" {status}" if status else "")


def lineage(kind: type) -> frozenset[str]:
    """`package.Class` for the class and each of its bases."""
    return _lineage(kind)


@functools.lru_cache(maxsize=512)
def _lineage(kind: type) -> frozenset[str]:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return frozenset(
        # httpx2 and psycopg2 share their class names with httpx and psycopg.
        f"{package.removesuffix('2')}.{base.__name__}"
        for package, base in zip(packages, kind.__mro__, strict=True)
    )


def _is_a(error: BaseException, names: frozenset[str]) -> bool:
    return not names.isdisjoint(lineage(type(error)))


def _is_ambiguous_link(error: BaseException) -> bool:
    names = lineage(type(error))
    if status := _status(error):
        return (
            not 400 <= status < 500
            or status in _TRY_LATER_STATUSES | _MAYBE_APPLIED_STATUSES
            or _is_throttled(error)
            or _is_key_mismatch(error)
            or _was_resent(error)
        )
    if "grpc.RpcError" in names and callable(code := getattr(error, "code", None)):
        return getattr(code(), "name", "UNKNOWN") in _AMBIGUOUS_GRPC_CODES
    if "psycopg.OperationalError" in names:
        sqlstate = _attribute(error, "sqlstate") or _attribute(error, "pgcode") or "08"
        return str(sqlstate).startswith(("08", "57P", "40003"))
    if isinstance(error, ValidationError):
        return any(problem["type"] == "json_invalid" for problem in error.errors())
    if type(error).__name__ == "SMTPResponseException":
        return True  # A bad reply to QUIT, which comes after the message was accepted.
    return (
        not names.isdisjoint(_AMBIGUOUS_CLASSES)
        or any(_TRANSPORT_WORDS.search(name) for name in names)
        or (isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS)
    )


def _proves_no_effect(error: BaseException, depth: int = 0) -> bool:
    if status := _status(error):
        return status in _REJECTED_STATUSES | _TRY_LATER_STATUSES and not _is_key_mismatch(error)
    if _is_a(error, _WRAPPER_CLASSES) and not _is_a(error, _CONNECT_CLASSES) and depth < 8:
        inner = _wrapped(error) or _behind(error)
        return bool(inner) and _proves_no_effect(inner[0], depth + 1)
    return _is_a(error, _CONNECT_CLASSES | _SMTP_REJECTIONS)


def _leaves_doubt(error: BaseException, outside: BaseException | None) -> bool:
    explained: list[BaseException] = []
    for link in chain(error, outside):
        if _was_resent(link):
            return True
        if _proves_no_effect(link):
            # A client's connect timeout wraps the socket's, which alone could be either phase.
            if _is_a(link, _CONNECT_CLASSES) and type(link).__module__ != "builtins":
                explained += filter(_is_low_level, _behind(link))
        elif link in explained:
            explained += filter(_is_low_level, _wrapped(link))
        elif _is_ambiguous_link(link):
            return True
    return False


def _is_low_level(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] in ("builtins", "ssl", "socket", "anyio")


def _wrapped(error: BaseException) -> list[BaseException]:
    candidates = [error.__cause__, _attribute(error, "reason"), *error.args]
    if isinstance(error, BaseExceptionGroup):
        candidates += error.exceptions
    if error.__suppress_context__ and error.__cause__ is None:
        candidates.append(error.__context__)
    return [each for each in candidates if isinstance(each, BaseException)]


def _behind(error: BaseException) -> list[BaseException]:
    return _wrapped(error) + ([error.__context__] if error.__context__ is not None else [])


def _was_resent(error: BaseException) -> bool:
    """Whether the client shows signs of an earlier request: its own retry, or a redirect."""
    retries = _attribute(error, "request", "headers", "x-stainless-retry-count")
    if (
        retries not in (None, "0")
        or _attribute(error, "response", "ResponseMetadata", "RetryAttempts")
        or _attribute(error, "response", "history")
        or _attribute(error, "history")
    ):
        return True
    # A failure to connect carries no such mark, but the client's own loop is in the traceback.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0].removesuffix("2")
        if package in ("urllib", "urllib3", "requests", "httpx", "aiohttp", "botocore", "stripe"):
            local = frame.f_locals
            if (
                frame.f_code.co_name in ("resolve_redirects", "http_error_302")
                or local.get("history")
                or local.get("num_retries")
                or local.get("attempts", 1) != 1
                or _attribute(local, "retries", "history")
            ):
                return True
    return False


def _is_throttled(error: BaseException) -> bool:
    """A rate limit under another status, as GitHub's 403 and AWS's 400 are."""
    headers = _headers(error)
    return (
        "retry-after" in headers
        or (_status(error) == 403 and headers.get("x-ratelimit-remaining") == "0")
        or "Throttl" in str(_attribute(error, "response", "Error", "Code"))
    )


def _is_key_mismatch(error: BaseException) -> bool:
    """The provider has seen this key before, so an earlier request did arrive."""
    code = _attribute(error, "response", "Error", "Code")
    return "Idempoten" in f"{type(error).__name__} {code}"


def _status(error: BaseException) -> int | None:
    paths: list[tuple[str, ...]] = [
        ("status_code",),
        ("http_status",),
        ("status",),
        ("response", "status_code"),
        ("response", "status"),
        ("response", "ResponseMetadata", "HTTPStatusCode"),
    ]
    if type(error).__module__.startswith("google"):
        paths.append(("code",))
    found = (_attribute(error, *path) for path in paths)
    return next((int(s) for s in found if isinstance(s, int) and 200 <= s < 600), None)


def _headers(error: BaseException) -> dict[str, str]:
    for path in (
        ("headers",),
        ("response", "headers"),
        ("response", "ResponseMetadata", "HTTPHeaders"),
    ):
        if callable(items := getattr(_attribute(error, *path), "items", None)):
            return {str(name).lower(): str(value) for name, value in items()}
    return {}


def _attribute(target: Any, *path: str) -> Any:
    try:
        for name in path:
            target = target[name] if isinstance(target, Mapping) else getattr(target, name)
    except Exception:  # Some clients' properties raise when they are unset.
        return None
    return target


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None


def _seconds_until(http_date: str) -> float | None:
    try:
        moment = email.utils.parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
