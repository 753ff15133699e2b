"""The `trueact` command, run as a user runs it."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.cli.output import assert_trueact_wins, table_in
from tests.support.command import command

SECRET_URL = "postgresql://user:hunter2@127.0.0.1/ledger"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def demo(home):
    """One run, under settings that would each spoil it, on a terminal that has only ASCII."""
    variables = {
        "COLUMNS": "80",
        "TERM": "dumb",
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONIOENCODING": "ascii",
        "TRUEACT_LEDGER": "sqlite:///ledger.db",
        "TRUEACT_SPANS": "spans.jsonl",
        "TRUEACT_MODE": "observe",
        "TRUEACT_CHAOS": "high",
        "TRUEACT_LEASE": "soon",
    }
    words, env = [sys.executable, "-m", "trueact", "demo"], os.environ | variables
    return subprocess.run(words, cwd=home, env=env, capture_output=True, encoding="utf-8")


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = command("--version")
    assert (done.exit_code, done.stdout) == (0, f"trueact {project['version']}\n")


def test_the_demo_ends_cleanly_and_leaves_no_files(demo, home):
    assert (demo.returncode, demo.stderr) == (0, "")
    assert list(home.iterdir()) == []


def test_only_blind_retries_do_harm(demo):
    assert_trueact_wins(demo.stdout)
    blind, _, verified = table_in(demo.stdout)["Calls done right"]
    assert blind < verified == 40


def test_the_story_is_of_one_fault_with_two_endings(demo):
    story = demo.stdout.partition("One rescued call")[2]
    blind, _, verified = story.partition("\nPostcondition\n")
    for timeline, invoices in ((blind, 2), (verified, 1)):
        assert "The request arrives. Fault: late commit." in timeline
        recorded = re.findall(r"Invoice (#\d+) is recorded", timeline)
        assert len(recorded) >= invoices
        billed = re.search(r"billed for (.*)\.", timeline)[1]
        assert sorted(billed.split(", ")) == sorted(recorded)
    assert "arrives again" not in verified
    assert f"The caller gets {billed}." in verified


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["calls", "list", SECRET_URL], "unexpected extra argument"),
        (["calls", SECRET_URL], "No such command"),
        ([SECRET_URL], "No such command"),
        (["demo", "--seed", SECRET_URL], "--seed"),
        (["--ledger", SECRET_URL], "No such option"),
        (["report", SECRET_URL], "No such file"),
        (["traces", "stats"], "Missing argument"),
        (["audit", "missing.json", "--tools", "missing.json"], "missing.json: No such file"),
        (["diagnose", "missing.json", "--model", "m"], "--model-url"),
        (["spec", "extract", "missing.json"], "--model"),
    ],
)
def test_a_mistake_is_one_line_with_no_password(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command(*words)
    assert done.exit_code == 2
    assert re.fullmatch(r"Error: .*\n", done.output), done.output
    assert cause in done.output
    assert "hunter2" not in done.output


@pytest.mark.parametrize("password", ["12/hunter2", "a hunter2", "a@b//hunter2", "'\"\\<hunter2"])
def test_a_misplaced_url_hides_a_password_that_should_have_been_encoded(password, tmp_path):
    url = f"postgresql://user:{password}@127.0.0.1/ledger"
    for words in ([url], ["calls", "list", url], ["report", url], [f"calls={url}"]):
        done = command(*words)
        assert (done.exit_code, "hunter2" in done.output) == (2, False), done.output
        assert "127.0.0.1" in done.output


@pytest.mark.parametrize("words", [[], ["calls"]])
def test_a_group_alone_shows_its_help(words):
    shown = command(*words).output
    assert "Usage:" in shown
    assert "Error" not in shown
