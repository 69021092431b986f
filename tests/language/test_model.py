import json

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.errors import InputError
from sb3_ext.language.learned.models import CARD, WEIGHTS, frequency_features, load_model, save_model
from sb3_ext.language.learned.trajectories import StatesSoFar, spearman, summarize_states
from tests.language.toys import SENTENCES, Corridor, toy_model


@pytest.mark.parametrize("kind", ["actions", "observations"])
def test_the_potential_is_the_trained_networks_difference_of_probabilities(kind):
    model = toy_model(kind)
    summaries = np.random.default_rng(0).random((6, 4 if kind == "actions" else 2), np.float32)
    features = frequency_features(summaries) if kind == "actions" else summaries
    network, sentences = model.network, ["walk right", *SENTENCES] * 2
    with torch.no_grad():
        encoded = network.encode_trajectories(torch.from_numpy(features)), network.text(network.text.prepare(sentences))
        related = network(*encoded).sigmoid().numpy()
    potentials = model.relatedness(summaries, np.stack([model.encode(sentence) for sentence in sentences]))
    np.testing.assert_allclose(potentials, related - (1 - related), atol=1e-5)


def test_states_are_summarised_alike_in_training_and_in_play():
    states, expected = np.float32([[0], [1], [5]]), [[0, 0], [1, 0.5], [5, 2]]
    assert summarize_states(states).tolist() == expected
    live = StatesSoFar(make_vec_env(Corridor))
    live.restart([0], states[:1])
    for step in (1, 2):
        live.advance(np.zeros(1), states[[step]])
        assert live.summaries(states[[step]]).tolist() == [expected[step]]


def test_spearman_against_values_worked_by_hand():
    columns = np.array([[1, 10, 100, 1000], [4, 3, 2, 1], [1, 3, 2, 4], [0, 0, 1, 1], [7, 7, 7, 7]]).T
    np.testing.assert_allclose(spearman(np.arange(4.0), columns), [1, -1, 0.8, 4 / 20**0.5, 0])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda data: data[:-1] + b"?", "checksum"),
        (CARD, lambda data: data[:50], "damaged"),
        (CARD, lambda data: json.dumps(json.loads(data) | {"vocabulary": []}).encode(), "damaged"),
        (CARD, lambda data: b'{"format": 2}', "model format 2"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, name, damage, message):
    save_model(toy_model(), tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)
