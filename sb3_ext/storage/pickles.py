"""Pickles and torch files from elsewhere, read without running anything in them.

A pickle is read in two steps. `describe` notes what it would have called, and with what, and imports nothing. `rebuild`
then makes the objects whose exact types are on the allow-lists below, and refuses any other.
"""

import io
import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Self, TypeGuard

import numpy as np
import torch
from gymnasium import spaces

from sb3_ext.errors import InputError
from sb3_ext.storage.files import check_unpacked_size
from sb3_ext.storage.imports import imports_through
from sb3_ext.storage.known import UntrustedError, model_class
from sb3_ext.storage.snapshots import State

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
_RENAMED = {"stable_baselines3.ppo.policies.PPOPolicy": f"{_SB3}.policies.ActorCriticPolicy"}


def loads(pickled: bytes, trust: bool = False) -> Any:
    """Unpickle within the allow-lists. With `trust`, a pickle that needs more goes to Python's own unpickler."""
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
    """Read a file as `loads` does, with its path in any error."""
    try:
        return loads(Path(path).read_bytes(), trust)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except InputError as error:
        raise error_in(path, error) from error


def error_in(place: object, error: InputError) -> InputError:
    """Make a copy of `error` that says where it arose, and that still asks for trust if the original did."""
    if isinstance(error, UntrustedError):
        return UntrustedError(f"{place}: {error.what}")
    return InputError(f"{place}: {error}")


# Describing


class Record:
    """A call that a pickle asked for. A name that it only mentions is the subclass itself."""

    path: ClassVar[str] = "the result of a call"
    args: tuple[Any, ...]
    state: Any
    items: list[Any]

    def __new__(cls, *args: object, **_: object) -> Self:
        record = super().__new__(cls)
        record.args, record.state, record.items = args, None, []
        if cls.path.endswith("._function_setstate") and isinstance(args[0], Record):
            args[0].state = args[1]  # cloudpickle fills a function in by a second call, whose result it drops
        return record

    def __call__(self, *args: object) -> "Record":
        return Record(self, *args)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def extend(self, items: Iterable[object]) -> None:
        self.items.extend(items)

    def __setitem__(self, key: object, value: object) -> None:
        self.items.append((key, value))


class _Describer(pickle.Unpickler):
    """An unpickler for which every name stands for a new subclass of `Record`."""

    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"path": f"{module}.{name}"})


def is_name(node: object) -> TypeGuard[type[Record]]:
    """Whether `node` is a class or a function that a pickle mentions and does not call."""
    return isinstance(node, type) and issubclass(node, Record)


def describe(pickled: bytes) -> Any:
    """Read a pickle's built-in values as they are, with a `Record` in the place of everything else."""
    try:
        _check_opcodes(pickled)
        return _Describer(io.BytesIO(pickled)).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"not a readable pickle ({error})") from error


def _check_opcodes(pickled: bytes) -> None:
    """Refuse what bypasses `find_class`, and sizes that would have the unpickler allocate more than the file holds."""
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and (argument or 0) > len(pickled)):
            raise ValueError(f"unexpected {opcode.name}")


# Arrays and tensors. NumPy's own unpickling believes the layout that it is told, so it is not used.


def _dtype_of(record: Record) -> np.dtype:
    dtype = np.dtype(str(record.args[0]))
    if dtype.kind not in "biufcSUO":
        raise InputError(f"arrays of type {dtype} are not supported")
    return dtype.newbyteorder(record.state[1])


def _array_from(
    contents: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C", axes: Sequence[int] | None = None
) -> np.ndarray:
    """The arguments are those of NumPy's pickles. With `axes`, the contents are those of a transposed array."""
    if dtype.kind == "O":
        return np.fromiter(contents, object).reshape(shape)
    writable = contents if isinstance(contents, bytearray) else bytearray(memoryview(contents))
    flat = np.frombuffer(writable, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _tensor_from(
    storage: torch.TypedStorage, offset: int, size: Sequence[int], stride: Sequence[int], *_: object
) -> torch.Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage).as_strided(size, stride, offset)


class _StoredDtype(Record):
    """Stands in for `numpy.dtype` inside a torch file."""


def _python_number(dtype: Record, contents: bytes) -> object:
    return _array_from(contents, _dtype_of(dtype), ()).item()


# A schedule that returns a NumPy number leaves it in the optimizer's state, where torch's safe reader would refuse it.
_NUMPY_NUMBERS: list[Any] = [
    (_StoredDtype, "numpy.dtype"),
    (_python_number, "numpy._core.multiarray.scalar"),
    (lambda *args: _python_number(*args), "numpy.core.multiarray.scalar"),  # torch keeps one path per callable
]


def read_tensors(contents: bytes) -> Any:
    """Read what `torch.save` wrote, if that is only tensors and plain data."""
    try:
        if contents.startswith(b"PK"):
            check_unpacked_size(zipfile.ZipFile(io.BytesIO(contents)))
        with torch.serialization.safe_globals(_NUMPY_NUMBERS), warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError("it holds something other than tensors") from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(f"not a readable tensor file ({str(error).partition('. ')[0]})") from error


