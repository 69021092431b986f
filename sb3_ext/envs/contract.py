"""The ways in which a new env most often breaks Gymnasium's API, found by trying one reset and one step."""

import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

_RESET = "def reset(self, *, seed=None, options=None)"


def broken_contract(spec: EnvSpec, kwargs: dict[str, Any], may_step: bool) -> str | None:
    """What the env does wrong. An exception in its own code is no answer: the traceback says more."""
    bare = kwargs | {"max_episode_steps": -1, "disable_env_checker": True}
    with suppress(Exception), warnings.catch_warnings(action="ignore"), closing(spec.make(**bare)) as env:
        return next(chain(_reset_faults(env), _step_faults(env) if may_step else ()), None)
    return None


def _reset_faults(env: gymnasium.Env) -> Iterator[str]:
    try:
        first: Any = env.reset(seed=0)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" in str(error):
            yield f"its reset does not take a seed and options. Write: {_RESET}"
        raise
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        yield "its reset should return (observation, info), where info is a dict"
    yield from _misfits(first[0], env.observation_space, "its reset returns an observation")


def _step_faults(env: gymnasium.Env) -> Iterator[str]:
    step: Any = env.step(env.action_space.sample())
    if len(step) != 5:
        yield f"its step returns {len(step)} values, and not (observation, reward, terminated, truncated, info)"
    if not isinstance(step[4], dict):
        yield f"its step returns an info that is {type(step[4]).__name__}, and not a dict"
    yield from _misfits(step[0], env.observation_space, "its step returns an observation")


def _misfits(value: Any, space: spaces.Space, subject: str) -> Iterator[str]:
    """Only of shape: envs often overstep their bounds or their dtype, and train all the same."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            if isinstance(value, dict) and key in value:
                yield from _misfits(value[key], part, f"{subject} with {key!r}")
            else:
                yield f"{subject} without the key {key!r} of its observation_space"
    elif isinstance(space, spaces.Box) and np.size(value) != np.prod(space.shape):
        yield f"{subject} of shape {np.shape(value)}, but its observation_space has {space.shape}"
