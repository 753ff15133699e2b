"""The peers benchmark's judge gives every verdict, and its scenarios tell libraries apart."""

import pytest

from benchmarks.peers import LIBRARIES
from benchmarks.peers.scenarios import LINES, OTHER_LINES, judge, play
from benchmarks.peers.service import Row, serving
from benchmarks.peers.worker import Answer

WHOLE, SECOND = Row(1, "key", LINES, LINES, 0), Row(2, "key", LINES, LINES, 0)
HALF = Row(1, "key", LINES[:1], LINES, 0)
TOLD = Answer("chat-1", LINES, row_id=1)


@pytest.mark.parametrize(
    ("rows", "answers", "verdict"),
    [
        ([WHOLE], [TOLD, TOLD], "right"),
        ([WHOLE, SECOND], [TOLD, Answer("chat-2", LINES, row_id=2)], "right"),
        ([WHOLE, SECOND], [TOLD], "duplicate"),
        ([WHOLE, SECOND], [Answer("chat-1", LINES, error="Oops")], "duplicate"),
        ([], [TOLD], "false success"),
        ([HALF], [TOLD], "false success"),
        ([WHOLE], [TOLD, Answer("chat-2", LINES, row_id=1)], "wrong result"),
        ([WHOLE], [TOLD, Answer("chat-1", OTHER_LINES, row_id=1)], "wrong result"),
        ([WHOLE], [TOLD, Answer("chat-1", LINES)], "stuck"),
        ([], [Answer("chat-1", LINES, error="Oops")], "safely reported (`Oops`)"),
    ],
)
def test_the_judge_names_the_worst_thing_that_happened(rows, answers, verdict):
    assert judge(rows, answers) == verdict


@pytest.mark.parametrize(
    ("scenario", "library", "options", "verdict"),
    [
        ("Commit, then reset", "tenacity", {}, "duplicate"),
        ("Commit, then reset", "tenacity", {"honours_keys": True}, "right"),
        ("Commit, then reset", "Trueact", {}, "right"),
        ("OK with no effect", "tenacity", {}, "false success"),
        ("16 threads", "tenacity", {}, "duplicate"),
        ("16 threads", "Trueact", {}, "right"),
        ("Cancellation", "tenacity", {}, "duplicate"),
        ("Cancellation", "Trueact", {}, "right"),
    ],
)
def test_a_scenario_counts_the_services_own_rows(scenario, library, options, verdict, tmp_path):
    _, module = LIBRARIES[library]
    with serving() as service:
        assert play(service, scenario, module, tmp_path, **options) == verdict
