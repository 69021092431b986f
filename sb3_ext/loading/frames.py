"""`VecFrameStack` for someone who holds observations and no env: the newest frame last, zeros before the first."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

Observation = np.ndarray | dict[str, np.ndarray]


def channel_axis(space: spaces.Space) -> int:
    """Along which a model's input holds its frames. SB3 turns images channel-first."""
    return -3 if is_image_space(space) else -1


class FrameMemory:
    def __init__(self, stacked_space: spaces.Space, count: int) -> None:
        self._spaces = dict(stacked_space.spaces) if isinstance(stacked_space, spaces.Dict) else {"": stacked_space}
        self._count = count
        self._stacks: dict[str, np.ndarray] = {}

    def forget(self) -> None:
        self._stacks.clear()

    def stack(self, observation: Observation, episode_start: np.ndarray | None) -> Observation:
        if isinstance(observation, dict):
            return {key: self._push(key, np.asarray(frame), episode_start) for key, frame in observation.items()}
        return self._push("", observation, episode_start)

    def _push(self, key: str, frame: np.ndarray, episode_start: np.ndarray | None) -> np.ndarray:
        space = self._spaces[key]
        shape = space.shape or ()
        if np.prod(frame.shape[-len(shape) :]) == np.prod(shape):  # the caller has stacked it
            return frame
        axis = channel_axis(space) if frame.shape[-2:] == shape[-2:] else -1  # the env's images may be channel-last
        stack = np.zeros_like(frame.repeat(self._count, axis))
        if key in self._stacks and self._stacks[key].shape == stack.shape:
            stack[...] = self._stacks[key]
        if episode_start is not None:
            stack.reshape(-1, *stack.shape[-len(shape) :])[np.asarray(episode_start, bool).reshape(-1)] = 0
        older = np.delete(stack, np.s_[: frame.shape[axis]], axis)
        self._stacks[key] = np.concatenate([older, frame], axis)
        return self._stacks[key]
