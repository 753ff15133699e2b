"""The operator's commands. Those that need a fresh process get one."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel, SecretBytes, SecretStr

import trueact
from tests.calls.doubts import in_doubt, record_of, rewrite
from tests.calls.test_closing import stuck_saga
from tests.calls.test_retry import owed
from tests.support.bank import Bank
from tests.support.command import command
from tests.support.flavours import Flavour, eventually
from tests.support.python import python
from trueact import Applied, Conflict, Retry, Unknown, calls, verified
from trueact._ledger.record import State
from trueact._ledger.urls import current_ledger

TESTS = Path(__file__).parents[1]
SYNC = Flavour(is_async=False)


def invoke(*arguments, status=0):
    done = command(*arguments)
    assert done.exit_code == status, done.output
    return done.output


class Shop:
    """The application in tests/calls/shop.py, in a directory of its own."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copy(TESTS / "calls" / "shop.py", folder)

    def call(self, *arguments, **variables):
        return python("shop.py", *arguments, cwd=self.folder, env=os.environ | variables).stdout

    def command(self, *arguments, status=0):
        # The script, unlike `python -m`, does not have the working directory on its path.
        env = os.environ | {"COLUMNS": "80", "TERM": "dumb", "PYTHONSAFEPATH": "1"}
        done = python("-m", "trueact", *arguments, cwd=self.folder, env=env)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout

    def payments(self):
        with closing(sqlite3.connect(self.folder / "provider.db")) as provider:
            return provider.execute("SELECT invoice, key FROM payments").fetchall()


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def test_the_runbook(shop):
    """Runs each command on the page, in order, for calls whose workers died or timed out."""
    page = (TESTS.parent / "docs" / "runbook.md").read_text()
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    steps = [shlex.split(line, comments=True)[1:] for line in blocks.splitlines()]

    def follow(call="", **options):
        words = {"ID": call, "myapp.tools": "shop"}
        return shop.command(*(words.get(word, word) for word in steps.pop(0)), **options)

    shop.call("pay:killed", TRUEACT_LEASE="1")
    shop.call("pay_async:landed", "pay:lost", "wire:wired", "wire:unwired", OUTAGE="1")
    shop.call("wire:small", OUTAGE="1")
    shop.call("pay:unwanted", "wire:false")
    ids = {each.arguments["invoice"]: each.id for each in calls.find("all")}
    assert len(ids) == 8

    listed = follow()
    assert sum(call in listed for call in ids.values()) == 6
    shown = follow(ids["wired"][:8])
    assert dict(shop.payments())["wired"] in shown
    assert re.search(r"attempt +ambiguous: TimeoutError", shown)

    assert "Paused: pay" in follow()
    assert shop.call("pay:new") == "Refused\n"

    verdicts = follow(status=1)
    assert f"{ids['killed']}  pay  applied" in verdicts
    assert f"{ids['landed']}  pay_async  applied" in verdicts
    assert f"{ids['lost']}  pay  absent" in verdicts
    assert verdicts.count("cannot be checked: the tool has no postcondition") == 3
    assert len(shop.payments()) == 6

    follow(ids["wired"])
    follow(ids["unwired"])
    assert "is dismissed" in follow(ids["small"])
    follow()
    assert follow(ids["lost"]) == f"{ids['lost']}  pay  applied\n"
    assert follow(ids["unwanted"]) == f"{ids['unwanted']}  pay  undone\n"
    assert "is absent" in follow(ids["false"])
    assert "is released" in follow(ids["landed"])
    assert follow() == "No unresolved calls.\n"
    assert steps == []

    results = shop.call(
        "pay:killed", "pay_async:landed", "wire:wired", "pay:lost", "wire:unwired"
    ).splitlines()
    numbers = (1, 8, 1042, 7, 9)
    assert results == [f"Payment(id='pay_{number}')" for number in numbers]
    paid = [*(ids.keys() - {"unwanted"}), "landed"]
    assert sorted(invoice for invoice, _ in shop.payments()) == sorted(paid)


