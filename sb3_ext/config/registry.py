"""Algorithms by name, and what their constructors accept."""

import inspect
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.errors import InputError, did_you_mean
from sb3_ext.storage.imports import import_object, is_import_path

if TYPE_CHECKING:
    from sb3_ext.algorithms.options import Options

ALGORITHMS = {
    "a2c": "stable_baselines3:A2C",
    "ars": "sb3_contrib:ARS",
    "bootstrapped_dqn": "sb3_ext:BootstrappedDQN",
    "crossq": "sb3_contrib:CrossQ",
    "ddpg": "sb3_ext:DDPG",
    "dqn": "sb3_ext:DQN",
    "maskable_ppo": "sb3_contrib:MaskablePPO",
    "multihead_dqn": "sb3_ext:MultiHeadDQN",
    "ppo": "sb3_ext:PPO",
    "ppo_lstm": "sb3_contrib:RecurrentPPO",
    "qrdqn": "sb3_contrib:QRDQN",
    "rainbow": "sb3_ext:Rainbow",
    "sac": "sb3_ext:SAC",
    "sarsa": "sb3_ext:SARSA",
    "td3": "sb3_ext:TD3",
    "tqc": "sb3_contrib:TQC",
    "trpo": "sb3_contrib:TRPO",
}
NAME_OF_CLASS = {path.partition(":")[2]: name for name, path in ALGORITHMS.items()}
LIBRARIES = ("sb3_ext", "stable_baselines3", "sb3_contrib")


def algorithm_class(name: str) -> type[BaseAlgorithm]:
    """The class for a registered name, in any letter case, or for an import path."""
    if name.lower() in ALGORITHMS:
        return resolve_name(ALGORITHMS[name.lower()])
    if not is_import_path(name):
        hint = did_you_mean(name, ALGORITHMS) or f" Choose from {', '.join(ALGORITHMS)}, or give an import path."
        raise InputError(f"unknown algorithm {name!r}.{hint}")
    found = import_object(name)
    if not (isinstance(found, type) and issubclass(found, BaseAlgorithm)):
        raise InputError(f"{name!r} is not a Stable-Baselines3 algorithm class")
    return found


def algorithm_name(algorithm: type) -> str | None:
    """The registered name of a class or of its nearest base. SB3's classes have the names of our subclasses."""
    known = (base.__name__ for base in algorithm.__mro__ if base.__module__.partition(".")[0] in LIBRARIES)
    return next((NAME_OF_CLASS[name] for name in known if name in NAME_OF_CLASS), None)


def options_schema(algorithm: type) -> "type[Options] | None":
    """The schema of an algorithm of ours, or of a subclass of one."""
    return getattr(algorithm, "options_class", None)


def keyword_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """A constructor's parameters, with those of its bases for as long as it passes `**kwargs` on."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        found = named | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found
