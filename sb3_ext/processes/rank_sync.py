"""Keeping the ranks' models the same in all but their gradients: their start, their statistics and their end."""

import logging
import signal
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    EventCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.errors import WorkerError

if TYPE_CHECKING:
    from sb3_ext.processes.ranks import Ranks

logger = logging.getLogger("sb3_ext")

_COUNTERS = ("num_timesteps", "_num_timesteps_at_start", "_n_updates", "_current_progress_remaining")
# By name, so that subclasses count, and so do the classes of layers above this one and of W&B's own package.
_OF_THE_FIRST_RANK = {"EvalCallback", "CheckpointCallback", "Checkpointer", "ProgressBarCallback", "WandbCallback"}


class RankSync(CallbackList):
    """Runs the user's callbacks, and synchronises the ranks before and after each rollout.

    Within a rollout, the ranks step their envs at their own pace.
    """

    model: OnPolicyAlgorithm

    def __init__(self, model: OnPolicyAlgorithm, ranks: "Ranks", callback: MaybeCallback, progress_bar: bool) -> None:
        super().__init__(_callbacks_of_this_rank(ranks, callback, progress_bar))
        self.signals, self._ranks = _DeferredSignals(), ranks
        self._statistics = _read_statistics(model.get_vec_normalize_env())  # when the ranks last met
        self._steps_left, self._has_begun, self._has_warned = 0, False, False
        self._failure: WorkerError | None = None

    def _on_training_start(self) -> None:
        model, ranks = self.model, self._ranks
        ranks.require_same(
            {
                "n_envs": model.n_envs,
                "n_steps": model.n_steps,
                "the number of steps to reach": model._total_timesteps,
                "the number of weights": sum(weights.numel() for weights in model.policy.parameters()),
                "what is normalised": list(self._statistics),
            }
        )
        super()._on_training_start()  # the first rank may restore a checkpoint here
        self.signals.defer()
        own_steps = model.num_timesteps
        self._copy_first_model()
        self._merge_statistics()
        if model.num_timesteps != own_steps:
            self._start_new_episodes()
        self._has_begun = True

    def _copy_first_model(self) -> None:
        model, is_first = self.model, self._ranks.rank == 0
        state: Any = (model.get_parameters(), {name: getattr(model, name) for name in _COUNTERS}) if is_first else None
        parameters, counters = self._ranks.from_first(state)
        if not is_first:
            model.set_parameters(parameters)
            vars(model).update(counters)

    def _start_new_episodes(self) -> None:
        """Reseed and reset after a resume: only the first rank's envs were saved, and the others would repeat."""
        model = self.model
        entropy = [np.random.randint(2**31), model.num_timesteps]
        model.set_random_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]) // 2)
        model._last_obs = self.training_env.reset()  # type: ignore[assignment]

    def _merge_statistics(self) -> None:
        """Give all ranks one set of normalisation statistics, in which every observation counts once."""
        if not self._statistics:
            return
        normalizer = self.model.get_vec_normalize_env()
        (_, first), *others = self._ranks.gather((self._statistics, _read_statistics(normalizer)))
        for name, running in _running_statistics(normalizer).items():
            changes = [(before[name], after[name]) for before, after in others]
            running.mean, running.var, running.count = merged(first[name], changes)
        self._statistics = _read_statistics(normalizer)

    def _on_rollout_start(self) -> None:
        self._steps_left = self.model.n_steps
        received, checksums = zip(*self._ranks.gather((self.signals.received, _checksum(self.model))), strict=True)
        if len(set(checksums)) > 1:
            self._realign_weights()
        if number := next(filter(None, received), None):
            self._deliver(number)
        super()._on_rollout_start()
        if number:  # its handler lets training go on
            self.signals.defer()

    def _realign_weights(self) -> None:
        if self._ranks.rank == 0 and not self._has_warned:
            logger.warning("The ranks' weights differ, so all take rank 0's. Does a callback or a `train` change them?")
        self._has_warned = True
        self._copy_first_model()

    def _deliver(self, number: int) -> None:
        """Pass a deferred signal to its handler. A `Checkpointer` notes it, and saves when it is next called."""
        self.signals.restore()
        signal.raise_signal(number)
        self._ranks.grace.begin()

    def on_step(self) -> bool:
        self._ranks.watchdog.note_progress()
        self.model.num_timesteps += self.model.n_envs * (self._ranks.size - 1)
        self._steps_left -= 1
        goes_on = super().on_step()
        if goes_on and self._steps_left:
            return True
        try:
            self._merge_statistics()
            verdicts, steps = zip(*self._ranks.gather((bool(goes_on), self.model.num_timesteps)), strict=True)
        except WorkerError as failure:
            if not goes_on:
                raise
            self._failure = failure  # raised once this rollout is whole, and so can be checkpointed
            return True
        self.model.num_timesteps = steps[0]
        return all(verdicts)

    def _on_rollout_end(self) -> None:
        super()._on_rollout_end()
        if self._failure:
            raise self._failure

    def _on_training_end(self) -> None:
        self.signals.restore()
        if self.signals.received:
            self._deliver(self.signals.received)
        super()._on_training_end()

    def end_early(self) -> None:
        """Let the callbacks save this rank's model, which is sound, after another rank has failed."""
        self.signals.restore()
        if self._has_begun:
            with suppress(KeyboardInterrupt):  # torchrun's SIGTERM, as a Checkpointer raises it after saving
                super()._on_training_end()


