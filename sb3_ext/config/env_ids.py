"""From an env id to its registration, importing the package that provides it when that is a well-known one."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module

import gymnasium
from gymnasium.envs.registration import EnvSpec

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
_OTHER_ENV_PACKAGES = ("gymnasium", "sb3_ext", "minatar")
_EXTRAS = {"ALE/": "atari", "NoFrameskip": "atari", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


class UnknownEnvError(InputError):
    """No installed package registers this id."""


def bare_id(env_id: str) -> str:
    """The id without a `module:` prefix."""
    return env_id.rpartition(":")[2]


def find_env(env_id: str) -> EnvSpec:
    """The registration of `env_id`, which may begin with `module:`, or an error that says what to install."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_object(module)
    if name not in gymnasium.registry:
        from sb3_ext.envs.diagnostic import register_velocity_masked_envs  # a report does without its imports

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


def register_for_backend(env_id: str, entry: object) -> None:
    """Let `find_env` find an env that only EnvPool has, if that is the entry's `env_backend`."""
    if not isinstance(entry, Mapping) or entry.get("env_backend") != "envpool":
        return
    try:
        find_env(bare_id(env_id))
    except UnknownEnvError:
        from sb3_ext.envs.vector import envpool_ids  # it imports torch, which a report does without

        if env_id in envpool_ids():
            with warnings.catch_warnings(action="ignore"):  # that Gymnasium has other versions of it
                gymnasium.register(env_id, f"{__name__}:_only_in_envpool")


def _only_in_envpool(**kwargs: object) -> gymnasium.Env:
    raise InputError("only EnvPool has this env, so its entry needs env_backend: envpool")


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
    stems = {known: _stem(known) for known in gymnasium.registry}
    close = get_close_matches(_stem(name), set(stems.values()), cutoff=0.75)  # a shared `-v0` is no likeness
    suggestion = did_you_mean(name, [known for known, stem in stems.items() if stem in close])
    return f"{suggestion} For an env of your own, name its module with --gym-packages."


def _stem(env_id: str) -> str:
    return re.sub(r"^\w+/|-?v\d+$", "", env_id.lower())


def own_module(env_id: str) -> str | None:
    """The module that has a registered env's class, unless it is of a well-known package."""
    spec = gymnasium.registry.get(bare_id(env_id))
    entry_point = spec and spec.entry_point
    module = entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    package = module.partition(".")[0]
    return module if package.isidentifier() and package not in (*_ENV_PACKAGES, *_OTHER_ENV_PACKAGES) else None


def is_atari(spec: EnvSpec) -> bool:
    return "AtariEnv" in str(spec.entry_point)


def is_minigrid(spec: EnvSpec) -> bool:
    return "minigrid" in str(spec.entry_point).lower() or spec.id.startswith(("MiniGrid-", "BabyAI-"))


def is_robotics(spec: EnvSpec) -> bool:
    """Whether this is one of the goal envs whose monitor files the zoo gives an `is_success` column."""
    return "panda_gym.envs" in str(spec.entry_point) or spec.id == "parking-v0"
