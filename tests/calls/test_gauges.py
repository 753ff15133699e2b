import sqlite3
import threading
import time
from contextlib import closing

import trueact
from tests.calls.doubts import dark_tool, in_doubt, orphan, rewrite
from tests.support.bank import Bank
from tests.support.flavours import Flavour, eventually, in_background
from tests.support.python import python
from trueact import Unknown, calls, verified

pytest_plugins = ["tests.support.telemetry"]

COUNT, AGE = "trueact.calls.unresolved", "trueact.calls.unresolved.age"


def read(telemetry, name):
    return {each.attributes.get("gen_ai.tool.name"): each.value for each in telemetry.points(name)}


def test_the_gauges_rise_and_return_to_zero(telemetry, flavour, store):
    bank, charge = dark_tool(flavour, "lost_reply", "lost_reply")
    old, killed = in_doubt(charge, "A"), in_doubt(charge, "B")
    rewrite(old, first_sent_at=time.time() - 3600)
    orphan(killed)
    eventually(lambda: read(telemetry, COUNT) == {"charge": 2})
    calls.verify(old)  # A check that settles nothing does not make the call younger.
    assert 3600 <= read(telemetry, AGE)["charge"] < 3900
    bank.is_dark = False
    calls.verify()
    assert read(telemetry, COUNT) == read(telemetry, AGE) == {"charge": 0}


def test_a_healthy_running_call_and_a_pause_count_for_nothing(telemetry):
    release = threading.Event()

    @verified
    def send():
        release.wait(60)

    sending = in_background(send)
    eventually(lambda: "send" in read(telemetry, COUNT) and calls.find())
    calls.pause(send)
    assert calls.find()[0].state == "running"
    assert read(telemetry, COUNT) == {"send": 0}
    release.set()
    sending.result()


def test_a_call_still_counts_while_it_is_being_verified(telemetry):
    counts = []

    def look():
        counts.append(read(telemetry, COUNT)["send"])
        return Unknown() if len(counts) == 2 else len(counts) > 2

    @verified(postcondition=look, retry=trueact.Retry(deadline=0))
    def send():
        raise TimeoutError

    in_doubt(send)
    calls.verify()
    assert counts == [0, 0, 1]


def test_an_unreadable_ledger_is_not_reported_as_zero(telemetry, flavour, tmp_path):
    in_doubt(Bank("lost_reply").tool(flavour), "A")
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as database:
        database.execute("DROP TABLE records")
    assert read(telemetry, COUNT) == {}
    assert telemetry.events("trueact.gauges_failed")


RESTARTED = """
import os, sys
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
import trueact

@trueact.verified
def send(): ...

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
for url in (None, sys.argv[1]):
    trueact.configure(ledger=url)
    count = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0]
    print(count.name, [point.value for point in count.data.data_points], os.listdir())
"""


def test_the_gauges_report_before_any_call_and_create_no_ledger(tmp_path, monkeypatch):
    in_doubt(Bank("lost_reply").tool(Flavour(is_async=False)), "A")
    (folder := tmp_path / "app").mkdir()
    monkeypatch.delenv("TRUEACT_LEDGER", raising=False)
    done = python("-c", RESTARTED, f"sqlite:///{tmp_path}/ledger.db", cwd=folder)
    assert done.stdout.splitlines() == [f"{COUNT} [0] []", f"{COUNT} [1] []"], done.stderr
