"""Small envs that each test one ability: Deep Sea for exploration, and the RL Zoo's `NoVel` envs for memory."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_ext.rules.validation import Count, validated

TOTAL_MOVE_COST = 0.01
_VELOCITIES = {
    "CartPole-v1": [1, 3],
    "MountainCar-v0": [1],
    "MountainCarContinuous-v0": [1],
    "Pendulum-v1": [2],
    "LunarLander-v3": [2, 3, 5],
    "LunarLanderContinuous-v3": [2, 3, 5],
}


class DeepSea(gymnasium.Env):
    """The test of Osband et al. (2019), "Deep Exploration via Randomized Value Functions".

    Sink through a `size` x `size` grid from its top left corner, one row per step, moving left or right.
    Each move right costs 0.01 / size, and only `size` of them in a row find the treasure, worth 1. Which action moves
    right differs from cell to cell, fixed by `mapping_seed`. The observation is the cell, one-hot.
    """

    def __init__(self, size: int = 10, mapping_seed: int = 0) -> None:
        self.size = validated("size", Count, size)
        self.observation_space = spaces.Box(0, 1, (self.size**2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._right = np.random.default_rng(mapping_seed).integers(2, size=(self.size, self.size))
        self._row = self._column = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, bool]]:
        moves_right = bool(action == self._right[self._row, self._column])
        self._row += 1
        self._column = self._column + 1 if moves_right else max(self._column - 1, 0)
        found, ended = self._column == self.size, self._row == self.size
        reward = found - moves_right * TOTAL_MOVE_COST / self.size
        return self._observation(), reward, ended, False, {"is_success": found} if ended else {}

    def _observation(self) -> np.ndarray:
        cells = np.zeros(self.size**2, np.float32)
        if self._row < self.size:
            cells[self._row * self.size + self._column] = 1
        return cells


class MaskVelocityWrapper(gymnasium.ObservationWrapper):
    """Sets the velocities in an observation to zero, so that the env is partially observed."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        env_id = env.unwrapped.spec.id if env.unwrapped.spec else None
        if env_id not in _VELOCITIES:
            raise ValueError(f"velocities are known for {', '.join(_VELOCITIES)}, not for {env_id}")
        self._velocities = _VELOCITIES[env_id]

    def observation(self, observation: np.ndarray) -> np.ndarray:
        masked = observation.copy()
        masked[self._velocities] = 0
        return masked


def make_velocity_masked(original: str, **kwargs: Any) -> gymnasium.Env:
    return MaskVelocityWrapper(gymnasium.make(original, **kwargs))


def register_velocity_masked_envs() -> None:
    """Register the RL Zoo's ids, such as `CartPoleNoVel-v1`."""
    for original in _VELOCITIES:
        env_id = original.replace("-v", "NoVel-v")
        if env_id not in gymnasium.registry:
            spec = gymnasium.spec(original)
            gymnasium.register(
                env_id,
                entry_point=f"{__name__}:make_velocity_masked",
                kwargs={"original": original},
                reward_threshold=spec.reward_threshold,
                max_episode_steps=spec.max_episode_steps,
            )
