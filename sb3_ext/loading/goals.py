"""Before SB3 1.1, HER gave its network one vector: the observation, then the desired goal."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

GOAL_KEYS = ("observation", "desired_goal")


def joins_goal(model_space: spaces.Space, given: Any) -> bool:
    """`given` is an observation or its space."""
    is_goal_dict = isinstance(given, dict | spaces.Dict) and set(GOAL_KEYS) <= set(given.keys())
    return is_goal_dict and isinstance(model_space, spaces.Box)


def join_goal(observation: Any) -> np.ndarray:
    return np.concatenate([observation[key] for key in GOAL_KEYS], axis=-1, dtype=np.float32)


class VecJoinGoal(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        entries: Any = venv.observation_space
        low, high = (join_goal({key: getattr(entries[key], end) for key in GOAL_KEYS}) for end in ("low", "high"))
        super().__init__(venv, spaces.Box(low, high))

    def reset(self) -> np.ndarray:
        return join_goal(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = join_goal(info["terminal_observation"])
        return join_goal(observations), rewards, dones, infos
