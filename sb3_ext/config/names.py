"""Classes for the names that configs give as text: `nn.ReLU`, `HerReplayBuffer`, `rl_zoo3.wrappers.FrameSkip`."""

import re
from contextlib import suppress
from typing import Any

from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.storage.imports import ImportPathError, import_object

_SHORT_MODULES = {
    "nn": "torch.nn",
    "th": "torch",
    "torch": "torch",
    "np": "numpy",
    "gym": "gymnasium",
    "spaces": "gymnasium.spaces",
    "sb3": "stable_baselines3",
}
_BARE_NAMES = {
    "HerReplayBuffer": "stable_baselines3.her.her_replay_buffer.HerReplayBuffer",
    "RMSpropTFLike": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
}
# Paths that the zoo's files have used over the years, rewritten in order.
_MOVED = (
    (r"^(rl_zoo3|rl_zoo)\.wrappers\.", "sb3_ext.envs.zoo_wrappers."),
    (r"^utils\.wrappers\.(?=(History|DoneOnSuccess|TimeFeature|FrameSkip|DelayedReward|Action(Noise|Smoothing)|MaskVel))",
     "sb3_ext.envs.zoo_wrappers."),
    (r"^rl_zoo\.callbacks\.", "rl_zoo3.callbacks."),
    (r"^gym_minigrid\.", "minigrid."),
    (r"^gym(nasium)?\.wrappers\.(time_limit|gray_scale_observation|resize_observation)\.", "gymnasium.wrappers."),
    (r"(?<=zoo_wrappers\.)DoneOnSuccessWrapper$", "TruncatedOnSuccessWrapper"),
    (r"^gym(nasium)?\.wrappers\.GrayScaleObservation$", "gymnasium.wrappers.GrayscaleObservation"),
)  # fmt: skip


def full_path(name: str) -> str:
    """Today's import path for a name as a config spells it."""
    for pattern, replacement in _MOVED:
        name = re.sub(pattern, replacement, name)
    module, dot, rest = name.partition(".")
    return _SHORT_MODULES[module] + dot + rest if dot and module in _SHORT_MODULES else _BARE_NAMES.get(name, name)


def import_class(name: str) -> Any:
    """The class, or the factory function, that `name` stands for."""
    path = full_path(name)
    if not re.search("[.:]", path):
        hint = did_you_mean(name, [*_BARE_NAMES, *(f"nn.{layer}" for layer in dir(import_object("torch.nn")))])
        raise InputError(f"unknown name {name!r}.{hint or ' Give a full import path.'}")
    try:
        found = import_object(path)
    except ImportPathError as error:
        if hint := _misspelt(path):
            raise InputError(f"unknown name {name!r}.{hint}") from None
        raise error
    if not callable(found):
        raise InputError(f"{name!r} is not a class")
    return found


def _misspelt(path: str) -> str:
    """A suggestion, where the module exists and only the last part of the path is wrong."""
    module, _, name = path.replace(":", ".").rpartition(".")
    with suppress(InputError):
        return did_you_mean(name, dir(import_object(module)))
    return ""


def resolve_names(value: Any, key: str = "") -> Any:
    """A copy of `value` with classes in place of their names. Under `*_class` and `*_fn`, text must name one."""
    if isinstance(value, dict):
        return {name: resolve_names(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(resolve_names(item, key) for item in value)
    if not isinstance(value, str):
        return value
    if key.endswith(("_class", "activation_fn")) or value.startswith("nn."):
        try:
            return import_class(value)
        except InputError as error:
            raise OptionError(key, str(error)) from error
    if value in _BARE_NAMES or ("." in value and value.partition(".")[0] in _SHORT_MODULES):
        with suppress(ImportPathError):  # it may be ordinary text, such as a file name
            return import_object(full_path(value))
    return value
