"""Where a replay buffer keeps its observations."""

import math
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape, is_image_space

from sb3_ext.envs.observations import Observations as Observations
from sb3_ext.errors import OptionError
from sb3_ext.replay.frames import FrameStorage, Place


class PairStorage:
    """Each observation and its successor, in arrays of [row, env, ...] as SB3 has them."""

    rows_overwritten_ahead: ClassVar[int] = 0

    def __init__(self, space: spaces.Space, n_rows: int, n_envs: int) -> None:
        self.observations = _allocate(space, n_rows, n_envs)
        self.next_observations = self.observations if self.rows_overwritten_ahead else _allocate(space, n_rows, n_envs)
        self._n_rows, self._n_envs = n_rows, n_envs

    def write(self, at: Place, observations: Observations, next_observations: Observations, dones: np.ndarray) -> None:
        _write(self.observations, at, observations)
        _write(self.next_observations, at, next_observations)

    def read(self, indices: np.ndarray) -> Observations:
        return _read(self.observations, indices)

    def read_next(self, indices: np.ndarray) -> Observations:
        return _read(self.next_observations, indices)

    def state_dict(self) -> dict[str, np.ndarray]:
        return _named("observations", self.observations) | _named("next_observations", self.next_observations)

    def make_room(self, names: Collection[str]) -> None:
        """A storage that grows must then have each array of a stored `state_dict` with these names."""

    def after_loading(self) -> None:
        """The arrays of `state_dict` have been written into."""


class OverlappingStorage(PairStorage):
    """SB3's `optimize_memory_usage`: a successor is the next row's observation, so final observations are lost."""

    rows_overwritten_ahead = 1

    def write(self, at: Place, observations: Observations, next_observations: Observations, dones: np.ndarray) -> None:
        following = ((at[0] + 1) % self._n_rows, at[1]) if isinstance(at, tuple) else (at + 1) % self._n_rows
        _write(self.observations, at, observations)
        _write(self.observations, following, next_observations)

    def read_next(self, indices: np.ndarray) -> Observations:
        return self.read((indices + self._n_envs) % (self._n_rows * self._n_envs))

    def state_dict(self) -> dict[str, np.ndarray]:
        return _named("observations", self.observations)


class KeyedStorage:
    """A storage of its own for each part of a Dict observation."""

    rows_overwritten_ahead = 0

    def __init__(self, parts: dict[str, "Storage"]) -> None:
        self._parts = parts

    @property
    def observations(self) -> dict[str, Any]:
        return {key: part.observations for key, part in self._parts.items()}

    @property
    def next_observations(self) -> dict[str, Any]:
        return {key: part.next_observations for key, part in self._parts.items()}

    def write(self, at: Place, observations: Any, next_observations: Any, dones: np.ndarray) -> None:
        frames = {  # first, since any of them may refuse the transition
            key: part.checked_frames(observations[key], next_observations[key], dones)
            for key, part in self._parts.items()
            if isinstance(part, FrameStorage)
        }
        for key, part in self._parts.items():
            if isinstance(part, FrameStorage):
                part.put(at, frames[key])
            else:
                part.write(at, observations[key], next_observations[key], dones)

    def read(self, indices: np.ndarray) -> dict[str, Any]:
        return {key: part.read(indices) for key, part in self._parts.items()}

    def read_next(self, indices: np.ndarray) -> dict[str, Any]:
        return {key: part.read_next(indices) for key, part in self._parts.items()}

    def state_dict(self) -> dict[str, np.ndarray]:
        return {f"{key}/{name}": a for key, part in self._parts.items() for name, a in part.state_dict().items()}

    def make_room(self, names: Collection[str]) -> None:
        for key, part in self._parts.items():
            part.make_room([name for name in names if name.rpartition("/")[0] == key])

    def after_loading(self) -> None:
        for part in self._parts.values():
            part.after_loading()


Storage = PairStorage | FrameStorage | KeyedStorage


