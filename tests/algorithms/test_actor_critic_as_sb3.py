"""With no new option, DDPG, TD3 and SAC are SB3's."""

import base64
import inspect
import json
import zipfile

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from tests.algorithms.small_models import (
    ACTOR_CRITICS,
    NormalisedFeatures,
    assert_same,
    env_for,
    on_each_device,
    saved,
    small_model,
)


class NewestFirst(ReplayBuffer):
    def sample(self, batch_size, env=None):
        return self._get_samples(self.pos - 1 - np.arange(batch_size), env)


def with_features(shared):
    return {"policy_kwargs": {"features_extractor_class": NormalisedFeatures, "share_features_extractor": shared}}


def goal_env():
    return BitFlippingEnv(n_bits=3, continuous=True, max_steps=3)


# Each is called once for each library, since envs and noise have state.
SETTINGS = {
    "defaults": lambda name: {},
    "envs and noise": lambda name: {"n_envs": 2, "action_noise": NormalActionNoise(np.zeros(1), np.ones(1))},
    "steps per call": lambda name: {"train_freq": 4, "gradient_steps": 3, "tau": 0.3, "gamma": 0.5},
    "schedule": lambda name: {"learning_rate": lambda remaining: 1e-3 * remaining},
    "n-step": lambda name: {"n_steps": 3},
    "normalised": lambda name: {"env": VecNormalize(env_for(name))},
    "own extractors": lambda name: with_features(shared=False),
    "shared extractor": lambda name: with_features(shared=True) | {"tau": 0.1},
    "critics and optimizer": lambda name: {"policy_kwargs": {"n_critics": 3, "optimizer_class": torch.optim.SGD}},
    "own buffer": lambda name: {"replay_buffer_class": NewestFirst},
    "dict and terminals": lambda name: {"env": goal_env(), "policy": "MultiInputPolicy"},
    "her": lambda name: {"env": goal_env(), "policy": "MultiInputPolicy", "replay_buffer_class": sb3.HerReplayBuffer},
    "gsde": lambda name: {"use_sde": True, "sde_sample_freq": 2, "use_sde_at_warmup": True},
    "entropy": lambda name: {"ent_coef": "auto_0.1", "target_entropy": 0.5},
    "interval": lambda name: {"ent_coef": 0.2, "target_update_interval": 2, "gradient_steps": 3, "tau": 0.3},
    "delay": lambda name: {"policy_delay": 3, "target_policy_noise": 1.0, "target_noise_clip": 0.7, "tau": 0.3},
}
ONLY_FOR = {"gsde": ["SAC"], "entropy": ["SAC"], "interval": ["SAC"], "delay": ["TD3"]}


@on_each_device
@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for case in SETTINGS for name in ONLY_FOR.get(case, ACTOR_CRITICS)]
)
def test_the_same_seed_gives_sb3s_weights_and_losses(name, case, device):
    theirs, ours = (
        small_model(name, library=library, device=device, **SETTINGS[case](name)).learn(16, log_interval=None)
        for library in (sb3, sb3_ext)
    )
    assert ours._n_updates == theirs._n_updates >= 4
    assert_same(ours.policy.state_dict(), theirs.policy.state_dict(), atol=1e-6)
    assert_same(getattr(ours, "log_ent_coef", None), getattr(theirs, "log_ent_coef", None), atol=1e-6)
    for key, value in theirs.logger.name_to_value.items():
        assert ours.logger.name_to_value.get(key) == pytest.approx(value, rel=1e-4, abs=1e-6), key


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_sb3s_signature_comes_first_and_ours_by_keyword(name):
    theirs, ours = (list(inspect.signature(getattr(library, name)).parameters.values()) for library in (sb3, sb3_ext))
    assert issubclass(getattr(sb3_ext, name), getattr(sb3, name))
    assert [(p.name, p.default, p.kind) for p in ours[: len(theirs)]] == [(p.name, p.default, p.kind) for p in theirs]
    assert {p.kind for p in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_the_users_dicts_are_left_alone(name):
    policy_kwargs, buffer_kwargs = {"net_arch": [4]}, {"handle_timeout_termination": True}
    options = {"policy_kwargs": policy_kwargs, "replay_buffer_kwargs": buffer_kwargs, "buffer_size": 9, "n_steps": 2}
    getattr(sb3_ext, name)("MlpPolicy", "Pendulum-v1", **options)
    assert (policy_kwargs, buffer_kwargs) == ({"net_arch": [4]}, {"handle_timeout_termination": True})


@on_each_device
@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_a_stock_model_loads_and_takes_on_our_options(name, device):
    stock = small_model(name, library=sb3, n_steps=2, device=device).learn(10)
    options = {"target_update": "t_soft", "evaluation_tau": 0.1, "replay": "prioritized", "actor_learning_rate": 0.5}
    model = getattr(sb3_ext, name).load(saved(stock), env_for(name), device=device, engine="torch", **options)
    observations = stock._last_obs
    assert_same(model.predict(observations, deterministic=True), stock.predict(observations, deterministic=True))
    model.learn(4, reset_num_timesteps=False)
    assert model._n_updates == 6 and model.target_networks.updaters["critic"].ticks == 4
    assert model.actor.optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_sb3_loads_our_model_and_trains_on(name):
    model = small_model(name).learn(10)
    stock = getattr(sb3, name).load(saved(model), env_for(name), device="cpu")
    assert model.has_plain_network
    assert_same(stock.policy.state_dict(), model.policy.state_dict())
    assert stock.learn(4, reset_num_timesteps=False)._n_updates == 6


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_our_options_add_no_pickle_to_the_zip(name):
    def pickled(model):
        data = json.loads(zipfile.ZipFile(saved(model.learn(10))).read("data"))
        return {key: value for key, value in data.items() if isinstance(value, dict) and ":serialized:" in value}

    options = {"target_update": "t_soft", "evaluation_tau": 0.1, "replay": "prioritized", "batch_norm_actor": True}
    ours = pickled(small_model(name, learning_rate="lin_0.001", critic_learning_rate="lin_0.01", **options))
    assert ours.keys() <= pickled(small_model(name, library=sb3)).keys()
    assert not any(b"sb3_ext" in base64.b64decode(value[":serialized:"]) for value in ours.values())


def test_sac_finds_its_target_entropy_without_an_env():
    model = sb3_ext.SAC.load(saved(small_model("SAC", target_entropy=3.0)), target_entropy="auto")
    assert model.env is None and model.target_entropy == -1.0


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_images(name):
    def weights(library):
        env = FakeImageEnv(screen_height=36, screen_width=36, discrete=False)
        env.observation_space.seed(0)
        policy_kwargs = {"features_extractor_kwargs": {"features_dim": 4}, "optimizer_class": torch.optim.SGD}
        model = small_model(name, library=library, env=env, policy="CnnPolicy", policy_kwargs=policy_kwargs)
        return model.learn(10).policy.state_dict()

    assert_same(weights(sb3_ext), weights(sb3), atol=1e-6)
