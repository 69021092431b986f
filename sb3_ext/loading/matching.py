"""Whether a saved model fits an env."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.errors import InputError


def check_spaces(name: str, observations: spaces.Space, actions: spaces.Space, env: VecEnv) -> None:
    check_observations(name, observations, env.observation_space)
    if not (_same_layout(actions, env.action_space, False) and _same_bounds(actions, env.action_space)):
        raise InputError(f"{name}: the action spaces differ: the model has {actions}, the env {env.action_space}")


def check_observations(name: str, saved: spaces.Space, given: spaces.Space, images: bool = True) -> None:
    """Bounds have changed between releases of the same env. To a network they only say what to scale as an image."""
    if not _same_layout(saved, given, images):
        raise InputError(
            f"{name}: the observation spaces differ: the model has {_brief(saved)}, the env {_brief(given)}"
        )


def _same_layout(saved: spaces.Space, given: spaces.Space, images: bool) -> bool:
    if isinstance(saved, spaces.Dict) and isinstance(given, spaces.Dict):
        return set(saved) == set(given) and all(_same_layout(saved[key], given[key], images) for key in saved)
    if isinstance(saved, spaces.Box) and isinstance(given, spaces.Box):
        return saved.shape == given.shape and not (images and is_image_space(saved) != is_image_space(given))
    return saved == given


def _same_bounds(saved: spaces.Space, given: spaces.Space) -> bool:
    if isinstance(saved, spaces.Box) and isinstance(given, spaces.Box):
        return np.allclose(saved.low, given.low) and np.allclose(saved.high, given.high)
    return True


def _brief(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {_brief(entry)}' for key, entry in space.items())})"
    return f"Box(shape={space.shape}, {space.dtype})" if isinstance(space, spaces.Box) else str(space)