def test_owed_calls_need_a_person_and_pending_ones_do_not():
    jobs = []

    @verified(postcondition=lambda: bool(jobs) and trueact.Pending("queued"))
    def print_label() -> None:
        jobs.append("label")

    with trueact.run():
        print_label()
    verify = ("calls", "verify", "--app", "json")
    assert "pending (queued)\n0 settled, 1 pending, 0 unresolved" in invoke(*verify)
    _bank, _charge, call = owed(SYNC, "no_op")
    assert "absent, owed (its caller has gone)" in invoke(*verify, call, "--watch", status=1)
    listed = invoke("calls", "list")
    assert all(words in listed for words in ("absent (owed)", "calls retry", "A pending call"))
    retry = ("calls", "retry", call, "--app", "json", "--reason", "wanted")
    version = re.search(r"Version +(\d+)", invoke("calls", "show", call))[1]
    assert "absent, owed" in invoke(*retry, "--version", version, status=1)
    assert "has changed" in invoke(*retry, "--version", version, status=2)
    invoke(*retry)
    invoke(*verify)


def test_a_stuck_saga_is_shown_with_its_steps():
    _bank, _charge, saga, step = stuck_saga()
    listed = invoke("calls", "list")
    assert all(words in listed for words in ("the undo of charge", "An undo has", "A saga has"))
    assert re.search(f"{step.id} +charge +undoing", invoke("calls", "show", saga))
    assert step.id in invoke("calls", "resolve", saga, "--absent", "--reason", "refunded")