def _checksum(model: OnPolicyAlgorithm) -> int:
    checksum = 0
    for weights in model.policy.parameters():
        checksum = zlib.crc32(weights.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _callbacks_of_this_rank(ranks: "Ranks", given: MaybeCallback, progress_bar: bool) -> list[BaseCallback]:
    """Those that evaluate, save or display run on the first rank alone. Any other may steer an env, so all run it."""
    listed = [] if given is None else given if isinstance(given, list) else [given]
    callbacks = [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in listed]
    if progress_bar:
        callbacks.append(_JointProgressBar(ranks.size))
    return callbacks if ranks.rank == 0 else [kept for each in callbacks for kept in _for_other_ranks(each)]


def _for_other_ranks(callback: BaseCallback) -> list[BaseCallback]:
    is_for_the_first = any(base.__name__ in _OF_THE_FIRST_RANK for base in type(callback).__mro__)
    if isinstance(callback, CallbackList) and (is_for_the_first or type(callback) is CallbackList):
        return [kept for each in callback.callbacks for kept in _for_other_ranks(each)]
    if isinstance(callback, EventCallback) and callback.callback and not is_for_the_first:
        callback.callback = CallbackList(_for_other_ranks(callback.callback))
        callback.callback.parent = callback
    return [] if is_for_the_first else [callback]


class _JointProgressBar(ProgressBarCallback):
    """Counts the steps of all ranks."""

    def __init__(self, n_ranks: int) -> None:
        super().__init__()
        self._n_ranks = n_ranks

    def _on_step(self) -> bool:
        self.pbar.update(self.training_env.num_envs * self._n_ranks)
        return True


class _DeferredSignals:
    """Keeps SIGINT and SIGTERM from their handlers until the ranks can act on them together.

    A repeat changes nothing, since a scheduler that signals every process of a job reaches each rank twice.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def defer(self) -> None:
        self.received = None
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._handlers = {}

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number


class Moments(NamedTuple):
    """The mean and the variance of some samples, and their number."""

    mean: np.ndarray
    var: np.ndarray
    n_samples: float


def merged(first: Moments, changes: Sequence[tuple[Moments, Moments]]) -> Moments:
    """Add to `first` the samples that took each other rank from its moments before to its moments after."""
    signed = [
        (sign, moments)
        for before, after in changes
        if after.n_samples != before.n_samples
        for sign, moments in ((-1, before), (1, after))
    ]
    if not signed:
        return first
    # Sums of powers add and subtract. Taken about a mean, they lose no digits to a large offset.
    n_samples, total, squares = first.n_samples, np.zeros_like(first.mean), first.n_samples * first.var
    for sign, moments in signed:
        weight, offset = sign * moments.n_samples, moments.mean - first.mean
        n_samples += weight
        total = total + weight * offset
        squares = squares + weight * (moments.var + offset**2)
    shift = total / n_samples
    return Moments(first.mean + shift, np.maximum(squares / n_samples - shift**2, 0), n_samples)


def _read_statistics(normalizer: VecNormalize | None) -> Mapping[str, Moments]:
    running = _running_statistics(normalizer)
    return {name: Moments(np.copy(part.mean), np.copy(part.var), part.count) for name, part in running.items()}


def _running_statistics(normalizer: VecNormalize | None) -> dict[str, RunningMeanStd]:
    if normalizer is None:
        return {}
    observations = vars(normalizer).get("obs_rms", {})
    by_key = observations if isinstance(observations, dict) else {"": observations}
    return {"returns": normalizer.ret_rms} | {f"observations {key}".strip(): part for key, part in by_key.items()}
