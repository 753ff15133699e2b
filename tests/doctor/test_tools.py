"""What the doctor says of tools, their stored keys and the frameworks that run them."""

import json
import subprocess
import sys
import types

import pytest

import trueact
from tests.docs.pages import blocks
from tests.doctor.conftest import HEALTHY
from tests.support.command import command
from trueact import services
from trueact._instrument import patching
from trueact._ledger.pauses_and_reviews import Lag
from trueact._ledger.urls import current_ledger

CHECKED = """
def find(order):
    return False

@trueact.verified(postcondition=find, {})
def charge(order: str) -> None: ...
"""
KEYED = "@trueact.verified({})\ndef {}(order: str, user: str = '') -> None: ...\n"


def as_a_command(path, *words):
    words = [sys.executable, "-m", "trueact", "doctor", "--app", path, *words]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def store_a_key(name, order="A"):
    trueact.verified(key="order", name=name)(lambda order: None)(order)


def test_a_bare_application_is_healthy_and_nothing_is_left_behind(doctor, tmp_path, monkeypatch):
    monkeypatch.delenv("TRUEACT_LEDGER")
    path = doctor.write(f"trueact.configure(on_change=print)\n{HEALTHY}")
    ended = as_a_command(path)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert f"Ledger: {tmp_path}/.trueact/ledger.db (the first call creates it)" in ended.stdout
    assert "refund  decorator  write  enforce  ledger, watched" in ended.stdout
    assert {each.name for each in tmp_path.iterdir()} <= {path.rpartition("/")[2], "__pycache__"}


def test_each_tool_is_listed_with_its_protection(doctor):
    source = """
        import sqlalchemy
        from trueact import Policy, services

        @trueact.verified(key="order", mode="observe", undo=lambda: None)
        def ship(order: str) -> None: ...

        @trueact.verified(services.sql(sqlalchemy.create_engine("sqlite:///shop.db")))
        def book(seat: str) -> None: ...

        trueact.instrument(policies={"get_*": Policy(kind="read")})
    """
    report = doctor.report(source)
    book, read, ship = report["tools"]
    assert (book["service"], book["postcondition"]) == ("services.sql()", None)
    assert (read["name"], read["by"], read["watched"]) == ("get_*", "policy", False)
    assert (ship["mode"], ship["key"], ship["where"][-5:]) == ("observe", ["order"], ".py:6")
    about_tools = [(each["tool"], each["check"]) for each in report["findings"] if each["tool"]]
    assert about_tools == [("ship", "observed")]
    assert not (doctor.folder / "shop.db").exists()


def test_a_tool_may_be_enforced_while_the_application_is_observed(doctor, monkeypatch):
    monkeypatch.setenv("TRUEACT_MODE", "observe")
    report = doctor.report(HEALTHY + KEYED.format("mode='enforce'", "ship"))
    assert [each["mode"] for each in report["tools"]] == ["observe", "enforce"]
    assert [each["tool"] for each in report["findings"] if each["check"] == "observed"] == [None]


def test_an_application_with_no_tool_does_not_pass(doctor):
    ended = doctor.run("")
    assert ended.exit_code == 1
    assert "protected no tool" in ended.stdout


@pytest.mark.parametrize("work", ["refund('A')", "trueact.calls.find()"])
def test_work_at_import_is_not_set_off(doctor, work):
    ended = doctor.run(f"{HEALTHY}\n{work}")
    assert ended.exit_code == 2
    assert "__main__" in ended.stderr
    assert not list(doctor.folder.glob("ledger.db*"))


def test_a_module_that_is_missing_is_named(doctor):
    ended = command("doctor", "--app", "nowhere")
    assert (ended.exit_code, "Cannot import nowhere" in ended.stderr) == (2, True)


def test_a_postcondition_needs_a_settle_time(doctor):
    (finding,) = doctor.found("no_settle", CHECKED.format(""))
    assert (finding["tool"], finding["level"]) == ("charge", "warning")
    assert not doctor.found("no_settle", CHECKED.format("settle=0"))


def test_a_settle_under_the_lag_seen_is_a_danger_until_its_fix_is_made(doctor):
    current_ledger().write(Lag("a" * 32, tool="charge", seconds=3.2, retention=60), False)
    ended = doctor.run(CHECKED.format("settle=1"))
    assert ended.exit_code == 1
    assert "Fix: Set settle=7" in ended.stdout
    assert doctor.run(CHECKED.format("settle=7")).exit_code == 0
    assert doctor.run(CHECKED.format("settle=1"), "--namespace", "other").exit_code == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import ftplib\n@trueact.verified\ndef put(): send()\ndef send(): ftplib.FTP()", "ftplib"),
        ("@trueact.verified(watch=False)\ndef put(): ...", "Remove watch=False"),
        ("import ftplib\n@trueact.verified(kind='read')\ndef get(): ftplib.FTP()", None),
        ("import ftplib\n@trueact.verified\ndef put(): ...", None),
    ],
)
def test_unwatched_clients(doctor, source, words):
    said = [each["problem"] + each["fix"] for each in doctor.found("unwatched", source)]
    assert [words in each for each in said] == [True] * bool(words)


