"""Reading action masks from envs that follow sb3-contrib's convention, an `action_masks()` method."""

from collections.abc import Sequence
from typing import SupportsFloat

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.observations import Info
from sb3_ext.errors import InputError

FINAL_MASK = "final_action_mask"


class RecordFinalMask(gymnasium.Wrapper):
    """Puts the mask of a truncated episode's last state in `info`, before a VecEnv resets it away."""

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, FINAL_MASK: mask_of(self.env)}
        return observation, reward, terminated, truncated, info


def mask_of(env: gymnasium.Env) -> np.ndarray:
    """Read the mask of one env's present state."""
    return _flat(env.get_wrapper_attr("action_masks")())


def read_masks(venv: VecEnv) -> np.ndarray:
    """Read every env's mask, as [envs, actions]."""
    return np.stack([_flat(mask) for mask in venv.env_method("action_masks")])


def masks_after_step(masks: np.ndarray, dones: np.ndarray, infos: Sequence[Info]) -> np.ndarray:
    """The masks of the states that a step led to, where `masks` were read after the resets. Unknown: all False."""
    masks = masks.copy()
    for slot in np.flatnonzero(dones).tolist():
        masks[slot] = infos[slot].get(FINAL_MASK, False)
    return masks


def no_legal_action(venv: VecEnv, slot: int) -> InputError:
    """Make the error for an env whose mask allows nothing."""
    spec = venv.get_attr("spec", slot)[0]
    name = spec.id if spec else type(venv.get_attr("unwrapped", slot)[0]).__name__
    return InputError(f"env {slot} ({name}): action_masks() allows no action, but the episode has not ended")


def _flat(mask: np.ndarray | list | tuple) -> np.ndarray:
    """One row, also from a mask given as a list for each dimension of the action."""
    if isinstance(mask, list | tuple):
        mask = np.hstack(mask)
    return np.array(mask, dtype=bool).ravel()