def test_watch_settles_calls_as_they_come_and_ends_on_ctrl_c(shop):
    shop.call("pay_async:first", OUTAGE="1")
    watch = ["calls", "verify", "--app", "shop", "--watch", "--interval", "0.1s"]
    with subprocess.Popen(
        [sys.executable, "-m", "trueact", *watch],
        cwd=shop.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        try:
            eventually(lambda: len(calls.find("applied")) == 1, 60)
            shop.call("pay_async:second", OUTAGE="1")
            verdicts = [watcher.stdout.readline(), watcher.stdout.readline()]
            watcher.send_signal(signal.SIGINT)
            rest = watcher.communicate(timeout=60)[0]
        finally:
            watcher.kill()
    assert [each.split()[1:] for each in verdicts] == [["pay_async", "applied"]] * 2
    assert "Traceback" not in rest


def test_json_is_all_that_is_on_standard_output(shop):
    shop.call("pay:A", OUTAGE="1")
    (shop.folder / "noisy.py").write_text("import shop\nprint('starting')")
    (listed,) = json.loads(invoke("calls", "list", "--json"))
    assert (listed["tool"], listed["state"]) == ("pay", "in_doubt")
    (entry,) = json.loads(shop.command("calls", "verify", "--app", "noisy", "--json"))
    assert (entry["id"], entry["state"]) == (listed["id"], "applied")
    assert json.loads(invoke("calls", "list", "--json")) == []


@pytest.mark.parametrize(
    "words",
    [
        "calls list",
        "calls show abcd",
        "calls verify --app json",
        "calls resolve abcd --absent --reason x",
        "calls purge",
        "pause pay --force",
        "resume pay",
    ],
)
def test_a_missing_ledger_is_named_and_not_created(words, tmp_path):
    said = invoke(*words.split(), "--ledger", f"sqlite:///{tmp_path}/new/ledger.db", status=2)
    assert f"There is no ledger at {tmp_path}/new/ledger.db" in said
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("calls list --state doubt", "Did you mean 'in_doubt'"),
        ("calls list --older-than 5", "not a duration"),
        ("calls list --ledger memory://", "inside one process"),
        ("calls list --ledger sqlit://ana:hunter2@x", "Did you mean 'sqlite'"),
        ("calls show ab", "at least 4"),
        ("calls show ffff", "No call"),
        ("calls show abcd", "2 ids begin with 'abcd'"),
        ("calls verify", "--app MODULE"),
        ("calls verify --app no_such_app", "Cannot import no_such_app"),
        ("calls verify --app broken_app", "RuntimeError: cannot reach db://ana:**"),
        ("calls resolve abcd1 --reason x", "either --applied or --absent"),
        ("calls resolve abcd1 --applied --absent --reason x", "either --applied or --absent"),
        ("calls resolve abcd1 --applied", "--reason"),
        ("calls resolve abcd1 --applied ch_1 --reason x", "not JSON"),
        ("calls resolve abcd1 --absent 1 --reason x", "has no result"),
        ("pause bill_gest", "Did you mean 'bill_guest'? If the name is right, add --force."),
        ("resume bill_guest", "is not paused"),
    ],
)
def test_an_error_is_one_line(words, said, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("broken_app.py").write_text("raise RuntimeError('cannot reach\\ndb://ana:hunter2@db/x')")
    record = record_of(in_doubt(Bank("lost_reply").tool(SYNC, name="bill_guest"), "A"))
    ledger = current_ledger()
    assert ledger.delete(record)
    for digit in "12":
        ledger.write(replace(record, id="abcd" + digit * 28, version=0), durable=False)
    output = invoke(*words.split(), status=2)
    assert said in output
    assert output.count("\n") == 1
    assert "hunter2" not in output
    assert [each.state for each in ledger.scan("", list(State))] == ["in_doubt"] * 2


def everything_shown(call):
    """What every command prints about a call that `verify` leaves unresolved."""
    shown = [invoke("calls", "verify", "--app", "json", status=1)]
    for extra in ([], ["--json"]):
        shown += [invoke("calls", "list", *extra), invoke("calls", "show", call, *extra)]
    return "".join(shown)


def test_stored_text_stays_text():
    text = "[bold]\x1b[2J\x9b\x7f\u202e\r\nforged\ud800"
    answers = [Unknown("down")] * 2

    @verified(
        postcondition=lambda: answers.pop() if answers else Conflict(text), retry=Retry(deadline=0)
    )
    def send_note(note, **more):
        raise TimeoutError

    call = in_doubt(send_note, text, conversation=text[:-1], **{"\x1b[1m": float("nan")})
    shown = everything_shown(call)
    invoke("calls", "resolve", call, "--applied", json.dumps(text), "--reason", text, "--by", text)
    shown += invoke("pause", "send_note", "--reason", text) + invoke("calls", "show", call)
    assert all(line.isprintable() for line in shown.split("\n"))
    assert "\nforged" not in shown
    assert r"conflict ([bold]\x1b[2J" in shown
    assert json.loads(invoke("calls", "show", call, "--json"))["arguments"]["note"] == text


def test_passwords_in_stored_urls_are_not_printed():
    @verified
    def migrate(source, target, page):
        raise TimeoutError

    urls = "pg://a:hunter2@db/x", "pg://db/x?password=hunter2", "http://shop:80/users/ana@mail"
    more = "smtp://ana@example.com:hunter2@mail", "password=hunter2 host=db", ""
    call, _ = in_doubt(migrate, *urls), in_doubt(migrate, *more)
    shown = everything_shown(call)
    assert "hunter2" not in shown
    assert urls[2] in shown


class Login(BaseModel):
    user: str
    phrase: SecretStr


SECRET = "s3cr3t-9f2c"


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (SecretStr(SECRET), {}),
        (SecretBytes(SECRET.encode()), {}),
        (Login(user="ana", phrase=SECRET), {}),
        ([{"inner": SecretStr(SECRET)}], {}),
        (SECRET, {"secrets": "pin"}),
        (SECRET, {"secrets": "pin", "key": "pin"}),
        ({"inner": [SECRET]}, {"secrets": "pin"}),
    ],
)
def test_a_secret_is_never_stored_or_shown(value, options, tmp_path, caplog):
    # The service repeats it in its error, in what a check finds and in its result.
    answers = [Applied(f"set to {SECRET}"), Conflict(f"it is {SECRET}"), Unknown(SECRET), False]

    @verified(postcondition=lambda user: answers.pop(), retry=Retry(deadline=0), **options)
    def set_pin(user, pin, memo):
        raise TimeoutError(f"while setting {SECRET}")

    call = in_doubt(set_pin, "ana", value, f"use {SECRET}")
    shown = everything_shown(call)
    shown += invoke("calls", "verify", "--app", "json", "--json") + invoke("calls", "show", call)
    assert (calls.get(call).state, answers) == ("applied", [])
    assert re.search(r"Not stored +pin, memo", shown)
    stored = b"".join(each.read_bytes() for each in tmp_path.glob("ledger.db*"))
    assert b"ana" in stored
    assert SECRET.encode() not in stored
    assert SECRET not in shown + caplog.text


