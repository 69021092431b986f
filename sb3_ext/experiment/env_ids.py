"""From an env id to its registration, importing the package that provides it when that is a well-known one."""

from contextlib import suppress
from importlib import import_module

import gymnasium
from gymnasium.envs.registration import EnvSpec

from sb3_ext.envs.zoo_envs import register_velocity_masked_envs
from sb3_ext.errors import InputError, did_you_mean
from sb3_ext.storage.imports import import_object

_ENV_PACKAGES = (
    "ale_py",
    "minigrid",
    "pybullet_envs_gymnasium",
    "highway_env",
    "panda_gym",
    "gym_donkeycar",
    "rocket_lander_gym",
    "custom_envs",
)
_EXTRAS = {"ALE/": "atari", "NoFrameskip": "atari", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


class UnknownEnvError(InputError):
    """No installed package registers this id."""


def bare_id(env_id: str) -> str:
    """The id without a `module:` prefix."""
    return env_id.rpartition(":")[2]


def find_env(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_object(module)
    if name not in gymnasium.registry:
        register_velocity_masked_envs()
    for package in _ENV_PACKAGES:
        if name not in gymnasium.registry:
            with suppress(ImportError):
                import_module(package)
    if name.startswith("MinAtar/") and not any(known.startswith("MinAtar/") for known in gymnasium.registry):
        _register_minatar(name)
    if name not in gymnasium.registry:
        raise UnknownEnvError(f"unknown env {name!r}.{_hint(name)}")
    return gymnasium.registry[name]


def _register_minatar(name: str) -> None:
    """Importing it is not enough. It is under the GPL, so no extra of ours installs it."""
    try:
        import_module("minatar.gym").register_envs()
    except ImportError as error:
        raise UnknownEnvError(f"{name} is not installed ({error}). Install it with: pip install minatar") from None


def _hint(name: str) -> str:
    for marker, extra in _EXTRAS.items():
        if marker in name and not any(marker in known for known in gymnasium.registry):
            return f" Install it with: pip install 'sb3-ext[{extra}]'"
    return f"{did_you_mean(name, gymnasium.registry)} For an env of your own, name its module with --gym-packages."


def is_atari(spec: EnvSpec) -> bool:
    return "AtariEnv" in str(spec.entry_point)


def is_minigrid(spec: EnvSpec) -> bool:
    return "minigrid" in str(spec.entry_point).lower()


def is_robotics(spec: EnvSpec) -> bool:
    """Whether this is one of the goal envs whose monitor files the zoo gives an `is_success` column."""
    return "panda_gym.envs" in str(spec.entry_point) or spec.id == "parking-v0"
