"""A slice of benchmarks/soak.py."""

import json
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.python import python


def soak(store, calls=240):
    options = [f"--calls={calls}", "--workers=4", "--restarts=1"]
    done = python("-m", "benchmarks.soak", store, *options, cwd=Path(__file__).parents[2])
    assert done.stdout, done.stderr
    return json.loads(done.stdout), done.returncode


@pytest.mark.parametrize(
    ("store", "program"), [("sqlite", None), ("postgres", "postgres"), ("valkey", "valkey-server")]
)
def test_kills_readers_and_clock_steps_break_no_promise(store, program):
    if program:
        servers.find(program)
    report, status = soak(store)
    assert (set(report["broken"].values()), status) == ({0}, 0), report
    assert report["calls"] == 240
    assert min(report["effects"], report["overlapping"], report["faults"]) > 0


def test_without_protection_it_finds_duplicates_and_false_successes():
    report, status = soak("unprotected", 500)
    assert report["broken"]["duplicates"] > 0
    assert report["broken"]["false successes"] > 0
    assert status == 1
