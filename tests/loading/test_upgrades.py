"""The models here were saved by the old releases themselves: see old_models/make.py."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.errors import InputError
from sb3_ext.loading.trust import restricted_imports
from sb3_ext.loading.upgrades import WithoutContactForces
from sb3_ext.storage.imports import import_object
from sb3_ext.storage.known import UntrustedError

OLD = Path(__file__).parent / "old_models"
OLD_HER = OLD / "tqc-her-1.0"
FOLDERS = sorted(path.parent for path in OLD.glob("*/model.zip"))


class Reach(gymnasium.Env):
    observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_an_old_model_takes_the_actions_it_took(folder):
    agent = sb3_ext.load(folder)
    assert agent.algo == folder.name.partition("-")[0]
    for play in json.loads((folder / "plays.json").read_text()):
        seen = play["observation"]
        seen = {key: np.array(value) for key, value in seen.items()} if isinstance(seen, dict) else seen
        np.testing.assert_allclose(agent.predict(seen, deterministic=True)[0], play["action"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("folder", sorted(set(FOLDERS) - {OLD_HER}), ids=lambda folder: folder.name)
def test_an_old_model_trains_on(folder):
    env = gymnasium.make("CartPole-v1" if folder.name.startswith(("ppo-", "dqn")) else "Pendulum-v1")
    env = gymnasium.wrappers.TimeLimit(Reach() if "her" in folder.name else env, 5)
    model = sb3_ext.load(folder, env, **({"engine": "torch"} if folder.name.startswith("dqn") else {})).model
    before = model.policy.parameters_to_vector()
    model.learn(20)
    assert not np.array_equal(model.policy.parameters_to_vector(), before)
    assert isinstance(getattr(model, "replay_buffer", None), HerReplayBuffer) == ("her" in folder.name)


def test_her_is_evaluated_and_the_oldest_cannot_train(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Reach-v0", EnvSpec("Reach-v0", Reach, max_episode_steps=3))
    for folder in (OLD_HER, OLD / "tqc-her-1.5.0"):
        assert main(["evaluate", str(folder), "--env", "Reach-v0", "--episodes", "2"]) == 0
    with pytest.raises(InputError, match="can play, but"):
        sb3_ext.load(OLD_HER, Reach())


def test_training_by_episodes_is_kept():
    assert sb3_ext.load(OLD / "sac-0.8.0").model.train_freq == (1, TrainFrequencyUnit.EPISODE)


def test_old_action_noise_still_draws(zoo):
    assert sb3_ext.load(zoo / "ddpg/Pendulum-v1_1").model.action_noise().shape == (1,)


def test_the_wrapper_that_a_released_run_names_is_still_found_and_still_needs_trust():
    path = "sb3_ext.experiment.loading.successors.WithoutContactForces"
    assert import_object(path) is WithoutContactForces
    with pytest.raises(UntrustedError), restricted_imports(trust=False):
        import_object(path)
