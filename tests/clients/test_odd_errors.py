"""Groups, cycles, hostile attributes, and ordinary errors that only resemble a lost reply."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import aiohttp.web
import httpx
import pydantic
import pytest
import requests

from tests.clients.verdicts import MAYBE, OWN, REJECTED, RETRY, judge, raised, through_a_tool
from tests.clients.verdicts import verdict as verdict_on
from trueact import _failures


def error(name="Failure", base=Exception, cause=None, context=None, **attributes):
    made = type(name, (base,), attributes)()
    made.__context__ = context
    if cause is not None:
        made.__cause__ = cause
    return made


def throw(thrown):
    raise thrown


def test_classifying_imports_no_client():
    script = """
import json, sys, trueact
from trueact import _failures
def write():
    raise ConnectionRefusedError
try:
    trueact.verified(no_effect=trueact.unsent, retry=trueact.Retry(attempts=1))(write)()
except ConnectionRefusedError as error:
    assert trueact.unsent(error) and _failures.is_ambiguous(error)
    print(json.dumps(list(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    clients = {"smtplib", "requests", "urllib3", "httpx", "httpx2", "httpcore", "aiohttp", "anyio"}
    clients |= {"openai", "stripe", "botocore", "psycopg", "grpc", "github", "urllib.request"}
    assert clients.isdisjoint(json.loads(done.stdout))


OWN_ERRORS = {
    "a bad value": lambda: int("timeout"),
    "alarming words": lambda: throw(RuntimeError("503: connection reset, timed out")),
    "a missing file": lambda: open("/missing/file").close(),
    "a full disk": lambda: throw(OSError(28, "No space left on device")),
    "bad SQL": lambda: sqlite3.connect(":memory:").execute("nonsense"),
    "a bad field": lambda: pydantic.TypeAdapter(int).validate_python("x"),
    "a failed command": lambda: throw(subprocess.CalledProcessError(503, "deploy")),
    "a status in words": lambda: throw(error(status="503")),
    "an exit status": lambda: throw(error(status=255)),
    "a code": lambda: throw(error(code=503)),
    "a history": lambda: throw(error(history=["hello"])),
    "a bad setting": lambda: throw(error("InvalidTimeoutValue", ValueError)),
    "no scheme in requests": lambda: requests.post("nowhere"),
    "no scheme in httpx": lambda: httpx.post("nowhere", verify=False),
    "a status for the tool's own caller": lambda: throw(aiohttp.web.HTTPNotFound()),
}


@pytest.mark.parametrize("name", OWN_ERRORS)
def test_ordinary_errors_are_the_tools_own(name):
    assert verdict_on(raised(OWN_ERRORS[name])) == OWN


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (error("ReadTimeoutError"), MAYBE),
        (error("ServiceConnectionError"), MAYBE),
        (OSError(113, "No route to host"), MAYBE),
        (BrokenPipeError(), MAYBE),
        (asyncio.IncompleteReadError(b"", 9), MAYBE),
        (error(status_code=503), MAYBE),
        (error(response=SimpleNamespace(status=404)), REJECTED),
        # Some gateways' clients make up a status for a failure of their own.
        (error("Timeout", status_code=408), MAYBE),
        (error("APIConnectionError", status_code=400), MAYBE),
        (error(status_code=400, cause=TimeoutError()), MAYBE),
        (error(cause=ConnectionRefusedError()), RETRY),
        (error(cause=error(cause=error(status_code=404))), REJECTED),
        # Raised after the refusal was handled, so perhaps after another request.
        (error(context=ConnectionRefusedError()), MAYBE),
        (error(context=error(status_code=404)), OWN),
        (error(base=ConnectionRefusedError, context=TimeoutError()), MAYBE),
        (error(base=ConnectionRefusedError, cause=TimeoutError()), MAYBE),
        (error(base=TimeoutError, cause=ConnectionRefusedError()), MAYBE),
        # A task that is missing from a group may have succeeded.
        (ExceptionGroup("", [ConnectionRefusedError()]), MAYBE),
        (ExceptionGroup("", [error(status_code=404)]), OWN),
        (ExceptionGroup("", [ValueError(), ExceptionGroup("", [TimeoutError()])]), MAYBE),
        (error(cause=ExceptionGroup("", [ConnectionRefusedError(), TimeoutError()])), MAYBE),
    ],
)
def test_shapes(made, expected):
    assert verdict_on(made) == expected


@pytest.mark.parametrize(("last", "expected"), [(ValueError, OWN), (TimeoutError, MAYBE)])
def test_a_cycle(last, expected):
    first, second = ValueError(), last()
    first.__cause__, second.__cause__, second.__context__ = second, first, second
    assert judge(throw, first) == expected


def test_a_timeout_at_the_end_of_a_long_chain():
    link = TimeoutError()
    for _ in range(3000):
        link, earlier = ConnectionRefusedError(), link
        link.__context__ = earlier
    assert verdict_on(link) == MAYBE


@pytest.mark.parametrize(
    ("link", "in_doubt"), [("cause", False), ("context", True)], ids=["from", "while handling"]
)
def test_a_declared_error_speaks_for_its_cause_alone(link, in_doubt):
    made = error(**{link: raised(throw, TimeoutError())})
    assert through_a_tool(lambda: throw(made), type(made))[1] is in_doubt


def explode(*args):
    raise RuntimeError("hostile")


class Hostile:
    __bool__ = __eq__ = __str__ = __getitem__ = __call__ = items = explode
    __hash__ = None


ATTRIBUTES = ["status", "response", "request", "headers", "reason", "history", "body", "errno"]


@pytest.mark.parametrize("base", [TimeoutError, ConnectionRefusedError, OSError])
@pytest.mark.parametrize("value", [property(explode), Hostile(), property(lambda s: type(s)())])
def test_hostile_attributes_never_replace_the_tools_error(base, value):
    made = error(base=base, __eq__=explode, __hash__=None, **dict.fromkeys(ATTRIBUTES, value))
    seen, in_doubt = through_a_tool(lambda: throw(made))
    assert seen is made
    assert in_doubt or base is not TimeoutError
    assert _failures.retry_after(made) is None


def test_an_error_that_cannot_be_read_is_a_maybe():
    assert judge(throw, error(status_code=400, headers=Hostile())) == MAYBE


def test_a_label_leaves_the_message_out():
    made = type("Denied", (Exception,), {"status_code": 401})("sk_live_secret")
    assert _failures.label(made) == "Denied 401"
