"""Calling callbacks only on the steps where they have something to do."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, cast, runtime_checkable

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.envs.observations import Info
from sb3_ext.envs.probing import runs_users_code
from sb3_ext.learners.base import Checks


@runtime_checkable
class Scheduled(Protocol):
    """A callback of ours that says when it is next due. It changes nothing that a learner is built on."""

    def next_due(self) -> float:
        """The number of env steps at which `on_step` must next be called."""

    def next_rollout_due(self) -> float:
        """The same for the hooks around a rollout. They are called several times a second in any case."""


class Observer(Protocol):
    """A scheduled callback that reads every step, and needs no more of it than this."""

    def observe(self, new_obs: VecEnvObs, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[Info]) -> None:
        """Stand in for `on_step`."""


class CallbackSchedule:
    """Stands between a collector's loop and the callback of one `learn`. A user's own callback is due on every step."""

    def __init__(self, callback: BaseCallback, checks: Checks) -> None:
        self.callback, self.due = callback, 0.0
        self.others_due = 0.0  # as `due`, for a loop that gives the `observers` each step before it
        self._scheduled = None if checks.each_step else _scheduled_in(callback)
        self.observers = [cast(Observer, each).observe for each in self._scheduled or () if hasattr(each, "observe")]
        self._others = [each for each in self._scheduled or () if not hasattr(each, "observe")]

    def quiet_until(self) -> float:
        """The step count below which no hook need be called, so long as the `observers` are given each step."""
        if self._scheduled is None:
            return 0
        steps = [each.next_due() for each in self._others] + [each.next_rollout_due() for each in self._scheduled]
        return min(steps, default=math.inf)

    def on_step(self, locals_: Mapping[str, object], model: object) -> bool:
        """Call it once the model has made `due` steps. `locals_` has the names of SB3's loop. False stops training."""
        self.callback.update_locals({**locals_, "self": model})
        goes_on = self.callback.on_step()
        if self._scheduled is not None:
            self.due = min((callback.next_due() for callback in self._scheduled), default=math.inf)
            self.others_due = min((callback.next_due() for callback in self._others), default=math.inf)
        return goes_on


def needed_checks(model: BaseAlgorithm, callback: BaseCallback) -> Checks:
    """Where a user's code may run during this `learn`, and so change the model."""
    each_step = not _is_ours(model) or _scheduled_in(callback) is None
    has_callbacks = any(_leaves(callback))  # a checkpoint, once restored, has replaced the optimizer's state
    return Checks(each_step, each_update=each_step or has_callbacks or model.env is None or runs_users_code(model.env))


def _scheduled_in(callback: BaseCallback) -> list[Scheduled] | None:
    """All the callbacks in `callback`, or None unless each of them is ours and says when it is due."""
    leaves = list(_leaves(callback))
    are_scheduled = all(_is_ours(leaf) and isinstance(leaf, Scheduled) for leaf in leaves)
    return cast(list[Scheduled], leaves) if are_scheduled else None


def _leaves(callback: BaseCallback) -> Iterator[BaseCallback]:
    is_sb3s_own = type(callback) in (CallbackList, ConvertCallback) and not _is_patched(callback)
    if not is_sb3s_own or (isinstance(callback, ConvertCallback) and callback.callback is not None):
        yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _leaves(child)


def _is_ours(holder: object) -> bool:
    return type(holder).__module__.startswith("sb3_ext.") and not _is_patched(holder)


def _is_patched(holder: object) -> bool:
    return any(callable(getattr(type(holder), name, None)) for name in vars(holder))
