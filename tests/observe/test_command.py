"""`trueact run --observe`, on a real LangGraph agent behind a proxy that loses things."""

import http.client
import json
import random
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.command import command
from tests.support.python import python
from tests.wire.services import LOST, Reply, Service

RUN = ["-m", "trueact", "run", "--observe", "--", sys.executable]
TICKETS = 25
TWICE = ("duplicate", "resend", "hidden_retry")
TOOLS = {"refunds": "refund", "mails": "send_mail", "tickets": "open_ticket"}


class LossyProxy(Service):
    def __init__(self, service):
        self._behind, self._luck = service, random.Random(1)
        super().__init__()

    def take(self, request):
        luck = self._luck.random()
        if luck < 0.12:
            return LOST
        with closing(http.client.HTTPConnection(self._behind.host)) as far:
            far.request(request.method, request.target, request.body)
            status = far.getresponse().status
        return LOST if luck < 0.36 else Reply(status)


def observed(*words, cwd, **options):
    return python(*RUN, *words, cwd=cwd, **options)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    (folder / "agent.py").write_text(Path(__file__).with_name("agent.py").read_text())
    with closing(Service()) as service, closing(LossyProxy(service)) as proxy:
        done = observed("agent.py", proxy.url, str(TICKETS), cwd=folder, env={"PATH": ""})
    assert done.returncode == 0, done.stderr
    (done.file,) = folder.glob(".trueact/observed-*.jsonl")
    done.spans = [json.loads(line) for line in done.file.read_text().splitlines()]
    done.effects = Counter(
        (json.loads(each.body)["order"], TOOLS[each.target.rpartition("/")[2]])
        for each in service.effects
    )
    return done


def findings(seen, *kinds):
    found = Counter()
    for span in seen.spans:
        about = map(span["attributes"].get, ("gen_ai.conversation.id", "gen_ai.tool.name"))
        events = [each["attributes"] for each in span["events"]]
        found[tuple(about)] += sum(each["count"] for each in events if each.get("kind") in kinds)
    return +found


def test_every_duplicate_that_the_service_counted_is_named(seen):
    duplicates = seen.effects - Counter(dict.fromkeys(seen.effects, 1))
    assert {tool for _, tool in duplicates} == {"refund", "send_mail"}
    assert duplicates <= findings(seen, *TWICE)
    counts = seen.stderr.replace(", once:", ", 1 times:")
    printed = re.findall(r"(?:[Dd]uplicate|Hidden retry), (\d+) times", counts)
    assert sum(map(int, printed)) == findings(seen, *TWICE).total()


def test_every_missing_ticket_is_named(seen):
    wanted = {(f"A{number}", "open_ticket") for number in range(TICKETS)}
    assert set() < wanted - seen.effects.keys() <= findings(seen, "swallowed").keys()


def test_a_run_is_a_success_only_if_each_thing_was_done_once(seen):
    runs = [each["attributes"] for each in seen.spans if each["name"].startswith("invoke_agent")]
    fine = [run["gen_ai.conversation.id"] for run in runs if run["trueact.outcome"] == "success"]
    assert len(runs) == TICKETS
    assert {seen.effects[order, tool] for order in fine for tool in TOOLS.values()} == {1}


def test_the_program_is_left_as_it_was(seen):
    assert seen.stdout == "All done.\n" * TICKETS
    assert not list(seen.file.parent.glob("*.db"))


def test_it_says_which_tools_write_and_what_to_add(seen):
    assert re.search(r"`refund`, \d+ calls: POST 127.0.0.1:\d+/orders/\*/refunds\n", seen.stderr)
    source = (seen.file.parents[1] / "agent.py").read_text().splitlines()
    places = re.findall(r"Put `@verified` directly on its `def` \(agent.py:(\d+)\)", seen.stderr)
    defined = {re.search(r"def (\w+)", source[int(line) - 1])[1] for line in places}
    assert defined == {*TOOLS.values()}


def test_the_report_shows_the_same(seen, tmp_path):
    report = command("report", seen.file, "--html", tmp_path / "page.html")
    assert report.stdout.rpartition("\nWrote")[0] in seen.stderr
    assert "Hidden retry" in report.stdout
    assert "Hidden retry" in (tmp_path / "page.html").read_text()


PAYS = """
import sys, time, trueact
@trueact.verified(key="order")
def pay(order): print("sent", flush=True)
pay("A"), pay("A")
"""


def test_the_exit_status_is_the_programs_and_earlier_spans_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEACT_SPANS", "spans.jsonl")
    observed("-c", PAYS, cwd=tmp_path)
    done = observed("-c", f"import os; os.chdir('/')\n{PAYS}sys.exit(7)", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "sent\nsent\n")
    assert "Duplicate, once: `pay`" in done.stderr
    assert "Duplicate, 2 times" in command("report", tmp_path / "spans.jsonl").stdout


def test_a_server_that_is_stopped_still_gets_its_assessment(tmp_path):
    words = [sys.executable, *RUN, "-c", f"{PAYS}print('ready', flush=True); time.sleep(150)"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=tmp_path, **pipes) as server:
        assert "ready\n" in server.stdout
        server.terminate()
        assert "Duplicate, once" in server.stderr.read()
    assert server.returncode == 128 + signal.SIGTERM


def test_a_program_with_no_tools_is_told_why(tmp_path):
    assert "No tool call was observed" in observed("-c", "pass", cwd=tmp_path).stderr


@pytest.mark.parametrize("name", [".", "file/spans.jsonl"])
def test_nothing_is_run_if_its_spans_cannot_be_kept(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRUEACT_SPANS", name)
    Path("file").touch()
    done = command("run", "--observe", "--", sys.executable, "-c", "open('ran', 'w')")
    assert f"Cannot keep spans in {name}" in done.stderr
    assert not Path("ran").exists()
