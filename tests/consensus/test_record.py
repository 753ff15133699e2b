"""Weights from feedback, and their file."""

import json
import os

import pytest

from trueact import ConfigError
from trueact.consensus import TrackRecord, Vote, agree


def teach(record, agent, marks, confidence=None):
    for is_right in marks:
        record.learn([Vote(agent, "Yes." if is_right else "no", confidence)], "yes")
    return record


def test_always_claiming_certainty_gains_nothing():
    record = TrackRecord()
    for agent, claim in [("loud", 1.0), ("modest", 0.6)]:
        teach(record, agent, [True, True, False] * 20, claim)
    assert agree([Vote("loud", "a", 1.0), Vote("modest", "b", 0.6)], record=record).margin == 0
    assert record.weight(Vote("modest", "b", 1.0)) == pytest.approx(
        record.weight(Vote("modest", "b", 0.6))
    )


def test_confidence_counts_where_it_has_meant_something():
    record = TrackRecord()
    for _ in range(30):
        teach(teach(record, "knows", [True], 0.9), "knows", [False], 0.3)
        teach(record, "steady", [True, True, False])
    for claim, winner in [(0.9, "a"), (0.3, "b")]:
        assert (
            agree([Vote("knows", "a", claim), Vote("steady", "b")], record=record).answer == winner
        )


def test_newcomers_cannot_outvote_a_proven_agent():
    record = teach(TrackRecord(), "proven", [True] * 30, 0.7)
    votes = [Vote("proven", "a", 0.7), *(Vote(f"new {n}", "b", 1.0) for n in range(10))]
    assert agree(votes, record=record).answer == "a"
    assert agree(votes, record=TrackRecord()) == agree(votes)
    assert agree(votes).answer == "b"


def test_a_perfect_record_is_no_veto():
    record = teach(TrackRecord(), "perfect", [True] * 2000, 1.0)
    for agent in "ab":
        teach(record, agent, [True, True, True, True, False] * 40)
    votes = [Vote("perfect", "x", 1.0), Vote("a", "y"), Vote("b", "y")]
    assert agree(votes, record=record).answer == "y"
    assert 2.4 < record.weight(votes[0]) < 2.51


def test_an_agent_that_turns_bad_loses_weight_however_long_its_past():
    record = teach(TrackRecord(), "turncoat", [True] * 2000, 1.0)
    before = record.weight(Vote("turncoat", "x", 1.0))
    teach(record, "turncoat", [False] * 30, 1.0)
    assert all(record.weight(Vote("turncoat", "x", claim)) < before / 2 for claim in (1, 0.6, None))


def test_learning_takes_a_normaliser():
    record = TrackRecord()
    record.learn([Vote("a", "ab"), Vote("b", "AB")], "ab", normalize=str)
    assert record.weight(Vote("a", 1)) > record.weight(Vote("new", 1)) > record.weight(Vote("b", 1))


def test_saving_and_loading(tmp_path):
    record = teach(teach(TrackRecord(), "agent é", [True] * 4000, 0.9), "agent é", [False] * 5)
    record.save(tmp_path / "record.json")
    loaded = TrackRecord.load(str(tmp_path / "record.json"))
    for vote in (Vote("agent é", 1, 0.9), Vote("agent é", 1)):
        assert loaded.weight(vote) == record.weight(vote) > TrackRecord().weight(vote)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "record.json"
    teach(TrackRecord(), "old", [True]).save(path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*record\.json"):
        teach(TrackRecord(), "new", [True]).save(path)
    assert "old" in TrackRecord.load(path)
    assert list(tmp_path.iterdir()) == [path]


def holding(right, wrong=0, band="0.5"):
    return json.dumps({"format": 1, "agents": {"a": {band: {"right": right, "wrong": wrong}}}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (holding(1)[:-3], "Invalid JSON"),
        ('{"format": 2, "agents": {}}', "'format'"),
        (holding(-1, 5), "a.0.5.right"),
        (holding(float("nan")), "finite"),
        (holding(1e9), "at most 100"),
        (holding(0), "more than 0"),
        (holding(1, band="0.6"), "0.6"),
    ],
)
def test_a_damaged_file(tmp_path, text, cause):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"record\.json is not a record.*{cause}"):
        TrackRecord.load(tmp_path / "record.json")
