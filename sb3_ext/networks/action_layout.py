"""Discrete, MultiDiscrete and MultiBinary actions as [branches, actions], padded to the widest branch."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ext.errors import InputError


class ActionLayout:
    """Converts between an action space's own actions and masks, and the indices of a Q-network's outputs."""

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        if isinstance(space, spaces.Discrete):
            sizes, starts = np.array([space.n]), np.array([space.start])
        elif isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
            sizes, starts = space.nvec, space.start
        elif isinstance(space, spaces.MultiBinary) and isinstance(space.n, int):
            sizes, starts = np.full(space.n, 2), np.zeros(1, int)
        else:
            raise InputError(f"expected Discrete, or one-dimensional MultiDiscrete or MultiBinary actions, not {space}")
        self._starts = starts if starts.any() else None
        self._is_discrete = isinstance(space, spaces.Discrete)
        self.exists: np.ndarray = np.arange(max(sizes)) < sizes[:, None]
        self.n_branches, self.n_actions = self.exists.shape

    def to_env(self, indices: np.ndarray) -> np.ndarray:
        """Convert indices of [envs, branches] to actions of the space."""
        actions = indices if self._starts is None else indices + self._starts
        return actions[:, 0] if self._is_discrete else actions.astype(self._space.dtype)

    def to_indices(self, actions: Any) -> Any:
        """Reverse `to_env`, for an array or a tensor of [batch, branches]."""
        if self._starts is None:
            return actions
        return actions - (self._starts if isinstance(actions, np.ndarray) else actions.new_tensor(self._starts))

    def legal(self, masks: ArrayLike) -> np.ndarray:
        """Convert masks as sb3-contrib has them, with the branches end to end, to [envs, branches, actions]."""
        masks, total = np.asarray(masks, dtype=bool), int(self.exists.sum())
        if masks.ndim == 0 or (masks.shape[-1] != total and masks.size != total):
            raise InputError(f"an action mask for {self._space} has {total} entries, but the shape is {masks.shape}")
        legal = np.zeros((masks.size // total, *self.exists.shape), bool)
        legal[:, self.exists] = masks.reshape(-1, total)
        return legal
