"""Tiny off-policy models on real envs, and ways to look at their weights."""

import io

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import sb3_ext

ACTOR_CRITICS = ["DDPG", "TD3", "SAC"]
ALGORITHMS = ["DQN", "MultiHeadDQN", *ACTOR_CRITICS]
on_each_device = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


class NormalisedFeatures(BaseFeaturesExtractor):
    """Has weights and batch-norm statistics."""

    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=6)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 6, bias=False), nn.BatchNorm1d(6))

    def forward(self, observations):
        return self.layers(observations)


def env_for(name, n_envs=1):
    if name == "MultiHeadDQN":
        tasks = ["CartPole-v1", "MountainCar-v0"][:n_envs]
        return sb3_ext.make_multitask_env(tasks, n_envs=n_envs // len(tasks), seed=0)
    return make_vec_env("CartPole-v1" if name == "DQN" else "Pendulum-v1", n_envs, seed=0)


def small_model(name, n_envs=1, *, library=sb3_ext, env=None, policy="MlpPolicy", policy_kwargs=None, **options):
    defaults = {"buffer_size": 200, "learning_starts": 8, "batch_size": 8, "train_freq": 1, "seed": 0, "device": "cpu"}
    if name not in ACTOR_CRITICS or library is sb3_ext:
        defaults["engine"] = "torch"
    policy_kwargs = {"net_arch": [8]} | (policy_kwargs or {})
    model = getattr(library, name)(
        policy, env or env_for(name, n_envs), policy_kwargs=policy_kwargs, **defaults | options
    )
    model.set_logger(Logger(None, []))
    return model


def with_targets(model):
    """Each online network and its target, by name."""
    names = [name for name in ("q_net", "actor", "critic") if hasattr(model, f"{name}_target")]
    return {name: (getattr(model, name), getattr(model, f"{name}_target")) for name in names}


def weights_of(network):
    """Copies, in float64."""
    return {name: weights.detach().cpu().double().numpy() for name, weights in network.named_parameters()}


@torch.no_grad()
def shake(network):
    for weights in network.parameters():
        weights.add_(torch.randn_like(weights), alpha=0.3)


def saved(model):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return file


def logged(model, key):
    return model.logger.name_to_value[f"train/{key}"]


def assert_same(actual, expected, atol=0.0):
    """For nests of tensors, arrays, numbers and text."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], atol)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, atol)
    elif isinstance(expected, str | None):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol)