@pytest.mark.parametrize(
    ("options", "levels"),
    [
        ("stripe(), provider_ttl=86400", ["danger"]),
        ("github(), settle=1", ["warning"]),
        ("slack(), settle=60", []),
    ],
)
def test_a_ready_policy_that_is_loosened(doctor, options, levels):
    source = "from trueact import services\n" + KEYED.format(f"services.{options}", "send")
    assert [each["level"] for each in doctor.found("loosened", source)] == levels


def test_a_ready_policy_whose_service_was_not_seen(doctor):
    source = "from trueact import services\n" + KEYED.format("services.stripe(), name='pay'", "pay")
    assert not doctor.found("service_not_seen", source)
    doctor.forget()
    trueact.verified(services.stripe(), name="pay")(lambda: (doctor.folder / "paid").touch())()
    assert [each["tool"] for each in doctor.found("service_not_seen", source)] == ["pay"]


def test_a_renamed_tool_with_business_keys_is_a_danger_until_its_fix_is_made(doctor):
    store_a_key("refund")
    renamed = KEYED.format("key='order'", "give_back")
    (danger,) = doctor.dangers(renamed)
    assert "1 business key of refund" in danger
    assert "name='refund'" in danger
    assert not doctor.dangers(KEYED.format("key='order', name='refund'", "give_back"))
    assert not doctor.dangers(renamed, "--retired", "refund")
    doctor.forget()
    store_a_key("give_back")
    assert "keys that it has stored since" in doctor.dangers(renamed)[0]


def test_another_applications_keys_are_no_danger(doctor):
    store_a_key("ship")
    store_a_key("refund")
    for other in (KEYED.format("key='order'", "ship"), KEYED.format("key='user'", "greet")):
        assert not doctor.dangers(other)
        assert "no tool of that name" in doctor.found("lost_keys", other)[0]["problem"]


def test_keys_are_lost_with_the_option_and_kept_by_a_policy(doctor):
    store_a_key("refund")
    assert "now has no key" in doctor.found("lost_keys")[0]["problem"]
    policy = "trueact.instrument(policies={'ref*': trueact.Policy(key='order')})"
    assert not doctor.found("lost_keys", policy)


def test_a_stored_name_stays_text(doctor):
    store_a_key("re\u202efund")
    assert "re\\u202efund" in doctor.run().stdout


def test_a_framework_that_is_loaded_must_be_hooked_and_new_enough(doctor, monkeypatch):
    versions = {"crewai": (99,)}
    monkeypatch.setattr(patching, "_version_of", versions.get)
    assert not [each for each in doctor.found("unhooked") if "crewai" in each["problem"]]
    with monkeypatch.context() as loaded:
        for name in ("crewai.crew", "smolagents"):
            loaded.setitem(sys.modules, name, types.ModuleType(name))
        said = " ".join(each["problem"] for each in doctor.found("unhooked"))
        assert "crewai is loaded and not hooked" in said
        assert "does not hook smolagents" in said
        versions["crewai"] = (0, 9)
        assert 'pip install "crewai>=' in doctor.dangers()[0]
    assert [each["level"] for each in doctor.found("old_framework")] == ["warning"]


def test_a_native_form_counts_as_a_hook_and_its_policies_are_listed(doctor):
    source = """
        from autogen_core.tools import StaticWorkbench
        from trueact_autogen import TrueactWorkbench
        bench = TrueactWorkbench(StaticWorkbench([]), policies={"send": trueact.Policy()})
    """
    report = json.loads(as_a_command(doctor.write(source), "--json").stdout)
    assert [each["name"] for each in report["tools"]] == ["send"]
    assert "unhooked" not in [each["check"] for each in report["findings"]]


def test_the_page_shows_what_is_printed(doctor, monkeypatch):
    monkeypatch.setattr("trueact._doctor.place.of_file", lambda *_: [])
    monkeypatch.setattr("trueact._doctor.frameworks.check", list)
    store_a_key("refund")
    ended = doctor.run(CHECKED.format("") + KEYED.format("key='order'", "give_back"))
    shown = blocks("console", pages=["docs/doctor.md"])[0].text
    assert ended.stdout.splitlines()[1:] == shown.splitlines()[2:]
