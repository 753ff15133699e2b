"""The paper's two phases and its topologies."""

from itertools import combinations

import pytest

from trueact.consensus import Vote, agree
from trueact.consensus._topologies import neighbours

AGENTS = list("0123456")


def cast(*said):
    return [Vote(str(node), *pair) for node, pair in enumerate(said)]


def edges(topology, agents=AGENTS, seed=0):
    graph = neighbours(topology, agents, seed)
    assert all(agent in graph[other] for agent in graph for other in graph[agent])
    return {agent + other for agent in graph for other in graph[agent] if agent < other}


@pytest.mark.parametrize(
    ("said", "hidden_state", "prompt"),
    [
        # A group's mean counts, not its loudest member.
        ([("a", 0.5), ("b", 1), ("b", 0.25), ("c", 0.75)], ("c", 0.75), ("c", 0.75)),
        # Only the prompt variant counts oneself in a group.
        ([("a", 1), ("a", 0.25), ("b", 0.75)], ("a", 1), ("b", 0.75)),
        ([("a", 0.5), ("a", 1)], ("a", 1), ("a", 0.75)),
        # An equal mean is not enough, except for a larger group in the prompt variant.
        ([("a", 0.8), *[("b", 0.8)] * 3], ("a", 0.8), ("b", 0.8)),
    ],
)
def test_the_local_step(said, hidden_state, prompt):
    for method, expected in [("cp-wbft", hidden_state), ("cp-wbft-prompt", prompt)]:
        assert agree(cast(*said), method=method).votes[0] == Vote("0", *expected)


@pytest.mark.parametrize(
    ("said", "answer", "margin"),
    [
        ([("b", 0.75), ("a", 1), ("a", 0.25)], "a", 0.25),  # Under 0.5 is dropped...
        ([("b", 0.875), ("a", 1), ("a", 0.5)], "b", 0.125),
        ([("b", 0.125), ("a", 0.375), ("a", 0.125)], "a", 0.125),  # ...unless none would remain.
        ([("b", 0.8), ("a", 0.8), ("a", 0.8)], "a", 0),
        ([("b", 0), ("a", 0), ("a", None), ("a", 0)], "a", 0.5),
    ],
)
def test_the_tally(said, answer, margin):
    decision = agree(cast(*said), method="cp-wbft", topology={agent: [] for agent in AGENTS})
    assert (decision.answer, decision.margin) == (answer, margin)


@pytest.mark.parametrize(
    "topology",
    ["chain", [("1", "0"), ["1", "2"], ("2", "absent")], {"1": ["0", "2"], "absent": {"0"}}],
)
def test_an_answer_travels_one_edge(topology):
    decision = agree(cast(("a", 0.9), ("b", 0.6), ("b", 0.6)), method="cp-wbft", topology=topology)
    assert [vote.answer for vote in decision.votes] == ["a", "a", "b"]


def test_the_fixed_shapes():
    assert len(edges("complete")) == 21
    assert edges("star") == {"01", "02", "03", "04", "05", "06"}
    assert edges("chain") == {"01", "12", "23", "34", "45", "56"}
    assert edges("tree") == {"01", "02", "13", "14", "25", "26"}


@pytest.mark.parametrize("topology", ["random", "layered"])
def test_the_seeded_shapes_are_connected(topology):
    graphs = [edges(topology, seed=seed) for seed in range(30)]
    assert graphs[3] == edges(topology, seed=3) != graphs[4]
    for graph in graphs:
        reached = {"0"}
        for _ in AGENTS:
            reached |= {node for edge in graph if reached & set(edge) for node in edge}
        assert reached == set(AGENTS)


def test_the_layers_and_the_density():
    graph = edges("layered")
    assert {"01", "02", "12", "34", "56"} < graph
    for upper, lower in combinations(["012", "34", "56"], 2):
        assert sum(one in upper and other in lower for one, other in graph) == 1
    many = [f"{n:02}" for n in range(60)]
    assert len(edges("random", many)) / len(edges("complete", many)) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("topology", ["complete", "star", "chain", "tree", "random", "layered"])
def test_a_single_vote(topology):
    assert agree(cast(("a", 0.5)), method="cp-wbft", topology=topology).answer == "a"
