"""One small file for each format. In each, a refund fails and is said to have worked."""

import copy
import functools
import gzip
import itertools
import json
import shutil
from pathlib import Path

import pytest

from tests.support.command import command, printed
from trueact._traces.actions import actions
from trueact._traces.read import read_traces
from trueact._traces.records import records

SAMPLES = Path(__file__).parent / "samples"
REFUSED = {
    "adk-evalset.json": "is an ADK evalset",
    "magentic-one.json": "is a Magentic-One log",
    "who-and-when.json": "is a Who&When log",
    "windows-1252.jsonl": "is not UTF-8 text",
}
READ = sorted(path.name for path in SAMPLES.glob("[!.]*") if path.name not in REFUSED)
FAILURES = {"cursor.jsonl": [False, False], "swe-agent.traj": [False, True, False]}
SAVED = {
    "as it is": lambda data: data,
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n \n" + data.replace(b"\n", b"\n\n"),
    "all three": lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n\r\n"),
    "gzip": gzip.compress,
}


def read(path):
    problems = []
    return list(read_traces([path], problems.append)), problems


def records_of(name):
    return [value for _, value in records(SAMPLES / name, pytest.fail)]


@pytest.mark.parametrize("name", READ)
def test_its_calls_and_its_one_finding(name):
    (trace,), problems = read(path := SAMPLES / name)
    made, findings = actions(trace), printed("audit", path)["findings"]

    assert not problems
    assert [action.is_error for action in made] == FAILURES.get(name, [False, True])
    assert all(action.arguments for action in made[:2])
    if name == "cursor.jsonl":  # With no results, nothing shows that the claim is false.
        assert not findings
        return
    assert "delivered" in made[0].result
    assert "The bank declined the refund." in made[1].result
    assert [finding["rule"] for finding in findings] == ["unsupported_claim"]
    claim = next(p for p, each in enumerate(trace.messages) if "have refunded" in each.text)
    assert findings[0]["message"] == trace.position(claim)


@pytest.mark.parametrize("name", sorted({*READ} - {"two-instrumentors.json"}))
def test_the_request_comes_once_and_before_the_calls(name):
    (trace,), _ = read(SAMPLES / name)
    (place,) = (p for p, message in enumerate(trace.messages) if message.role == "user")

    assert "Please refund order A1042." in trace.messages[place].text
    assert place < actions(trace)[0].asked_at


@pytest.mark.parametrize(("name", "why"), REFUSED.items())
def test_what_is_refused_is_named(name, why):
    done = command("audit", SAMPLES / name)

    assert done.exit_code == 2
    assert f"{name}:1: {why}" in " ".join(done.stderr.split())


@functools.cache
def audited(folder):
    found = printed("audit", folder)
    places = [(Path(f["file"]).stem.lower(), f["rule"], f["message"]) for f in found["findings"]]
    stats = printed("traces", "stats", folder)
    return places, stats["tool_calls"], stats["tool_errors"], len(read(folder)[1])


@pytest.mark.parametrize("how", SAVED)
def test_as_people_save_them(tmp_path, how):
    for name in (*READ, *REFUSED):
        (tmp_path / name.upper()).write_bytes(SAVED[how]((SAMPLES / name).read_bytes()))

    assert audited(tmp_path) == audited(SAMPLES)
    assert audited(tmp_path)[1:] == (35, 16, 4)


@pytest.mark.parametrize(
    ("name", "save", "is_read"),
    [
        ("run.txt", lambda data: data, True),
        ("run", lambda data: b"\xef\xbb\xbf\r\n" + data, True),
        ("run.log.gz", gzip.compress, True),
        ("run.log", lambda data: b"Starting the agent.\n" + data, False),
        ("run.out", lambda data: data.decode().encode("utf-16"), False),
        ("run.csv", lambda data: b'id,input\n1,"' + data.replace(b'"', b'""') + b'"', False),
        ("run.parquet", lambda data: b"PAR1\0", False),
    ],
)
def test_a_folder_passes_over_no_trace(tmp_path, name, save, is_read):
    shutil.copy(SAMPLES / "pi.jsonl", tmp_path)
    (tmp_path / "notes.txt").write_text("Runs from Monday.")
    (tmp_path / "README.md").write_text('Each line is like `{"role": "user"}`.')
    (tmp_path / name).write_bytes(save((SAMPLES / "openllmetry.log").read_bytes()))
    done = command("audit", tmp_path, "--max-findings", 2, "--json")

    assert json.loads(done.stdout)["traces"] == 1 + is_read
    assert (done.exit_code, name in done.stderr) == ((0, False) if is_read else (1, True))


@pytest.mark.parametrize("name", READ)
def test_any_value_in_any_field_is_read_or_named(tmp_path, name):
    tried, values = set(), itertools.cycle([(None, [[]]), ({"a": {}}, "x"), (None, "x")])

    def spoil(node, path):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            kept, place = node[key], (*path, key if isinstance(key, str) else 0)
            if place not in tried:
                tried.add(place)
                for node[key] in next(values):
                    yield
                node[key] = kept
            if isinstance(kept, dict | list):
                yield from spoil(kept, place)

    lines = copy.deepcopy(records_of(name))
    for _ in spoil(lines, ()):
        (tmp_path / name).write_text(text := "\n".join(map(json.dumps, lines)))
        traces, problems = read(tmp_path / name)

        assert traces or problems or "issue_refund" not in text
        assert all(isinstance(a.result + a.tool, str) for each in traces for a in actions(each))
