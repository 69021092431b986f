"""Catching an env's faults early: a broken Gymnasium API before training, and NaN or infinity during it."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from math import isfinite
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.observations import rows
from sb3_ext.envs.probing import wrappers_of
from sb3_ext.envs.tasks import TaskSet
from sb3_ext.errors import NonFiniteError

_RESET = "def reset(self, *, seed=None, options=None)"
_SMALL = 48  # up to this many numbers, Python's sum is quicker than a call into NumPy


def broken_contract(spec: EnvSpec, kwargs: dict[str, Any], may_step: bool) -> str | None:
    """Say how the env breaks Gymnasium's API, if one reset and one step show any of the common ways.

    An exception in its own code is no answer: the traceback says more.
    """
    bare = kwargs | {"max_episode_steps": -1, "disable_env_checker": True}
    with suppress(Exception), warnings.catch_warnings(action="ignore"), closing(spec.make(**bare)) as env:
        return next(chain(_reset_faults(env), _step_faults(env) if may_step else ()), None)
    return None


def _reset_faults(env: gymnasium.Env) -> Iterator[str]:
    try:
        first: Any = env.reset(seed=0)
    except TypeError:
        if not all(_takes_seed_and_options(layer.reset) for layer in [*wrappers_of(env), env.unwrapped]):
            yield f"its reset does not take a seed and options. Write: {_RESET}"
        raise
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        yield "its reset should return (observation, info), where info is a dict"
    yield from _misfits(first[0], env.observation_space, "its reset returns an observation")


def _takes_seed_and_options(reset: Callable[..., object]) -> bool:
    parameters = inspect.signature(reset).parameters
    return {"seed", "options"} <= parameters.keys() or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _step_faults(env: gymnasium.Env) -> Iterator[str]:
    step: Any = env.step(env.action_space.sample())
    if len(step) != 5:
        yield f"its step returns {len(step)} values, and not (observation, reward, terminated, truncated, info)"
    if not isinstance(step[4], dict):
        yield f"its step returns an info that is {type(step[4]).__name__}, and not a dict"
    yield from _misfits(step[0], env.observation_space, "its step returns an observation")


def _misfits(value: Any, space: spaces.Space, subject: str) -> Iterator[str]:
    """Find faults of shape only: envs often overstep their bounds or their dtype, and train all the same."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            if isinstance(value, dict) and key in value:
                yield from _misfits(value[key], part, f"{subject} with {key!r}")
            else:
                yield f"{subject} without the key {key!r} of its observation_space"
    elif isinstance(space, spaces.Box) and np.size(value) != np.prod(space.shape):
        yield f"{subject} of shape {np.shape(value)}, but its observation_space has {space.shape}"


def all_finite(values: object) -> bool:
    """Whether an array, or each in a dict or a tuple, is free of NaN and infinity."""
    if isinstance(values, dict | tuple):
        return all(map(all_finite, values.values() if isinstance(values, dict) else values))
    values = np.asarray(values)
    if values.dtype.kind != "f" or (values.size <= _SMALL and isfinite(sum(values.ravel().tolist()))):
        return True
    return bool(np.isfinite(values).all())


class FiniteCheck(VecEnvWrapper):
    """Stops at the first NaN or infinity that an env returns, before it reaches statistics, replay or weights.

    :param names: the env's id, or the name of each task
    """

    def __init__(self, venv: VecEnv, names: Sequence[str]) -> None:
        super().__init__(venv)
        self._names = names

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        if not all_finite(observations):
            raise self._error("observation", observations, "on reset")
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        return self.checked(self.venv.step_wait())

    def checked(self, result: VecEnvStepReturn) -> VecEnvStepReturn:
        """Pass on the result of a step, or raise."""
        observations, rewards, dones, infos = result
        is_small = type(observations) is np.ndarray and observations.size <= _SMALL and observations.dtype.kind == "f"
        if not ((is_small and isfinite(sum(observations.ravel().tolist()))) or all_finite(observations)):  # type: ignore[union-attr]
            raise self._error("observation", observations)
        if not isfinite(sum(rewards.tolist())):
            raise self._error("reward", rewards)
        if True in dones.tolist():
            finals = [info.get("terminal_observation", 0) for info in infos]
            if not all(map(all_finite, finals)):
                raise self._error("observation", finals, "at the end of an episode")
        return result

    def _error(self, what: str, batch: object, when: str = "") -> NonFiniteError:
        slot = next(slot for slot in range(self.num_envs) if not all_finite(rows(batch, slot)))
        name = self._names[TaskSet.of(self.venv).env_tasks[slot] if len(self._names) > 1 else 0]
        value = " ".join(str(rows(batch, slot)).split())[:120]
        return NonFiniteError(
            f"the env {name} (slot {slot}) returned a non-finite {what} {when}".strip() + f": {value}"
        )
