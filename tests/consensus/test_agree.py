"""Votes, the normaliser and the default method with no record."""

from dataclasses import dataclass
from decimal import Decimal
from random import Random

import pytest

from trueact import ConfigError
from trueact.consensus import TrackRecord, Vote, agree

METHODS = ["weighted", "cp-wbft", "cp-wbft-prompt"]


@dataclass
class Refund:
    cents: int


def same(one, other, **options):
    return agree([Vote("a", one), Vote("b", other)], **options).margin == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("New  York.", " new york\n"),
        ("1,000", 1000),
        ("1000.0", 1000.0),
        ("1,000.", Decimal("1E+3")),
        (".50", 0.5),
        ("0.1", 0.1),
        (-0.0, "0"),
        ("$1,200.00", "$1200"),
        ("True", True),
        ("caf\u00e9", "cafe\u0301"),
        (float("nan"), float("nan")),
        ({"to": ["Ann", 1], "n": {2}}, {"n": {"2"}, "to": ("ann", "1.0")}),
        (Refund(5), Refund(5)),
    ],
)
def test_equal_answers(one, other):
    assert same(one, other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("007", "7"),
        ("-5", "5"),
        ("$5", "€5"),
        ("$5", "5"),
        ("5%", "5"),
        ("1,5", "15"),
        ("0,500", "500"),
        ("1 2", "12"),
        ("100", "1"),
        (".5", "5"),
        ("1e3", "1000"),
        ("10²", "102"),
        ("Maße", "Masse"),
        ("..", "."),
        ("", "0"),
        (None, "none"),
        (True, 1),
        (10**30, 10**30 + 1),
        ([1, 2], [2, 1]),
        (Refund(5), Refund(6)),
    ],
)
def test_different_answers(one, other):
    assert not same(one, other)


def test_the_normaliser_can_be_replaced():
    assert not same("aB", "Ab", normalize=lambda answer: answer)
    assert same("1 2", "2 1", normalize=sorted)


@pytest.mark.parametrize("confidence", [float("nan"), float("inf"), -0.1, 90, "0.9", True])
def test_a_bad_confidence(confidence):
    with pytest.raises(ValueError, match="confidence of 'a' must be a number from 0 to 1"):
        Vote("a", 1, confidence)


@pytest.mark.parametrize("take", [agree, lambda votes: TrackRecord().learn(votes, 1)])
def test_bad_votes(take):
    with pytest.raises(ValueError, match="no votes"):
        take([])
    with pytest.raises(ValueError, match="'a' voted 2 times"):
        take([Vote("a", 1), Vote("b", 1), Vote("a", 2)])
    with pytest.raises(TypeError, match="not tuple"):
        take([("a", 1, 0.5)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cp_wbft"}, "Did you mean 'cp-wbft'"),
        ({"topology": "star"}, "needs method='cp-wbft'"),
        ({"method": "cp-wbft", "record": TrackRecord()}, "takes no record"),
        ({"method": "cp-wbft", "topology": "stars"}, "Did you mean 'star'"),
        ({"method": "cp-wbft", "topology": [("a", "B")]}, "'b' voted but is not in"),
        ({"method": "cp-wbft", "topology": ["ab"]}, "pair of agents' names"),
        ({"method": "cp-wbft", "topology": [(0, 1)]}, "pair of agents' names"),
        ({"method": "cp-wbft", "topology": {"a": "b"}}, "list of names"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        agree([Vote("a", 1), Vote("b", 2)], **options)


@pytest.mark.parametrize("method", METHODS)
def test_one_liar_wins_under_cp_wbft_but_not_by_default(method):
    votes = [*(Vote(f"honest {n}", "Paris", 0.99) for n in range(6)), Vote("liar", "Rome", 1.0)]
    assert agree(votes, method=method).answer == ("Paris" if method == "weighted" else "Rome")


@pytest.mark.parametrize("liars", [1, 2, 3, 20])
def test_no_claim_beats_a_larger_side(liars):
    votes = [Vote(f"liar {n}", "no", 1) for n in range(liars)]
    votes += [Vote(f"honest {n}", "yes", 0) for n in range(liars + 1)]
    decision = agree(iter(votes))
    assert (decision.answer, decision.votes) == ("yes", tuple(votes))


def test_confidence_parts_equal_sides_by_a_small_margin():
    decision = agree([Vote("a", "no", 0.6), Vote("b", "Yes.", 0.9)])
    assert decision.answer == "Yes."
    assert decision.margin == pytest.approx(0.15 / 2.75)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("confidence", [None, 0, 0.8])
def test_a_tie_has_no_margin(method, confidence):
    decision = agree([Vote("b", 2, confidence), Vote("a", 1, confidence)], method=method)
    assert (decision.answer, decision.margin) == (2, 0)


@pytest.mark.parametrize("method", METHODS)
def test_order_plays_no_part(method):
    random = Random(1)
    ring = {} if method == "weighted" else {"topology": list(zip("abcdef", "bcdefa", strict=True))}
    for _ in range(100):
        votes = [
            Vote(a, random.choice(["x", "X.", 1, "1.0", []]), random.random()) for a in "abcdef"
        ]
        shuffled = random.sample(votes, len(votes))
        one, other = (agree(cast, method=method, **ring) for cast in (votes, shuffled))
        assert (one.answer, one.margin) == (other.answer, other.margin)
        assert 0 <= one.margin <= 1
        assert list(other.votes) == [one.votes[votes.index(vote)] for vote in shuffled]
