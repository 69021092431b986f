"""A config's options are checked by the schema, with no model."""

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_ext
from sb3_ext.config import load_config
from sb3_ext.config.hyperparameters import checked_arguments
from sb3_ext.errors import InputError


class FiveHeads(sb3_ext.DQN):
    def __init__(self, policy, env, **kwargs):
        super().__init__(policy, env, **{"n_heads": 5} | kwargs)


def test_options_are_checked_against_presets_without_a_model(monkeypatch):
    monkeypatch.setattr(BaseAlgorithm, "__init__", lambda *_, **__: pytest.fail("a model was constructed"))
    assert checked_arguments(load_config("bootstrapped_dqn", "CartPole-v1"))["exploration"] == "thompson"
    with pytest.raises(InputError, match="loss: has no effect with the categorical distribution"):
        load_config("rainbow", "CartPole-v1", overrides={"loss": "mse"})
    with pytest.raises(InputError, match="override: batch_size: must be greater than 1"):
        load_config("ppo", "CartPole-v1", overrides={"batch_size": 1})


def test_the_defaults_of_a_users_constructor_count():
    config = load_config(f"{__name__}:FiveHeads", "CartPole-v1", overrides={"exploration": "thompson"})
    assert checked_arguments(config)["n_heads"] == 5
