"""The wrappers that RL Zoo configs name as `rl_zoo3.wrappers.*`, with the same arguments and behaviour."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.type_aliases import GymResetReturn, GymStepReturn

from sb3_ext.envs.diagnostic import MaskVelocityWrapper
from sb3_ext.storage.snapshots import State
from sb3_ext.storage.state import PartialState

__all__ = [
    "ActionNoiseWrapper",
    "ActionSmoothingWrapper",
    "DelayedRewardWrapper",
    "FrameSkip",
    "HistoryWrapper",
    "HistoryWrapperObsDict",
    "MaskVelocityWrapper",
    "TimeFeatureWrapper",
    "TruncatedOnSuccessWrapper",
    "YAMLCompatResizeObservation",
]


def _box(space: spaces.Space, role: str) -> spaces.Box:
    if not isinstance(space, spaces.Box):
        raise ValueError(f"needs a Box {role} space, not {space}")
    return space


class YAMLCompatResizeObservation(gymnasium.wrappers.ResizeObservation):
    """Gymnasium's resize, with the shape given as a list."""

    def __init__(self, env: gymnasium.Env, shape: Sequence[int]) -> None:
        height, width = shape
        super().__init__(env, (height, width))


class FrameSkip(gymnasium.Wrapper):
    """Repeat each action `skip` times, or until the episode ends, and sum the rewards."""

    def __init__(self, env: gymnasium.Env, skip: int = 4) -> None:
        super().__init__(env)
        if skip < 1:
            raise ValueError(f"skip must be at least 1, not {skip}")
        self.skip = skip

    def step(self, action: object) -> GymStepReturn:
        rewards: list[float] = []
        terminated = truncated = False
        while len(rewards) < self.skip and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
        return observation, sum(rewards), terminated, truncated, info


class DelayedRewardWrapper(PartialState, gymnasium.Wrapper):
    """Hold rewards back and pay them every `delay` steps and at the end of the episode."""

    def __init__(self, env: gymnasium.Env, delay: int = 10) -> None:
        super().__init__(env)
        self.delay = delay
        self._unpaid: list[float] = []

    def reset(self, **kwargs: Any) -> GymResetReturn:
        self._unpaid = []
        return self.env.reset(**kwargs)

    def step(self, action: object) -> GymStepReturn:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._unpaid.append(float(reward))
        paid = 0.0
        if len(self._unpaid) == self.delay or terminated or truncated:
            paid, self._unpaid = sum(self._unpaid), []
        return observation, paid, terminated, truncated, info

    def state_dict(self) -> State:
        return {"unpaid": self._unpaid}

    def load_state_dict(self, state: State) -> None:
        self._unpaid = state["unpaid"]


class TruncatedOnSuccessWrapper(PartialState, gymnasium.Wrapper):
    """Truncate after `n_successes` successful steps in a row, and add `reward_offset` to every reward."""

    def __init__(self, env: gymnasium.Env, reward_offset: float = 0.0, n_successes: int = 1) -> None:
        super().__init__(env)
        self.reward_offset = reward_offset
        self.n_successes = n_successes
        self._streak = 0

    def reset(self, **kwargs: Any) -> GymResetReturn:
        self._streak = 0
        return self.env.reset(**kwargs)

    def step(self, action: object) -> GymStepReturn:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._streak = self._streak + 1 if info.get("is_success") else 0
        succeeded = self._streak >= self.n_successes
        return observation, float(reward) + self.reward_offset, terminated, truncated or succeeded, info

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        """Hindsight replay relabels rewards through this method, so it needs the offset too."""
        return self.env.get_wrapper_attr("compute_reward")(achieved_goal, desired_goal, info) + self.reward_offset

    def state_dict(self) -> State:
        return {"streak": self._streak}

    def load_state_dict(self, state: State) -> None:
        self._streak = state["streak"]


class ActionNoiseWrapper(gymnasium.ActionWrapper):
    """Add Gaussian noise to each action, within the action space's bounds."""

    def __init__(self, env: gymnasium.Env, noise_std: float = 0.1) -> None:
        super().__init__(env)
        self._bounds = _box(env.action_space, "action")
        self.noise_std = noise_std

    def action(self, action: np.ndarray) -> np.ndarray:
        return np.clip(np.random.normal(action, self.noise_std), self._bounds.low, self._bounds.high)


class ActionSmoothingWrapper(PartialState, gymnasium.ActionWrapper):
    """Act with a moving average of the episode's actions; `smoothing_coef` is the weight of the past."""

    def __init__(self, env: gymnasium.Env, smoothing_coef: float = 0.0) -> None:
        super().__init__(env)
        self.smoothing_coef = smoothing_coef
        self._average: np.ndarray | float = 0.0

    def reset(self, **kwargs: Any) -> GymResetReturn:
        self._average = 0.0
        return self.env.reset(**kwargs)

    def action(self, action: np.ndarray) -> np.ndarray:
        self._average = average = self.smoothing_coef * self._average + (1 - self.smoothing_coef) * action
        return average

    def state_dict(self) -> State:
        return {"average": self._average}

    def load_state_dict(self, state: State) -> None:
        self._average = state["average"]


class HistoryWrapper(PartialState, gymnasium.Wrapper):
    """Observe the last `horizon` observations, then the last `horizon` actions: oldest first, zeros after a reset."""

    def __init__(self, env: gymnasium.Env, horizon: int = 2) -> None:
        super().__init__(env)
        parts = _box(self._read(env.observation_space), "observation"), _box(env.action_space, "action")
        self._observations, self._actions = (np.zeros((horizon, part.low.size), part.dtype) for part in parts)
        low = np.concatenate([np.tile(part.low, horizon) for part in parts])
        high = np.concatenate([np.tile(part.high, horizon) for part in parts])
        self.observation_space = self._write(env.observation_space, spaces.Box(low, high, dtype=parts[0].dtype.type))

    def reset(self, **kwargs: Any) -> GymResetReturn:
        observation, info = self.env.reset(**kwargs)
        self._observations, self._actions = np.zeros_like(self._observations), np.zeros_like(self._actions)
        return self._push(observation, 0), info

    def step(self, action: np.ndarray) -> GymStepReturn:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation, action), float(reward), terminated, truncated, info

    def state_dict(self) -> State:
        return {"observations": self._observations, "actions": self._actions}

    def load_state_dict(self, state: State) -> None:
        self._observations, self._actions = state["observations"], state["actions"]

    def _push(self, observation: object, action: np.ndarray | int) -> Any:
        for history, latest in ((self._observations, self._read(observation)), (self._actions, action)):
            history[:-1] = history[1:]
            history[-1] = latest
        return self._write(observation, np.concatenate([self._observations.ravel(), self._actions.ravel()]))

    def _read(self, whole: Any) -> Any:
        """The part of an observation, or of its space, whose history is kept."""
        return whole

    def _write(self, whole: Any, history: np.ndarray | spaces.Box) -> Any:
        return history


class HistoryWrapperObsDict(HistoryWrapper):
    """`HistoryWrapper` on the `observation` entry of a goal env."""

    def _read(self, whole: Any) -> Any:
        return whole["observation"]

    def _write(self, whole: Any, history: np.ndarray | spaces.Box) -> Any:
        return type(whole)({**whole, "observation": history})
