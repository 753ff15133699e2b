"""The probe's arithmetic and its file, on synthetic states. benchmarks/probe.py uses real ones."""

import json
import sys

import numpy as np
import pytest

from trueact import ConfigError, consensus
from trueact.consensus import HiddenStates, Probe


def examples(count, seed):
    """Layer 0 is constant, layer 2 alone shows the label, and nothing is centred or scaled."""
    chance = np.random.default_rng(seed)
    labels = chance.random(count) < 0.4
    layers = chance.normal(size=(count, 4, 12))
    layers[:, 0] = 0
    layers[:, 2, :3] += 2 * labels[:, None]
    return [(HiddenStates("small", 50 * x + 300), y) for x, y in zip(layers, labels, strict=True)]


TRAIN, VALIDATION, TEST = examples(100, 0), examples(60, 1), examples(200, 2)


@pytest.fixture(scope="module")
def probe():
    return Probe.fit(TRAIN, validation=VALIDATION)


def test_it_finds_the_layer_and_scores_unseen_answers(probe):
    assert probe.layer == 2
    assert np.mean([(probe.confidence(states) - right) ** 2 for states, right in TEST]) < 0.08


def test_it_scores_as_the_unfolded_pipeline_does(probe):
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = make_pipeline(PCA(10), StandardScaler(), LogisticRegression())
    pipeline.fit([states.layers[2] for states, _ in TRAIN], [right for _, right in TRAIN])
    expected = pipeline.predict_proba([states.layers[2] for states, _ in TEST])[:, 1]
    assert [probe.confidence(states) for states, _ in TEST] == pytest.approx(expected, abs=0.005)


def test_validation_data_chooses_the_layer():
    leaky = examples(100, 0)
    for states, right in leaky:
        states.layers[3, 0] += 5000 * right
    assert Probe.fit(leaky, validation=VALIDATION).layer == 2


def test_a_saved_probe_scores_with_numpy_alone(probe, tmp_path, monkeypatch):
    probe.save(tmp_path / "probe.json")
    for name in ("torch", "sklearn", "sklearn.decomposition", "sklearn.linear_model"):
        monkeypatch.setitem(sys.modules, name, None)
    states = TEST[0][0]
    assert Probe.load(tmp_path / "probe.json").confidence(states) == probe.confidence(states)
    with pytest.raises(ImportError, match=r"trueact\[probe\]"):
        Probe.fit(TRAIN, validation=VALIDATION)
    with pytest.raises(ImportError, match=r"trueact\[probe\]"):
        HiddenStates.read(None, None, "2 + 2?", "4")


def test_without_numpy_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    monkeypatch.delitem(sys.modules, "trueact.consensus._probe")
    with pytest.raises(ImportError, match=r"trueact\[probe\]"):
        _ = consensus.Probe


@pytest.mark.parametrize(("model", "shape"), [("large", (4, 12)), ("small", (5, 12))])
def test_another_models_states_are_refused(probe, model, shape):
    other = HiddenStates(model, np.ones(shape))
    with pytest.raises(ValueError, match="is for 'small'"):
        probe.confidence(other)
    with pytest.raises(ValueError, match="is for 'small'"):
        Probe.fit(TRAIN, validation=[*VALIDATION, (other, True)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"trueact_probe": 2, "new": 1}, "trueact_probe"),
        ({"layer": -1}, "does not fit"),
        ({"layer": 4}, "does not fit"),
        ({"weights": [1.0]}, "does not fit"),
        ({"weights": [1e300] * 12}, "weights.0"),
        ({"bias": float("nan")}, "bias"),
        (b"\x80\x04K\x01.", "not UTF-8"),
        (b"", "Invalid JSON"),
    ],
)
def test_a_damaged_file_is_refused(probe, tmp_path, change, cause):
    probe.save(path := tmp_path / "probe.json")
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_text()) | change).encode()
    path.write_bytes(change)
    with pytest.raises(ConfigError, match=cause):
        Probe.load(path)


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ([], "right and wrong"),
        ([(states, True) for states, _ in TRAIN], "right and wrong"),
        ([(states, str(right)) for states, right in TRAIN], "True and False"),
        ([(TRAIN[0][0], True), (TRAIN[0][0], False)], "same hidden states"),
        (VALIDATION, "repeats"),
    ],
)
def test_data_that_teaches_nothing_is_refused(train, cause):
    with pytest.raises(ValueError, match=cause):
        Probe.fit(train, validation=VALIDATION)


@pytest.mark.parametrize(("layers", "cause"), [([1, 2], "a layer"), ([[np.inf]], "infinity")])
def test_bad_states_are_refused(layers, cause):
    with pytest.raises(ValueError, match=cause):
        HiddenStates("small", layers)
