"""The deep-exploration test of Osband et al. (2019), "Deep Exploration via Randomized Value Functions"."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_ext.rules.validation import Count, validated

TOTAL_MOVE_COST = 0.01


class DeepSea(gymnasium.Env):
    """Sink through a `size` x `size` grid from its top left corner, one row per step, moving left or right.

    Each move right costs 0.01 / size, and only `size` of them in a row find the treasure, worth 1. Which action moves
    right differs from cell to cell, fixed by `mapping_seed`. The observation is the cell, one-hot.
    """

    def __init__(self, size: int = 10, mapping_seed: int = 0) -> None:
        self.size = validated("size", Count, size)
        self.observation_space = spaces.Box(0, 1, (self.size**2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._right = np.random.default_rng(mapping_seed).integers(2, size=(self.size, self.size))
        self._row = self._column = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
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
