"""A DummyVecEnv that does not pay for `deepcopy` on every step, which costs more than stepping CartPole."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ext.envs.masks import FINAL_MASK, RecordFinalMask, mask_of
from sb3_ext.envs.probing import layers_of

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


class LeanVecEnv(DummyVecEnv):
    records_final_masks = False

    def step_wait(self) -> VecEnvStepReturn:
        infos = []
        array = self.buf_obs.get(None)  # type: ignore[call-overload]  # None for Dict observations
        for slot, env in enumerate(self.envs):
            observation, self.buf_rews[slot], terminated, truncated, info = env.step(self.actions[slot])
            self.buf_dones[slot] = done = terminated or truncated
            self.buf_infos[slot] = info
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = observation
                if self.records_final_masks and not terminated:
                    info[FINAL_MASK] = mask_of(env)
            infos.append(info.copy() if len(info) == 1 else _copied(info))
            if done:
                observation, self.reset_infos[slot] = env.reset()
            if array is None:
                self._save_obs(slot, observation)
            else:
                array[slot] = observation
        observations = self._obs_from_buf() if array is None else array.copy()
        return observations, self.buf_rews.copy(), self.buf_dones.copy(), infos


def make_lean(venv: VecEnv) -> None:
    """Speed up a plain DummyVecEnv in place, under whatever wraps it, so that its owner's references stay good."""
    innermost = layers_of(venv)[-1]
    if type(innermost) is DummyVecEnv:
        innermost.__class__ = LeanVecEnv


def record_final_masks(venv: VecEnv) -> None:
    """Have the envs that live in this process report their masks at a time limit."""
    innermost = layers_of(venv)[-1]
    if isinstance(innermost, LeanVecEnv):  # without a wrapper, which would catch the user's `set_attr`
        innermost.records_final_masks = True
    elif isinstance(innermost, DummyVecEnv):
        innermost.envs = [env if is_wrapped(env, RecordFinalMask) else RecordFinalMask(env) for env in innermost.envs]


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: item if type(item) in _IMMUTABLE else _copied(item) for key, item in value.items()}
    return value.copy() if type(value) is np.ndarray and value.dtype != object else deepcopy(value)