def test_a_credential_that_an_earlier_version_stored_is_masked(run):
    verified(name="issue_api_key")(lambda: None)()
    record = current_ledger().read(run.calls[0].reference).record
    record.result, record.arguments = (
        json.dumps({"api_key": SECRET, "id": 7}),
        {"otp": f'"{SECRET}"'},
    )
    assert current_ledger().write(record, durable=True).stored
    for extra in ([], ["--json"]):
        shown = invoke("calls", "show", run.calls[0].key, *extra)
        assert SECRET not in shown
        assert '"id": 7' in shown


def test_filters_pauses_and_purge():
    charge = Bank("lost_reply").tool(SYNC, name="bill_guest")
    call = in_doubt(charge, "A")
    with trueact.run():
        charge("B")
    assert invoke("calls", "list", "--all").count("bill_guest") == 2
    assert call in invoke("calls", "list", "--tool", "bill_guest", "--older-than", "0s")
    assert invoke("calls", "list", "--older-than", "1h") == "No matching calls.\n"
    assert invoke("pause") == "No tool is paused.\n"
    invoke("pause", "bill_guest", "--by", "ana")
    assert invoke("calls", "list").endswith("Paused: bill_guest, by ana\n")
    assert invoke("calls", "purge", "--older-than", "0s") == "Purged 1 finished call.\n"
    assert "in the namespace 'x'" in invoke("calls", "list", "--namespace", "x")


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
def test_an_unreachable_ledger_is_one_line_without_its_password(scheme):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"{scheme}://ana:hunter2@127.0.0.1:{deaf.getsockname()[1]}/0"
        output = invoke("calls", "list", "--ledger", url, status=2)
    assert output.startswith("Error: ")
    assert output.count("\n") == 1
    assert "hunter2" not in output


def test_an_interrupted_verify_leaves_a_conflict_listed():
    answers = [Conflict("twice"), False]

    def look():
        if not answers:
            raise KeyboardInterrupt
        return answers.pop()

    @verified(postcondition=look)
    def pay_rent():
        raise ValueError("already paid")

    with trueact.run(), pytest.raises(trueact.Conflicted):
        pay_rent()
    with pytest.raises(KeyboardInterrupt):
        calls.verify()
    assert [each.state for each in calls.find()] == ["conflict"]


def test_a_call_that_another_verify_holds_is_not_an_all_clear(monkeypatch):
    call = in_doubt(Bank("lost_reply").tool(SYNC), "A")
    rewrite(call, state=State.RUNNING, owner="host/1/0/verify", lease=600)

    async def heartbeat(*_):
        rewrite(call)

    monkeypatch.setattr("trueact.calls._turns.Turns.sleep", heartbeat)
    assert "1 unresolved" in invoke("calls", "verify", "--app", "json", status=1)


def test_resolve_shows_the_result_that_it_stored():
    call = in_doubt(Bank("lost_reply").tool(SYNC), "A")
    said = invoke("calls", "resolve", call, "--applied", "--reason", "ticket", "4711")
    assert "Its result is 4711." in said


def test_importing_a_script_does_not_set_off_its_writes(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import pathlib, trueact\n"
        "@trueact.verified\n"
        "def refund(): pathlib.Path('refunded').touch()\n"
        "refund()\n"
    )
    done = python("-m", "trueact", "calls", "verify", "--app", "eager", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "refunded").exists()) == (2, False)
    assert "__main__" in done.stderr


def test_saying_that_an_undone_call_stands_takes_overrule():
    *_, step = stuck_saga()
    resolve = ("calls", "resolve", step.id, "--applied", "--reason", "no refund")
    assert "add --overrule" in invoke(*resolve, status=2)
    assert "is applied" in invoke(*resolve, "--overrule")
