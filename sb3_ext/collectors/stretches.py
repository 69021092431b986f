"""Stretches of training in which no callback is due, and no hook is the user's.

On a small network the interpreter is most of the cost of a step. So a stretch runs rollouts and updates in one loop,
and brings the model's counters, schedules and log up to date only where they change a result or can be seen.
"""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Protocol, cast

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import TrainFreq

from sb3_ext.collectors.base import Collector, OffPolicyModel, QModel
from sb3_ext.collectors.callbacks import CallbackSchedule
from sb3_ext.collectors.compiled import CompiledStep
from sb3_ext.envs.probing import runs_users_code
from sb3_ext.envs.stepping import EnvStep
from sb3_ext.learners.fused_q import CompiledSampling
from sb3_ext.rules.overrides import is_replaced

LONGEST_STRETCH = 0.05  # seconds, after which callbacks can look at the clock and at signals
_SKIPPED_HOOKS = ("_on_step", "_update_current_progress_remaining", "_update_learning_rate")


class Timings(Protocol):
    sampling_seconds: float
    optimizing_seconds: float


class StretchingModel(QModel, Protocol):
    """What a stretch needs of a model besides: SB3's loop in `learn`, and what it may leave out."""

    n_envs: int
    batch_size: int
    gradient_steps: int
    learning_starts: int
    _n_updates: int

    @property
    def logger(self) -> Logger: ...

    @property
    def _diagnostics(self) -> Timings: ...

    def train(self, gradient_steps: int, batch_size: int) -> None: ...

    def _idle_steps(self) -> float:
        """For how many of the next steps `_on_step` will change nothing but counters."""

    def _count_steps(self, count: int) -> None:
        """Stand in for that many of those calls."""

    def _trains_steadily(self) -> bool:
        """Whether every update has the settings of the last, and changes nothing but the network and its counter."""

    def _record_training(self, loss: float) -> None:
        """Log what `train` logs."""


class Stretches:
    """Runs the stretches of one call of `learn`. Each follows an ordinary rollout and its updates."""

    def __init__(self, collector: Collector, schedule: CallbackSchedule, step_envs: EnvStep) -> None:
        self._collector, self._schedule, self._step_envs = collector, schedule, step_envs
        self._model = model = cast(StretchingModel, collector.model)
        self._has_users_env = model.env is None or runs_users_code(model.env)
        self._ended_at = 0  # the step count that the model's hooks have last seen
        self._unlogged_loss: float | None = None

    @staticmethod
    def suit(model: OffPolicyModel) -> bool:
        logger = cast(StretchingModel, model).logger
        has_stock_logger = type(logger) is Logger and not is_replaced(logger, "record")
        return has_stock_logger and not any(is_replaced(model, hook) for hook in _SKIPPED_HOOKS)

    def run(self, compiled_step: Callable[[], CompiledStep | None], log_interval: int | None) -> None:
        """Collect and train until something is due, and leave at least one rollout for SB3's loop."""
        model, learners = self._model, self._collector.learners
        rollout = cast(TrainFreq, model.train_freq).frequency * model.n_envs
        last_start = min(model._total_timesteps, self._schedule.quiet_until()) - rollout
        if not model.learning_starts < model.num_timesteps < last_start:
            return
        if (step := compiled_step()) is None:
            return
        checks, self._ended_at = learners.checks, model.num_timesteps
        checked_each_update, checks.each_update = checks.each_update, self._has_users_env
        try:
            self._run(step, compiled_step, last_start, log_interval)
        finally:
            checks.each_update = checked_each_update
            self._catch_up()

    def _run(
        self,
        step: CompiledStep,
        compiled_step: Callable[[], CompiledStep | None],
        last_start: float,
        log_interval: int | None,
    ) -> None:
        model, act, store, step_envs = self._model, step.act, step.store, self._step_envs
        n_envs, train_freq, observers = model.n_envs, cast(TrainFreq, model.train_freq), self._schedule.observers
        steps, deadline = range(train_freq.frequency), perf_counter() + LONGEST_STRETCH
        is_steady = not self._has_users_env and model._trains_steadily() and not step.learner.online_noise
        sampling = step.learner.last_sampling(step.replay) if is_steady else None
        idle_until = self._idle_until()

        while model.num_timesteps < last_start and perf_counter() < deadline:
            for _ in steps:
                actions = act()
                new_obs, rewards, dones, infos = step_envs(actions)
                model.num_timesteps += n_envs
                for observe in observers:
                    observe(new_obs, rewards, dones, infos)
                has_ended = store(new_obs, actions, rewards, dones, infos)
                if has_ended or model.num_timesteps > idle_until:
                    self._catch_up(dones if has_ended else (), log_interval)
                    idle_until = self._idle_until()

            n_updates = model.gradient_steps if model.gradient_steps >= 0 else len(steps) * n_envs
            if n_updates and sampling:
                self._train_as_before(step, sampling, n_updates)
            elif n_updates:
                self._catch_up()
                model.train(gradient_steps=n_updates, batch_size=model.batch_size)
            if self._has_users_env:  # which may have changed anything
                if compiled_step() is not step or model.train_freq is not train_freq:
                    return
                idle_until = self._idle_until()

    def _train_as_before(self, step: CompiledStep, sampling: CompiledSampling, n_updates: int) -> None:
        model, total = self._model, 0.0
        timings, start = model._diagnostics, perf_counter()
        for _ in range(n_updates):
            sampling.draw()
            timings.sampling_seconds += (drawn := perf_counter()) - start
            total += step.learner.update_as_before(sampling.batch)
            model._n_updates += 1
            timings.optimizing_seconds += (start := perf_counter()) - drawn
        self._unlogged_loss = total / n_updates

    def _idle_until(self) -> float:
        return self._ended_at + self._model._idle_steps() * self._model.n_envs

    def _catch_up(self, dones: Sequence[object] | np.ndarray = (), log_interval: int | None = None) -> None:
        """Leave the model as it would be after every step and update so far. `dones` are those of the newest step."""
        model = self._model
        if self._unlogged_loss is not None:
            model._record_training(self._unlogged_loss)
            self._unlogged_loss = None
        n_steps, self._ended_at = (model.num_timesteps - self._ended_at) // model.n_envs, model.num_timesteps
        if n_steps > 1:
            model._count_steps(n_steps - 1)
        if n_steps:
            self._collector.end_step(dones, log_interval)
