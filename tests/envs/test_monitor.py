import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ext.config import EnvRecipe
from sb3_ext.config.environments import build_env


def test_a_runs_env_keeps_only_its_recent_episodes():
    for entry in ({}, {"tasks": ["CartPole-v1"]}):
        venv = build_env(EnvRecipe.from_entry("CartPole-v1", entry | {"env_kwargs": {"max_episode_steps": 1}}))
        venv.reset()
        for _ in range(150):
            *_, infos = venv.step(np.zeros(1, int))
        assert venv.env_is_wrapped(Monitor) == [True] and infos[0]["episode"]["r"] == 1
        assert venv.env_method("get_episode_rewards") == [[1] * 100]
