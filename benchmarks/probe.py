"""Can a probe on a small model's hidden states tell right GSM8K solutions from wrong ones?

    python -m benchmarks.probe example_model_solutions.jsonl

The model reads four other models' recorded solutions. It writes none: it would get almost none
right. This needs the `probe` extra, so `make bench` leaves it out.
"""

import argparse
import hashlib
import json
import random
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.markdown import table
from trueact.consensus import HiddenStates, Probe, logprob_confidence

SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
FOLDS = 5
RAW, TRIVIAL = "Log-probability", "Length and solver"
CACHE = Path(__file__).parents[1] / ".probe_cache"


@cache
def load(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    # bfloat16 is several times slower on a CPU with no instructions for it.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def states_of(name, question, solution):
    digest = hashlib.sha256(json.dumps([name, question, solution]).encode()).hexdigest()
    path = CACHE / f"{digest}.npz"
    if not path.exists():
        states = HiddenStates.read(*load(name), question, solution)
        CACHE.mkdir(exist_ok=True)
        np.savez(CACHE / "partial.npz", layers=states.layers, logprobs=states.logprobs)
        (CACHE / "partial.npz").replace(path)
    with np.load(path) as saved:
        return HiddenStates(name, saved["layers"], saved["logprobs"].tolist())


def auroc(labels, scores):
    """The chance that a right solution outscores a wrong one, a tie counting half."""
    return (np.sign(scores[labels][:, None] - scores[~labels]).mean() + 1) / 2


def held_out_scores(states, labels, solvers):
    """Each question is tested once, by a fit on three fifths that another fifth validated."""
    questions = np.arange(len(labels)) // len(SOLVERS)
    length = np.log([[len(each.logprobs)] for each in states])
    logprob = np.array([[logprob_confidence(each.logprobs)] for each in states])
    baselines = {
        "Log-probability, calibrated": logprob,
        "Length": length,
        "Solver": solvers,
        TRIVIAL: np.hstack([length, solvers]),
    }
    scores = {name: np.zeros(len(labels)) for name in ["Probe", *baselines]}
    layers = []
    for fold in range(FOLDS):
        part = (questions + fold) % FOLDS
        test, validation, train = map(np.flatnonzero, (part == 0, part == 1, part > 1))
        probe = Probe.fit(
            [(states[i], labels[i]) for i in train],
            validation=[(states[i], labels[i]) for i in validation],
        )
        layers.append(probe.layer)
        scores["Probe"][test] = [probe.confidence(states[i]) for i in test]
        for name, features in baselines.items():
            fit = make_pipeline(StandardScaler(), LogisticRegression())
            fit.fit(features[train], labels[train])
            scores[name][test] = fit.predict_proba(features[test])[:, 1]
    return {"Probe": scores["Probe"], RAW: logprob[:, 0]} | scores, layers


def report(labels, scores):
    by_question = np.arange(len(labels)).reshape(-1, len(SOLVERS))
    draws = np.random.default_rng(0).choice(by_question, (2000, len(by_question)))
    areas = {
        name: np.array([auroc(labels[d.ravel()], score[d.ravel()]) for d in draws])
        for name, score in scores.items()
    }

    def interval(values):
        return "{:.2f} to {:.2f}".format(*np.percentile(values, [2.5, 97.5]))

    rows = []
    for name, score in scores.items():
        brier = np.mean((score - labels) ** 2)
        rows.append((name, f"{auroc(labels, score):.2f}", interval(areas[name]), f"{brier:.3f}"))
    print(table(("Confidence from", "AUROC", "95% interval", "Brier"), rows))
    print(f"\nAlways giving the share that is right has a Brier score of {labels.var():.3f}.")
    for name in (RAW, TRIVIAL):
        print(f"AUROC of the probe minus that of {name}: {interval(areas['Probe'] - areas[name])}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probe")
    parser.add_argument("solutions", type=Path, help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("--questions", type=int, default=82, help="how many to draw")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.solutions.read_text("utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    rows = rows[: options.questions]
    pairs = [(row["question"], row[solver]) for row in rows for solver in SOLVERS]
    states = [states_of(options.model, question, each["solution"]) for question, each in pairs]
    labels = np.array([each["is_correct"] for _, each in pairs])
    solvers = np.tile(np.eye(len(SOLVERS)), (len(rows), 1))
    with threadpool_limits(1):
        scores, layers = held_out_scores(states, labels, solvers)
    print(f"{len(rows)} questions, {labels.sum()} of {len(labels)} right. Layers: {layers}\n")
    report(labels, scores)


if __name__ == "__main__":
    main()
