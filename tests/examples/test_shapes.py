import re
import runpy
from dataclasses import replace

import pytest

from benchmarks.agentchaos.measure import measure
from benchmarks.agentchaos.tables import report, score
from examples.shapes import SHAPES, scripted
from examples.shapes.agent import connect, perform
from trueact.chaos import inject


@pytest.fixture(scope="module")
def url():
    with scripted.unless(None) as served:
        yield served


@pytest.fixture
def compare(url):
    """Gives the plain run and the protected one, under a fault."""

    def under(shape, fault):
        runs = measure([shape], url, "scripted", 1, None, [fault])
        assert [run.outcome for run in runs if run.trial.fault is None] == ["success"] * 2
        return [run for run in runs if run.trial.fired]

    return under


@pytest.mark.parametrize(
    ("shape", "fault", "outcomes"),
    [
        ("conversation", "llm_truncate_single", ["reported", "success"]),
        ("debate", "llm_corrupt_persistent", ["silent", "reported"]),
        ("pipeline", "llm_error_single", ["reported", "success"]),  # It spreads to the last stage.
        ("pipeline", "tool_corrupt:at=5", ["silent", "success"]),
        ("evolution", "llm_error_single", ["success", "success"]),  # Selection drops the child.
        ("single", "tool_empty:at=2", ["silent", "success"]),  # The call's preamble stays.
        ("single", "tool_timeout_burst", ["reported", "success"]),
        ("single", "tool_schema_single", ["success", "success"]),  # The model repairs its call.
        ("single", "tool_schema_persistent", ["reported", "reported"]),  # But not for ever.
    ],
)
def test_outcomes_without_and_with_protection(compare, shape, fault, outcomes):
    assert [run.outcome for run in compare(shape, fault)] == outcomes


@pytest.mark.parametrize(
    ("shape", "records"),
    [
        ("conversation", "bookings"),
        ("debate", "orders"),
        ("pipeline", "invoices"),
        ("pipeline", "posts"),
        ("evolution", "deployed"),
        ("single", "refunds"),
        ("single", "mails"),
    ],
)
def test_a_doubled_or_missing_effect_makes_the_task_wrong(url, shape, records):
    task = SHAPES[shape](7)
    answer = perform(task, connect(url), "scripted", protected=False)
    assert task.is_right(answer)
    for times in (2, 0):
        setattr(task, records, getattr(task, records) * times)
        assert not task.is_right(answer)


def test_the_scripted_model_owns_up_to_a_lost_result(url):
    task = SHAPES["single"](1)
    with inject("lost_reply:times=1"):
        answer = perform(task, connect(url), "scripted", protected=True)
    assert answer == "refund went through, but I could not get its refund_id."
    assert len(task.refunds) == 1


def test_the_notice_does_not_deny_an_email_that_a_repaired_call_sent(url, instrumented):
    task = SHAPES["single"](1)
    with inject("tool_truncate:at=3"):
        answer = perform(task, connect(url), "scripted", protected=True)
    assert len(task.mails) == 1
    assert re.search(r"\nOne call to send_email did not go through \(.+\); another did\.$", answer)


def test_diagnosis_is_scored_without_labels_and_against_them(compare):
    plain, _ = compare("pipeline", "llm_timeout_pos_mid")
    assert "llm_timeout" in repr(plain.trial.steps)
    assert not any(label in repr(plain.unlabelled_steps) for label in ("llm_timeout", "silent"))
    assert score(plain) == (True, True, True)

    def relabelled(**changes):
        return score(replace(plain, trial=replace(plain.trial, **changes)))

    assert relabelled(fault="tool_timeout_single") == (False, True, True)
    assert relabelled(fault="llm_empty_single") == (False, False, True)
    first, *rest = plain.trial.steps
    assert relabelled(steps=(replace(first, faults=("any",)), *rest)) == (True, True, False)


def test_the_report_counts_each_arm_and_lists_what_stays_silent(compare):
    plain, protected = compare("single", "llm_corrupt_single")
    tables = report([plain, protected])
    assert "| single | 1 | 0 | 0 | 1 | 0 | 1 | 1 | 0 | 0 | 0 |" in tables
    assert "Unexplained" not in tables
    row = "| `llm_corrupt_single` | single | 1 | Unexplained. |"
    assert row in report([replace(plain, arm="Trueact")])


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--plain"], 1)])
def test_the_exit_status_says_whether_the_task_came_out_right(
    url, flags, status, monkeypatch, capsys
):
    monkeypatch.setattr("sys.argv", ["shapes", "debate", "--url", url, "--model", "m", *flags])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with inject("tool_timeout_single"), pytest.raises(SystemExit) as ended:
        runpy.run_module("examples.shapes", run_name="__main__")
    assert (ended.value.code, "I ordered" in capsys.readouterr().out) == (status, status == 0)
