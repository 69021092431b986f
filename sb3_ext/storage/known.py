"""The classes that someone else's file may name without the user's trust.

Being in a known library is not enough: the file also chooses the arguments, and those libraries hold classes that
write files or import modules. So each role has its own list, of kinds that can do neither.
"""

import re
from pkgutil import resolve_name

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ext.errors import InputError

_MODEL_MODULES = re.compile(
    r"(stable_baselines3|sb3_contrib|sb3_ext\.(policies|networks|replay)|torch\.optim)(\.[a-z]\w*)*"
    r"|torch\.nn(\.modules\.(activation|linear))?|sb3_ext"
)
_MODEL_KINDS = (BaseModel, BaseFeaturesExtractor, BaseBuffer, torch.optim.Optimizer)
_NUMBER_TYPES = {f"numpy.{name}": getattr(np, name) for name in ("float32", "float64", "int32", "int64", "uint8")}

_WRAPPER_MODULES = re.compile(
    r"gymnasium\.wrappers(\.(common|atari_preprocessing|(stateful|transform)_(action|observation|reward)))?"
    r"|stable_baselines3\.common\.atari_wrappers"
    r"|stable_baselines3\.common\.vec_env(\.vec_(check_nan|extract_dict_obs|frame_stack|monitor|normalize|transpose))?"
    r"|sb3_contrib\.common\.wrappers(\.time_feature)?"
    r"|minigrid\.wrappers"
    r"|sb3_ext\.(envs\.(zoo_wrappers|masks)|language\.(minigrid|instruction_observation))"
)


class UntrustedError(InputError):
    """A file asks for something that could run code of its author's choice."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"{self.what}. Loading it could run code: pass --trust (trust=True) if you trust its author"


def model_class(path: str) -> type:
    """Import a policy, feature extractor, buffer, optimizer, activation or number type of a known library."""
    if path in _NUMBER_TYPES:
        return _NUMBER_TYPES[path]
    found = _class_in(_MODEL_MODULES, path)
    is_activation = found.__module__ == "torch.nn.modules.activation" or found is torch.nn.Identity
    if not (is_activation or issubclass(found, _MODEL_KINDS)):
        raise UntrustedError(f"{path!r} is not a known part of a model")
    return found


def wrapper_class(path: str) -> type:
    """Import a known library's wrapper that only transforms what passes (`VecMonitor` without a filename)."""
    found = _class_in(_WRAPPER_MODULES, path)
    if not issubclass(found, gymnasium.Wrapper | VecEnvWrapper):
        raise UntrustedError(f"{path!r} is not a known wrapper")
    return found


def _class_in(modules: re.Pattern[str], path: str) -> type:
    module, _, name = path.replace(":", ".").rpartition(".")
    unknown = UntrustedError(f"{path!r} is not one of the known classes")
    if not modules.fullmatch(module):  # before the import, which runs the module
        raise unknown
    try:
        found = resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {path!r}: {error}") from error
    if not (isinstance(found, type) and modules.fullmatch(found.__module__)):  # it may only be imported there
        raise unknown
    return found
