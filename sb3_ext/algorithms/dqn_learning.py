"""How the DQN family learns: the loop of updates, and the target networks."""

import math
from collections.abc import Iterable
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from torch import Tensor, nn

from sb3_ext.algorithms.dqn_diagnostics import Stopwatch
from sb3_ext.algorithms.engine_choice import EngineChoice
from sb3_ext.algorithms.off_policy import OffPolicyExtension
from sb3_ext.algorithms.options import DQNOptions
from sb3_ext.algorithms.target_networks import TargetNetworks
from sb3_ext.engine.optimizing import non_finite
from sb3_ext.engine.q_engine import QEngine, QObjective, UpdateDetails
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.networks.q_network import QNetwork
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.distributions import Scalar
from sb3_ext.rules.target_updates import TargetUpdater


class DQNLearning(OffPolicyExtension, EngineChoice):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("batch_norm_stats", "batch_norm_stats_target")

    q_net: Any
    q_net_target: Any
    batch_norm_stats: list[Tensor]
    batch_norm_stats_target: list[Tensor]
    target_update_interval: int
    double: bool
    max_grad_norm: float
    max_grad_value: float | None
    updates_per_batch: int
    _n_calls: int
    _options: DQNOptions
    _actions: ActionLayout
    _stopwatch: Stopwatch
    _updates_seen: int | None = None  # by the target rules; counted only where `train` is the user's own

    def _setup_targets(self) -> None:
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])
        update, updaters = self._options.target_update, {}
        if update is not None:
            heads = self.q_net.weights_by_head() if isinstance(self.q_net, QNetwork) else {}
            updaters["q_net"] = TargetUpdater(update, self.q_net, self.q_net_target, self._clocks, heads)
        self.target_networks = TargetNetworks(updaters)
        if self.evaluation_tau is not None:
            self.target_networks.average_for_evaluation(self.q_net, self.evaluation_tau, self._clocks)

    def _all_targets(self) -> list[nn.Module]:
        updater = self.target_networks.updaters.get("q_net")
        return [self.q_net_target, *(updater.older if updater else [])]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._updates_seen = self._n_updates if self._overridden("train") else None
        return super()._setup_learn(*args, **kwargs)

    def _targets_after_env_step(self) -> None:
        if self._updates_seen is not None:  # a `train` written for SB3 leaves the target to `_on_step`
            self.target_networks.advance("gradient_steps", self._n_updates - self._updates_seen)
            self._updates_seen = self._n_updates
        if self.target_update is not None:
            self.target_networks.advance("env_steps", self.n_envs)
        elif self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:  # SB3's own rule
            polyak_update(self.q_net.parameters(), self.q_net_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._learn_from(map(self._draw, [batch_size] * gradient_steps))

    def _learn_from(self, batches: Iterable[Batch]) -> None:
        engine, stopwatch = self._training_engine(), self._stopwatch
        if engine.needs_modes:
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        objective = QObjective(self.double, self._options.loss_function, self.max_grad_norm, self.max_grad_value)
        total: Any = 0.0
        updates_before, start = self._n_updates, perf_counter()
        for batch in batches:
            drawn = perf_counter()
            stopwatch.sampling += drawn - start
            total = total + self._learn_from_batch(engine, batch, objective)
            start = perf_counter()
            stopwatch.optimizing += start - drawn
        loss = float(total) / max(self._n_updates - updates_before, 1)  # on a GPU, the one wait for the device
        if not math.isfinite(loss):
            raise non_finite("the loss", loss)
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._logger.record("train/loss", loss)

    def _update_learning_rate(self, optimizers: Any) -> None:
        """As SB3's, in a third of the time."""
        rate = self.lr_schedule(self._current_progress_remaining)
        self._logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups:
                group["lr"] = rate

    def _learn_from_batch(self, engine: QEngine, batch: Batch, objective: QObjective) -> Any:
        """Returns the sum of the losses."""
        if (indices := self._actions.to_indices(batch.actions)) is not batch.actions:
            batch = batch._replace(actions=indices)
        updater, total = self.target_networks.updaters.get("q_net"), 0.0
        for _ in range(self.updates_per_batch):
            if isinstance(self.learning_rate, dict):
                self._update_learning_rate(self.policy.optimizer)  # its clock may be gradient steps
            total = total + engine.update(batch, updater.networks() if updater else [self.q_net_target], objective)  # type: ignore[assignment]
            self._n_updates += 1
            self.target_networks.advance("gradient_steps")
            if self._updates_seen is not None:
                self._updates_seen += 1
        self._prioritize(engine, batch)
        return total

    def _prioritize(self, engine: QEngine, batch: Batch) -> None:
        if self._wants_errors(batch) and (details := engine.details()):
            self._update_priorities(batch, self._errors_of(details))

    def _errors_of(self, details: UpdateDetails) -> np.ndarray:
        is_scalar = isinstance(self._options.architecture.distribution, Scalar)
        return (details.td_errors if is_scalar else details.losses).mean(axis=1)
