"""Values that are small in memory and vast when written out. Walking one would never end."""

from dataclasses import dataclass

import pytest

import trueact
from tests.support import telemetry as support
from trueact import Applied, ConfigError, Key, ResultLost, verified

telemetry = support.telemetry


@dataclass
class Pair:
    left: object
    right: object


def doubled(join):
    value = "leaf"
    for _ in range(60):
        value = join(value, value)
    return value


VAST = {
    "range": lambda: range(10**30),
    "lists": lambda: doubled(lambda *both: list(both)),
    "dicts": lambda: doubled(lambda left, right: {"left": left, "password": right}),
    "objects": lambda: doubled(Pair),
    "text": lambda: ["x" * 10**6] * 20_000,
    "numbers": lambda: {"all": [1 << 10**6] * 20_000},
}


@pytest.fixture(params=VAST)
def vast(request, monkeypatch, telemetry):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    return VAST[request.param]


def test_as_an_argument_it_is_refused(vast):
    sent = []
    with pytest.raises(ConfigError, match=r"'rows'.* larger than 32 MiB"):
        verified(name="load")(lambda rows: sent.append(1))(vast())
    assert sent == []


def test_as_a_result_it_is_returned_and_not_stored(vast, run):
    value = vast()
    dump = verified(name="dump", postcondition=lambda: Applied(value))(lambda pin: value)
    is_same = dump("7319") is value  # A failed assertion would print it.
    assert is_same
    with pytest.raises(ResultLost):
        dump("7319")


@pytest.mark.parametrize("way", ["ignored", "read", "observed", "held"])
def test_where_it_is_no_part_of_an_identity_the_call_is_made(vast, way, run):
    options = {"ignored": {"key": Key(ignore="rows")}, "read": {"kind": "read"}}.get(way, {})
    if way == "observed":
        trueact.configure(mode="observe")
    held = vast()
    tool = verified(name="count", **options)(lambda rows: (held, rows) and 1)
    assert tool(None if way == "held" else vast()) == 1


def test_an_argument_that_is_only_large_is_sent_once(run, monkeypatch):
    monkeypatch.setattr("trueact._values.codec.MAX_VALUE_BYTES", limit := 2**20)
    sent = []
    upload = verified(name="upload")(lambda file, table: sent.append(len(file[0])))
    for _ in range(2):
        upload(["x" * (limit + 1)], [[0] * 100] * 100)
    assert sent == [limit + 1]