# Spaces, from the stored attributes of Gymnasium's or of the retired gym's


def _box(state: State) -> spaces.Box:
    dtype = state["dtype"]
    return spaces.Box(np.asarray(state["low"], dtype), np.asarray(state["high"], dtype), dtype=dtype.type)


def _discrete(state: State) -> spaces.Discrete:
    space: Any = spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)))
    space.dtype = np.dtype(state.get("dtype", np.int64))  # not an argument before gymnasium 1.2.2
    return space


def _multi_discrete(state: State) -> spaces.MultiDiscrete:
    return spaces.MultiDiscrete(state["nvec"], dtype=state["dtype"].type, start=state.get("start"))


_SPACES_BY_NAME: dict[str, Callable[[State], spaces.Space]] = {
    "box.Box": _box,
    "discrete.Discrete": _discrete,
    "multi_discrete.MultiDiscrete": _multi_discrete,
    "multi_binary.MultiBinary": lambda state: spaces.MultiBinary(state["n"]),
    # Pairs, because a mapping would be sorted, and the order of the keys is the order of the network's inputs.
    "dict.Dict": lambda state: spaces.Dict(list(state["spaces"].items())),
    "tuple.Tuple": lambda state: spaces.Tuple(state["spaces"]),
}
_SPACES = {
    f"{package}.spaces.{name}": build for package in ("gym", "gymnasium") for name, build in _SPACES_BY_NAME.items()
}
_GENERATOR_KEYS = ("np_random", "_np_random")


# Rebuilding

_CALLS: dict[str, Callable[..., object]] = {
    "builtins.set": set,
    "sb3_ext.rules.schedules.SavedSchedule": lambda spec, *_: dict(spec),
    "builtins.frozenset": frozenset,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
    "numpy._core.numeric._frombuffer": _array_from,
    "numpy._core.multiarray.scalar": lambda dtype, contents: _array_from(contents, dtype, ())[()],
    "torch.device": torch.device,
    "torch.storage._load_from_bytes": read_tensors,
    "torch._utils._rebuild_tensor_v2": _tensor_from,
}


def rebuild(description: object) -> Any:
    """Make the objects that `describe` found. Raises `UntrustedError` at one that is not on the allow-lists."""
    try:
        with imports_through(model_class):  # a schedule's `type` may be an import path
            return _Rebuilder()(description)
    except InputError:
        raise
    except Exception as error:  # an allowed type, with contents that do not make one
        raise InputError(f"malformed data ({type(error).__name__}: {error})") from error


class _Rebuilder:
    """Walks a description, and makes each of its nodes once."""

    def __init__(self) -> None:
        # Shared parts stay shared, so a small file cannot expand. Holding the node keeps its id from being reused.
        self._done: dict[int, tuple[object, object]] = {}

    def __call__(self, node: object) -> Any:
        if id(node) not in self._done:
            self._done[id(node)] = (node, self._value(node))
        return self._done[id(node)][1]

    def _value(self, node: object) -> object:
        if isinstance(node, dict):
            return {self(key): self(value) for key, value in node.items()}
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(self, node))
        if is_name(node):
            return model_class(_RENAMED.get(node.path, node.path))
        return self._object(node) if isinstance(node, Record) else node

    def _object(self, record: Record) -> object:
        path = record.path.replace("numpy.core.", "numpy._core.").replace("__builtin__.", "builtins.")
        if path in _CALLS:
            return _CALLS[path](*self(record.args))
        if path in _ENUMS or path in _VALUES:
            return resolve_name(path)(*self(record.args))
        if path == f"{_SB3}.utils.LinearSchedule" and record.args:  # as our own schedules reduce to it
            return resolve_name(path)(*map(float, record.args))
        if path in _PLAIN_OBJECTS:
            return _with_state(resolve_name(path), self(record.state or {}))
        if path in _SPACES:
            return _SPACES[path](
                {key: self(value) for key, value in record.state.items() if key not in _GENERATOR_KEYS}
            )
        match path, record.args:
            case "numpy.dtype", _:
                return _dtype_of(record)
            case "numpy._core.multiarray._reconstruct", _:
                _, shape, dtype, fortran, contents = self(record.state)
                return _array_from(contents, dtype, shape, "F" if fortran else "C")
            case "collections.OrderedDict", _:
                return OrderedDict(self(record.items))
            case "collections.deque", args:
                return deque(self(record.items), *args[1:])
            case "builtins.getattr", (owner, str(name)) if is_name(owner) and owner.path in _ENUMS:  # Python 3.11.0-4
                return resolve_name(owner.path)[name]
        if path.startswith("cloudpickle.") or type(record) is Record:
            raise UntrustedError("it holds the code of a function or a class")
        raise UntrustedError(f"{path!r} is not a known data type")


def _with_state(cls: type, state: State) -> object:
    """Make an instance without its constructor, and give it stored attributes."""
    instance: Any = object.__new__(cls)
    state = {key: value for key, value in state.items() if not callable(getattr(cls, key, None))}  # no methods
    if hasattr(cls, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance
