"""`Architecture(layer_norm=True)`. Its updates on the two engines are compared in `tests/engine`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import sb3_ext
from sb3_ext.networks.layers import Dense, EnsembleLayerNorm, Stack
from sb3_ext.networks.q_network import Architecture, TaskShape
from tests.toys import SMALL, VECTOR, noise_env

TASKS = TaskShape("a", 1, 2), TaskShape("b", 1, 3)
ROLES = {nn.Linear: "D", Dense: "D", nn.LayerNorm: "N", EnsembleLayerNorm: "N", nn.ReLU: "A"}


def q_network(**options):
    architecture = Architecture(layer_norm=True, **options)
    return sb3_ext.DQNPolicy(VECTOR, spaces.Discrete(3), lambda _: 1e-3, architecture=architecture).q_net


@pytest.mark.parametrize(
    ("options", "stacks"),
    [
        ({}, ["DNADNAD"]),
        ({"dueling": True, "noisy": True, "head_arch": [5]}, ["DNADNADNAD"]),
        ({"n_heads": 2, "shared_trunk": False, "prior_scale": 1.0}, ["DNADNAD"] * 2),
        ({"tasks": TASKS, "head_arch": [5]}, ["DNA", "DNA", "DNADNA", "DNAD", "DNAD"]),
    ],
)
def test_a_norm_stands_between_each_hidden_layer_and_its_activation(options, stacks):
    found = [module for module in q_network(**options).modules() if isinstance(module, Stack)]
    assert ["".join(ROLES[type(layer)] for layer in stack) for stack in found] == stacks


def test_each_member_of_an_ensemble_has_its_own_norm():
    layer, inputs = EnsembleLayerNorm(5, members=2), torch.randn(2, 3, 5)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    expected = [nn.functional.layer_norm(inputs[i], (5,), layer.weight[i], layer.bias[i]) for i in range(2)]
    torch.testing.assert_close(layer(inputs), torch.stack(expected))

    network = q_network(n_heads=2, shared_trunk=False)
    assert len(network.weights_by_head()[1]) == len([*network.parameters()])


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_a_model_acts_through_its_norms(engine):
    network = {"architecture": Architecture(layer_norm=True)}
    model = sb3_ext.DQN("MlpPolicy", noise_env(), engine=engine, policy_kwargs=network, **SMALL).learn(40)
    observations, layers = torch.randn(4, 3), model.q_net.q_net
    assert (layers[1].weight != 1).any()
    assert not model.has_plain_network
    expected = layers(observations).detach()
    torch.testing.assert_close(model.q_net(observations), expected)
    np.testing.assert_allclose(model.head_q_values(observations.numpy()).reshape(4, -1), expected, atol=1e-5)


def test_an_architecture_stored_without_the_field_has_no_norms():
    stored = Architecture(dueling=True)
    del vars(stored)["layer_norm"]
    loaded = pickle.loads(pickle.dumps(stored))
    assert (loaded.dueling, loaded.layer_norm, replace(loaded, noisy=True).layer_norm) == (True, False, False)
