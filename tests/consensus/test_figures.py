"""The paper's vectors, the targets on GSM8K, and the figures in docs/consensus.md."""

from pathlib import Path

import pytest

from benchmarks.consensus import paper, solvers

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
PAGE = ROOT / "docs" / "consensus.md"


def needs(*files):
    if missing := [file for file in files if not (DATA / file).exists()]:
        pytest.skip(f"{DATA / missing[0]} is missing")


@pytest.fixture(scope="module")
def questions():
    needs(solvers.FILE)
    return solvers.read(DATA)


@pytest.mark.parametrize("method", ["cp-wbft", "cp-wbft-prompt"])
@pytest.mark.parametrize(
    ("seat", "published"),
    [
        ("complete", (14.29, 100, 85.71, 100)),
        ("star, hub", (14.29, 100, 85.71, 100)),
        ("random", (14.29, 57.14, 42.86, 100)),
        ("chain, inner", (14.29, 42.86, 28.57, 100)),
        ("complete, 15 nodes", (6.67, 100, 93.33, 100)),
    ],
)
def test_the_papers_vectors(seat, published, method):
    assert paper.measure(paper.VECTOR, method, seat) == pytest.approx(published, abs=0.005)


def test_the_recorded_confidences():
    needs(paper.PROBE, paper.PROMPT)
    probe, prompt = paper.recorded(DATA)
    for seat, (_, size, _) in paper.SEATS.items():
        scores = paper.measure(probe, "cp-wbft", seat)
        assert (scores.faa, scores.ra) == pytest.approx(
            (100 * (1 + paper.degree(seat)) / size, 100)
        )
        assert paper.measure(prompt, "cp-wbft-prompt", seat).ra == 50
    assert paper.report(DATA) in PAGE.read_text()


def test_the_normaliser_marks_as_the_data_set_does(questions):
    marked = [sum(solvers.alone(questions, solver)) for solver in solvers.SOLVERS]
    assert marked == [286, 458, 515, 742]


@pytest.mark.parametrize("liars", ["No liars", "Liars invent an answer", "Liars back the weakest"])
def test_the_default_is_within_a_point_of_the_best_solver(questions, liars):
    results = solvers.decide(questions, "default", liars)
    assert len(results) == 1019
    assert solvers.accuracy(results) >= 0.561 - 0.01
    assert solvers.accuracy([result for result in results if result[1] >= 0.2]) > 0.7
    assert solvers.accuracy(solvers.decide(questions, "plurality", liars)) < 0.5


def test_sleepers_win_unless_feedback_goes_on(questions):
    assert solvers.accuracy(solvers.decide(questions, "default", "Sleepers")) < 0.3
    assert solvers.accuracy(solvers.decide(questions, "default, still learning", "Sleepers")) > 0.54
