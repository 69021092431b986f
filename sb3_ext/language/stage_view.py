"""Showing a policy where it stands in its plan.

A flag for the stage is not enough: a policy that has learned the first stage goes on doing it. So the observation has
a block for each thing that can be asked, which holds a copy of the env's observation while that thing is pending and
zeros otherwise. Each stage then has first-layer weights of its own, in any policy that reads a vector.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.errors import InputError


class Goal(NamedTuple):
    """A pending event. Once the plan is complete, the one goal has the last block and no event."""

    block: int
    event: str | None
    times: int = 1


class StageView(Protocol):
    """Turns the env's observations into the policy's."""

    space: spaces.Space

    def set_goals(self, slot: int, goals: Sequence[Goal], stages_passed: int, avoid: Sequence[str]) -> None:
        """What the env in `slot` is to be shown from now on."""

    def __call__(self, observations: Any, slots: np.ndarray) -> Any:
        """The policy's observations, from those of the envs in `slots`."""


class BlockView:
    """The view of any env: the blocks, the number of stages passed, and a flag for each event that is forbidden.

    The result is one vector. Images are too large to copy, so an observation that has one stays a Dict, with the
    vector at the key `instruction`.

    :param prohibitions: The events that some episodes forbid and others do not.
    """

    def __init__(self, space: spaces.Space, n_envs: int, n_blocks: int, prohibitions: Sequence[str] = ()) -> None:
        self._is_dict = isinstance(space, spaces.Dict)
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        self._images = {key: part for key, part in parts.items() if is_image_space(part)}
        self._vectors = {key: part for key, part in parts.items() if key not in self._images}
        for part in self._vectors.values():
            if not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
                raise InputError(f"an instruction cannot be shown beside an observation of {part}")
        if "instruction" in self._images:
            raise InputError("the observation already has an entry named 'instruction'")
        self._prohibitions = list(prohibitions)
        self._block_size = sum(map(spaces.flatdim, self._vectors.values())) + 1
        self._urgency = np.zeros((n_envs, n_blocks), np.float32)  # 1 / the times that the event must still happen
        self._summary = np.zeros((n_envs, 1 + len(prohibitions)), np.float32)
        vector = spaces.Box(-np.inf, np.inf, (n_blocks * self._block_size + self._summary.shape[1],), np.float32)
        self.space: spaces.Space = spaces.Dict(self._images | {"instruction": vector}) if self._images else vector

    def set_goals(self, slot: int, goals: Sequence[Goal], stages_passed: int, avoid: Sequence[str]) -> None:
        self._urgency[slot] = 0
        for goal in goals:
            self._urgency[slot, goal.block] = 1 / goal.times
        self._summary[slot] = stages_passed, *(event in avoid for event in self._prohibitions)

    def __call__(self, observations: Any, slots: np.ndarray) -> Any:
        parts = observations if self._is_dict else {"observation": observations}
        urgency = self._urgency[slots]
        blocks = np.empty((*urgency.shape, self._block_size), np.float32)
        blocks[..., -1] = urgency
        if self._vectors:
            flat = np.concatenate([_flattened(part, parts[key]) for key, part in self._vectors.items()], axis=1)
            np.multiply(urgency[..., None] > 0, flat[:, None], out=blocks[..., :-1])
        vector = np.concatenate([blocks.reshape(len(slots), -1), self._summary[slots]], axis=1)
        return {key: parts[key] for key in self._images} | {"instruction": vector} if self._images else vector


def _flattened(space: spaces.Space, batch: np.ndarray) -> np.ndarray:
    """[envs, features], with discrete values one-hot."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.array([spaces.flatten(space, observation) for observation in batch])
    return batch.reshape(len(batch), -1)
