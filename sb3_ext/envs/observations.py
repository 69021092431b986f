"""Observations of any structure: rows of a batch, extra features, and text that a VecEnv cannot hold.

A batch is what a VecEnv has: an array, or a dict or a tuple of arrays.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_ext.errors import InputError

Info = dict[str, Any]  # what an env reports beside an observation
Observations = np.ndarray | dict[str, np.ndarray]
Index = int | np.integer | slice | Sequence[int] | np.ndarray | tuple[np.ndarray, ...]


def rows(batch: Any, index: Index) -> Any:
    """Index each array of `batch`."""
    if isinstance(batch, dict):
        return {key: part[index] for key, part in batch.items()}
    return tuple(part[index] for part in batch) if isinstance(batch, tuple) else batch[index]


def copied(batch: Observations) -> Observations:
    """Copy each array of `batch`, several times as fast as `deepcopy` does."""
    if isinstance(batch, np.ndarray):
        return batch.copy()
    copy = batch.copy()
    for key, part in batch.items():
        copy[key] = part.copy()
    return copy


def set_rows(batch: Any, index: Index, values: Any) -> None:
    """Write `values`, which has the structure of `batch`, into each array of `batch` at `index`."""
    if isinstance(batch, dict | tuple):
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            batch[key][index] = values[key]
    else:
        batch[index] = values


def before_resets(observations: Any, ended: Sequence[int], infos: Sequence[Info]) -> Any:
    """Replace the first observation of each new episode by the last of the one that has ended."""
    if not ended:
        return observations
    arrivals = rows(observations, np.arange(len(infos)))  # a copy
    for slot in ended:
        set_rows(arrivals, slot, infos[slot]["terminal_observation"])
    return arrivals


class ExtraFeatures:
    """Adds `size` features to an observation, or to a batch of them.

    A vector grows by that many entries. Any other observation becomes a dict, with the new entries at `key`.
    """

    def __init__(self, space: spaces.Space, key: str, size: int) -> None:
        self.key = key
        self.space: spaces.Space
        extra = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        if isinstance(space, spaces.Box) and len(space.shape) == 1:
            low, high = np.concatenate([space.low, extra.low]), np.concatenate([space.high, extra.high])
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        else:
            parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
            if key in parts:
                raise InputError(f"the observation already has an entry named {key!r}")
            self.space = spaces.Dict({**parts, key: extra})

    def join(self, observation: Any, features: np.ndarray) -> Any:
        if isinstance(self.space, spaces.Box):
            return np.concatenate([observation, features], axis=-1, dtype=np.float32)
        parts = observation if isinstance(observation, dict) else {"observation": observation}
        return {**parts, self.key: features.astype(np.float32)}


def text_keys(space: spaces.Space) -> list[str]:
    """List the parts of a Dict observation that are text, such as MiniGrid's mission."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    return [key for key, part in parts.items() if part.dtype is not None and part.dtype.kind == "U"]


def without_text(env: gymnasium.Env) -> gymnasium.Env:
    """Move any text from the env's observations to attributes of the same names."""
    return _TextAsAttributes(env) if text_keys(env.observation_space) else env


class _TextAsAttributes(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, spaces.Dict)
        self._keys = text_keys(env.observation_space)
        vars(self).update(dict.fromkeys(self._keys, ""))
        self.observation_space = spaces.Dict({k: v for k, v in env.observation_space.items() if k not in self._keys})

    def observation(self, observation: dict[str, object]) -> dict[str, object]:
        vars(self).update({key: observation[key] for key in self._keys})
        return {key: part for key, part in observation.items() if key not in self._keys}
