"""The changing state of live objects as plain data, and back into objects that were built the same way.

Our classes name their state in `state_dict` and take it back in `load_state_dict`, and so may anyone's. Any other
object is read by reflection: its plain attributes are taken, and those of the parts that it holds, such as generators,
running statistics, noise and callbacks. Reflection never touches a private attribute of ours, so renaming one cannot
change what a checkpoint means.

Nothing is constructed on the way back, so stored state cannot choose what runs.
"""

import dis
import inspect
import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol, TypeGuard

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd as GymRunningMeanStd
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import StackedObservations, VecEnv

from sb3_ext.errors import InputError
from sb3_ext.storage.snapshots import State, is_plain

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_PARTS = (*GENERATORS, RunningMeanStd, GymRunningMeanStd, ActionNoise, StackedObservations, BaseCallback)
_SAVED_SEPARATELY = (gymnasium.Env, VecEnv, BaseAlgorithm)
_CALLBACK_CONTEXT = ("locals", "globals", "parent")


class Stateful(Protocol):
    """An object that names its own state."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class PartialState:
    """Marks a class whose `state_dict` has only its private state.

    Its public options, and the attributes of its base classes and of a user's subclass, are saved by reflection.
    """


class MissingFieldError(InputError):
    """Saved state lacks a field that its part needs."""

    def __init__(self, part: str, field: object) -> None:
        super().__init__(part, field)

    def __str__(self) -> str:
        return "the saved state of {} lacks the field {!r}".format(*self.args)


def has_own_state(holder: object) -> TypeGuard[Stateful]:
    return hasattr(type(holder), "state_dict") and hasattr(type(holder), "load_state_dict")


def load_state(part: Stateful, state: State) -> None:
    """Call `part.load_state_dict`, and report a missing field by its name and its part's."""
    try:
        part.load_state_dict(state)
    except KeyError as error:
        raise MissingFieldError(type(part).__name__, next(iter(error.args), None)) from error


def require_fields(part: str, expected: Mapping[str, object], saved: State) -> None:
    """Check that `saved` has every key of `expected`, at every depth."""
    for name, value in expected.items():
        if name not in saved:
            raise MissingFieldError(part, name)
        if isinstance(value, Mapping):
            require_fields(f"{part}.{name}", value, saved[name])


def capture(holder: object, skip: Collection[str] = (), within: tuple[int, ...] = ()) -> State:
    """Take the state of any object. The result shares its arrays with `holder`: write it before training goes on."""
    if isinstance(holder, GENERATORS):
        return {"state": generator_state(holder)}
    if not has_own_state(holder) or _is_our_model(holder):  # its `state_dict` is only what SB3's lacks
        return capture_attributes(holder, skip, within)
    attributes = capture_attributes(holder, skip, within) if isinstance(holder, PartialState) else {}
    return attributes | {"state": holder.state_dict()}


def restore(holder: object, saved: State) -> None:
    """Put back what `capture` took."""
    if isinstance(holder, GENERATORS):
        set_generator_state(holder, saved["state"])
    elif _is_our_model(holder):
        restore_attributes(holder, saved)
    elif has_own_state(holder) and ("state" in saved or _is_ours(holder.load_state_dict)):
        if isinstance(holder, PartialState) and "values" in saved:
            restore_attributes(holder, saved)
        load_state(holder, saved.get("state", {}))
    else:  # also for a user's class that has gained the two methods since it was saved
        restore_attributes(holder, saved)


def _is_our_model(holder: object) -> bool:
    return isinstance(holder, BaseAlgorithm) and has_own_state(holder) and _is_ours(holder.state_dict)


# Reflection


def capture_attributes(holder: object, skip: Collection[str] = (), within: tuple[int, ...] = ()) -> State:
    """Take `holder`'s plain attributes as `values`, and the state of its `parts`. `within` are its holders' ids."""
    within, skip = (*within, id(holder)), {*skip, *our_private_attributes(holder)}
    members = {name: member for name, member in _members(holder).items() if name not in skip}
    values = {name: member for name, member in members.items() if is_plain(member)}
    others = {name: member for name, member in members.items() if name not in values and id(member) not in within}
    return {"values": values, "parts": {name: capture(m, (), within) for name, m in others.items() if _is_part(m)}}


def restore_attributes(holder: object, saved: State, skip: Collection[str] = ()) -> None:
    """Put back what `capture_attributes` took."""
    members, skip = _members(holder), {*skip, *our_private_attributes(holder)}
    for name, value in saved["values"].items():
        if name not in skip:
            _assign(holder, name, members.get(name), value)
    for name, part in saved["parts"].items():
        if name not in skip and _is_part(members.get(name)):
            restore(members[name], part)


def our_private_attributes(holder: object) -> frozenset[str]:
    """Name the private attributes that our classes give `holder`, less those of the classes that they extend."""
    cls: type = type(holder)
    return _our_private_attributes(cls)


@cache
def _our_private_attributes(cls: type) -> frozenset[str]:
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    extended = {base for own in ours for base in own.__mro__ if not _is_ours(base)}
    names = set().union(*map(_assigned_by, ours)).difference(*map(_assigned_by, extended))
    return frozenset(name for name in names if name.startswith("_"))


def _is_ours(code: object) -> bool:
    return code.__module__.startswith("sb3_ext.")


@cache
def _assigned_by(cls: type) -> set[str]:
    """The attributes that a class declares or that its methods assign, much as in 3.13's `__static_attributes__`."""
    methods = [inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member)]
    assigned = {op.argval for method in methods for op in dis.get_instructions(method) if op.opname == "STORE_ATTR"}
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def _members(holder: object) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    context = _CALLBACK_CONTEXT if isinstance(holder, BaseCallback) else ()
    return {name: member for name, member in vars(holder).items() if name not in context}


def _is_part(member: object) -> bool:
    items = _members(member).values() if isinstance(member, dict | list | tuple) else [member]
    return any(isinstance(it, _PARTS) or (has_own_state(it) and not isinstance(it, _SAVED_SEPARATELY)) for it in items)


def _assign(holder: object, name: Any, current: object, value: Any) -> None:
    if isinstance(current, torch.Tensor) and current.is_leaf and current.requires_grad:  # an optimizer holds it
        current.data.copy_(value)
    elif isinstance(current, dict) and isinstance(value, dict):  # keeps a defaultdict's factory
        current.clear()
        current.update(value)
    elif isinstance(holder, dict | list):
        holder[name] = value
    elif not isinstance(holder, tuple):
        vars(holder)[name] = type(current)(*value) if hasattr(current, "_fields") and value else value


# Random generators


def generator_state(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def global_random_state() -> State:
    """Take the state of Python's, NumPy's and torch's global generators, as plain data."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def set_global_random_state(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if state.get("mps") is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextmanager
def separate_randomness(seed: int | None) -> Iterator[None]:
    """Undo what the block draws from the global generators. With a `seed`, it starts from that."""
    before = global_random_state()
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
    try:
        yield
    finally:
        set_global_random_state(before)
