"""Pickles from elsewhere: first described, then rebuilt from an allow-list of exact data types."""

import pickle
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from sb3_ext.errors import InputError
from sb3_ext.storage.arrays import array_from, dtype_of, read_tensors, tensor_from
from sb3_ext.storage.descriptions import Record, describe, is_name
from sb3_ext.storage.imports import imports_through
from sb3_ext.storage.known import UntrustedError, model_class
from sb3_ext.storage.spaces import GENERATOR_KEYS, SPACES

_SB3 = "stable_baselines3.common"
_ENUMS = {
    f"{_SB3}.type_aliases.TrainFrequencyUnit",
    "stable_baselines3.her.goal_selection_strategy.GoalSelectionStrategy",
}
# Made by their constructor, which only checks and keeps its arguments.
_VALUES = {
    f"{_SB3}.type_aliases.TrainFreq",
    "sb3_contrib.common.recurrent.type_aliases.RNNStates",
    "sb3_ext.rules.schedules.ProgressSchedule",
}
# Made without their constructor, then given their stored attributes.
_PLAIN_OBJECTS = {
    *(f"{_SB3}.noise.{kind}ActionNoise" for kind in ("Normal", "OrnsteinUhlenbeck", "Vectorized")),
    *(f"{_SB3}.utils.{kind}Schedule" for kind in ("Float", "Linear", "Constant")),
    *(f"{_SB3}.buffers.{kind}ReplayBuffer" for kind in ("", "Dict", "NStep")),
    "stable_baselines3.her.her_replay_buffer.HerReplayBuffer",
    f"{_SB3}.running_mean_std.RunningMeanStd",
    f"{_SB3}.vec_env.vec_normalize.VecNormalize",
    *(f"sb3_ext.envs.task_normalize.Task{kind}" for kind in ("Normalize", "Moments")),
    "sb3_ext.replay.buffer.ReplayBuffer",
    *(f"sb3_ext.replay.storage.{kind}Storage" for kind in ("Pair", "Overlapping", "Keyed")),
    *(f"sb3_ext.replay.frames.Frame{kind}" for kind in ("Storage", "Pool")),
    *(f"sb3_ext.replay.samplers.{kind}Sampler" for kind in ("", "Prioritized")),
    *(f"sb3_ext.rules.schedules.{kind}" for kind in ("Constant", "Linear", "Cosine", "Exponential", "StepDecay")),
    *(f"sb3_ext.rules.schedules.{kind}" for kind in ("Periodic", "Piecewise")),
}
_CALLS: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "sb3_ext.rules.schedules.SavedSchedule": lambda spec, *_: dict(spec),
    "builtins.frozenset": frozenset,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
    "numpy._core.numeric._frombuffer": array_from,
    "numpy._core.multiarray.scalar": lambda dtype, contents: array_from(contents, dtype, ())[()],
    "torch.device": torch.device,
    "torch.storage._load_from_bytes": read_tensors,
    "torch._utils._rebuild_tensor_v2": tensor_from,
}
_RENAMED = {"stable_baselines3.ppo.policies.PPOPolicy": f"{_SB3}.policies.ActorCriticPolicy"}


def loads(pickled: bytes, trust: bool = False) -> Any:
    """With `trust`, a pickle that needs more than the allow-list goes to Python's own unpickler."""
    try:
        return rebuild(describe(pickled))
    except UntrustedError:
        if not trust:
            raise
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise InputError(f"cannot be unpickled here ({type(error).__name__}: {error})") from error


def read_pickle(path: str | Path, trust: bool = False) -> Any:
    try:
        return loads(Path(path).read_bytes(), trust)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except InputError as error:
        raise error_in(path, error) from error


def error_in(place: object, error: InputError) -> InputError:
    """`error`, saying where it arose."""
    if isinstance(error, UntrustedError):
        return UntrustedError(f"{place}: {error.what}")
    return InputError(f"{place}: {error}")


def rebuild(description: Any) -> Any:
    try:
        with imports_through(model_class):  # a schedule's `type` may be an import path
            return _Rebuilder()(description)
    except InputError:
        raise
    except Exception as error:  # an allowed type, with contents that do not make one
        raise InputError(f"malformed data ({type(error).__name__}: {error})") from error


class _Rebuilder:
    def __init__(self) -> None:
        # Shared parts stay shared, so a small file cannot expand. Holding the node keeps its id from being reused.
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, node: Any) -> Any:
        if id(node) not in self._done:
            self._done[id(node)] = (node, self._value(node))
        return self._done[id(node)][1]

    def _value(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {self(key): self(value) for key, value in node.items()}
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(self, node))
        if is_name(node):
            return model_class(_RENAMED.get(node.path, node.path))
        return self._object(node) if isinstance(node, Record) else node

    def _object(self, record: Record) -> Any:
        path = record.path.replace("numpy.core.", "numpy._core.").replace("__builtin__.", "builtins.")
        if path in _CALLS:
            return _CALLS[path](*self(record.args))
        if path in _ENUMS or path in _VALUES:
            return resolve_name(path)(*self(record.args))
        if path == f"{_SB3}.utils.LinearSchedule" and record.args:  # as our own schedules reduce to it
            return resolve_name(path)(*map(float, record.args))
        if path in _PLAIN_OBJECTS:
            return _with_state(resolve_name(path), self(record.state or {}))
        if path in SPACES:
            return SPACES[path]({key: self(value) for key, value in record.state.items() if key not in GENERATOR_KEYS})
        match path, record.args:
            case "numpy.dtype", _:
                return dtype_of(record)
            case "numpy._core.multiarray._reconstruct", _:
                _, shape, dtype, fortran, contents = self(record.state)
                return array_from(contents, dtype, shape, "F" if fortran else "C")
            case "collections.OrderedDict", _:
                return OrderedDict(self(record.items))
            case "collections.deque", args:
                return deque(self(record.items), *args[1:])
            case "builtins.getattr", (owner, str(name)) if is_name(owner) and owner.path in _ENUMS:  # Python 3.11.0-4
                return resolve_name(owner.path)[name]
        if path.startswith("cloudpickle.") or type(record) is Record:
            raise UntrustedError("it holds the code of a function or a class")
        raise UntrustedError(f"{path!r} is not a known data type")


def _with_state(cls: type, state: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    state = {key: value for key, value in state.items() if not callable(getattr(cls, key, None))}  # no methods
    if hasattr(cls, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance
