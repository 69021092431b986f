"""Observations as `predict` is given them, turned into a batch of arrays."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_ext.errors import AssertedOptionError


def as_batch(policy: BasePolicy, observation: Any) -> tuple[Any, bool]:
    """The observations with a batch axis, and whether they had one. Accepts and refuses what SB3's policies do."""
    space = policy.observation_space
    refuse_reset_result(observation)
    if not isinstance(space, spaces.Dict):
        if isinstance(observation, dict):
            raise AssertedOptionError("observation", f"is a dict, but the observation space is {space}")
        return _as_batch(space, observation)
    if not isinstance(observation, dict):
        raise ValueError(f"expected a dict observation for {space}")
    parts = {key: _as_batch(space[key], part) for key, part in observation.items()}
    return {key: array for key, (array, _) in parts.items()}, any(is_batch for _, is_batch in parts.values())


def refuse_reset_result(observation: Any) -> None:
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict() takes an observation, not the (observation, info) that a Gymnasium reset returns")


def rows_of(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def _as_batch(space: spaces.Space, observation: Any) -> tuple[np.ndarray, bool]:
    array = maybe_transpose(np.array(observation), space)
    is_batch = is_vectorized_observation(array, space)
    return array.reshape(-1, *space.shape or ()), is_batch