def make_storage(
    space: spaces.Space, n_rows: int, n_envs: int, overlapping: bool, share_frames: bool | None
) -> Storage:
    """Choose and allocate the storage for a space."""
    if overlapping and share_frames:
        raise OptionError("optimize_memory_usage", "replay.share_frames saves more; remove this one")
    if overlapping:
        return OverlappingStorage(space, n_rows, n_envs)

    def storage_for(part: Any) -> Storage:
        if _shares(part, share_frames):
            return FrameStorage(part, n_rows, n_envs, insist=bool(share_frames))
        return PairStorage(part, n_rows, n_envs)

    if not any(_shares(part, share_frames) for part in _parts(space)):
        if share_frames:
            raise OptionError("replay.share_frames", f"needs stacked images, and the observations are {space}")
        return PairStorage(space, n_rows, n_envs)
    if not isinstance(space, spaces.Dict):
        return storage_for(space)
    return KeyedStorage({key: storage_for(part) for key, part in space.items()})


def _shares(space: spaces.Space, share_frames: bool | None) -> bool:
    """Unasked, a picture of three channels is taken for one colour frame."""
    if share_frames is False or not (isinstance(space, spaces.Box) and len(space.shape) > 2 and space.shape[0] > 1):
        return False
    return share_frames or (is_image_space(space) and space.shape[0] != 3 and space.shape[0] == min(space.shape))


def _parts(space: spaces.Space) -> list[spaces.Space]:
    return [*space.values()] if isinstance(space, spaces.Dict) else [space]


def replay_bytes(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    size: int,
    optimize_memory_usage: bool = False,
    share_frames: bool | None = False,
) -> int:
    """Compute the memory that `size` transitions take in our buffer or in SB3's. Shared frames are estimated."""
    observations = 0
    for part in _parts(observation_space):
        shape = part.shape or ()
        whole = math.prod(shape) * np.dtype(part.dtype).itemsize
        if optimize_memory_usage:
            observations += whole
        elif _shares(part, share_frames):
            channels = 3 if len(shape) == 3 and shape[0] > 3 and shape[0] % 3 == 0 else 1
            observations += whole // shape[0] * channels + 2 * shape[0] * np.dtype(np.int32).itemsize
        else:
            observations += 2 * whole
    action = get_action_dim(action_space) * np.dtype(action_space.dtype).itemsize
    reward_and_flags = 3 * np.dtype(np.float32).itemsize
    return size * (observations + action + reward_and_flags)


def copy_into(store: Any, arrays: Any) -> None:
    """Fill a buffer's own arrays, and do not replace them, since the fused engine may be holding them."""
    if isinstance(store, dict):
        for key, array in store.items():
            copy_into(array, arrays[key])
    elif np.shape(arrays) != store.shape:
        raise ValueError(f"expected observations of shape {store.shape}, not {np.shape(arrays)}")
    else:
        store[...] = arrays


def _allocate(space: spaces.Space, n_rows: int, n_envs: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _allocate(part, n_rows, n_envs) for key, part in space.items()}
    return np.zeros((n_rows, n_envs, *get_obs_shape(space)), dtype=space.dtype)


def _write(store: Observations, at: Place, values: Any) -> None:
    if isinstance(store, dict):
        for key, array in store.items():
            _write(array, at, values[key])
    elif getattr(values, "ndim", 0) == store.ndim - 1:
        store[at] = values
    else:
        store[at] = np.reshape(values, (-1, *store.shape[2:]))


def _read(store: Any, indices: np.ndarray) -> Any:
    if isinstance(store, dict):
        return {key: _read(array, indices) for key, array in store.items()}
    return store.reshape(-1, *store.shape[2:]).take(indices, axis=0)


def _named(name: str, store: Observations) -> dict[str, np.ndarray]:
    return {f"{name}.{key}": array for key, array in store.items()} if isinstance(store, dict) else {name: store}
