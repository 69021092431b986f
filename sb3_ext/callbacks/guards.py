"""Callbacks that watch for training that has gone wrong: a divergence, or a step size that has run down to zero."""

import logging
import math
import traceback
from collections.abc import Mapping
from copy import deepcopy
from time import monotonic

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from torch.distributions import Distribution

from sb3_ext.callbacks.periodic import StatelessCallback
from sb3_ext.errors import NonFiniteError
from sb3_ext.rules.schedules import Clocks, Schedule, ScheduleSpec, parse_schedule
from sb3_ext.storage.snapshots import State

logger = logging.getLogger("sb3_ext")
_COPY_EVERY_SECONDS = 5.0
_OWN_RATES = ("actor_learning_rate", "critic_learning_rate")
_STEP_SIZES = ("learning_rate", *_OWN_RATES, "clip_range", "clip_range_vf", "delta_std")
_NEGLIGIBLE = 1e-6  # of the schedule's peak


class DivergenceGuard(StatelessCallback):
    """Refuses an optimizer step whose gradient is not finite, and keeps a recent copy of the weights in case."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._good: State | None = None
        self._copy_due = 0.0
        self._has_updated = False

    @property
    def has_seen_a_rollout(self) -> bool:
        return self._good is not None

    def _on_training_start(self) -> None:
        if hasattr(self.model, "active_engine") and self.model.device.type == "cpu":
            return  # ours check each loss themselves
        for name in self.model._get_torch_save_params()[0]:
            if isinstance(optimizer := recursive_getattr(self.model, name), torch.optim.Optimizer):
                self._hooks.append(optimizer.register_step_pre_hook(lambda o, *_, n=name: self._check_gradient(o, n)))

    def _check_gradient(self, optimizer: torch.optim.Optimizer, name: str) -> None:
        self._has_updated = True
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not math.isfinite(torch.nn.utils.get_total_norm(gradients, foreach=True)):
            raise NonFiniteError(f"the loss minimised by {name} has a non-finite gradient")

    def on_rollout_start(self) -> None:
        if self._has_updated:
            self._check_logged_losses()
        if monotonic() >= self._copy_due:
            self._check_weights()
            self._good = deepcopy(self.model.get_parameters())
            self._copy_due = monotonic() + _COPY_EVERY_SECONDS

    def _check_logged_losses(self) -> None:
        """Huber's loss, for one, can be infinite and still have a finite gradient."""
        self._has_updated = False
        for key, value in self.logger.name_to_value.items():
            if key.startswith("train/") and key.endswith("loss") and not math.isfinite(value):
                raise NonFiniteError(f"the loss {key} is {value}")

    def _check_weights(self) -> None:
        if name := non_finite_weights(self.model):
            raise NonFiniteError(f"an update made the weights {name} non-finite")

    def _on_training_end(self) -> None:
        self._check_logged_losses()
        self._check_weights()
        self._remove_hooks()

    def diagnose(self, error: Exception) -> NonFiniteError | None:
        """Say what `error` comes down to, if it is a divergence. The model is then left with its last good weights."""
        self._remove_hooks()
        name = self._good and non_finite_weights(self.model)
        if name and self._good:
            self.model.set_parameters(self._good)
            return NonFiniteError(f"an update made the weights {name} non-finite")
        if isinstance(error, NonFiniteError):
            return error
        if isinstance(error, ValueError) and _is_from_an_invalid_distribution(error):
            return NonFiniteError("the policy's output is not finite")
        return None

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def non_finite_weights(model: BaseAlgorithm) -> str | None:
    """Name the first of the policy's weights that is not finite, if there is one."""
    return next((name for name, weights in model.policy.named_parameters() if not weights.isfinite().all()), None)


def _is_from_an_invalid_distribution(error: ValueError) -> bool:
    """Whether torch has refused a distribution's parameters, or a sample that is not finite."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is Distribution.__init__.__code__:
            return True
        if frame.f_globals.get("__name__") == Distribution.__module__:
            return any(torch.is_tensor(local) and not local.isfinite().all() for local in frame.f_locals.values())
    return False


class SpentScheduleWarning(StatelessCallback):
    """Warns when a run is extended past the point where a schedule has reached zero.

    It looks at the first rollout, by when a checkpoint has given the model its clocks back.

    :param options: the algorithm's arguments, as the config has them
    :param horizon: the first budget, over which schedules run
    :param advice: what to do instead
    """

    def __init__(self, options: Mapping[str, ScheduleSpec | None], horizon: int, advice: str) -> None:
        super().__init__()
        self._specs = {key: spec for key in _STEP_SIZES if (spec := options.get(key)) is not None}
        if self._specs.keys() >= set(_OWN_RATES):
            self._specs.pop("learning_rate", None)
        self._horizon, self._advice = horizon, advice

    def on_rollout_start(self) -> None:
        if not self._specs:
            return
        model = self.model
        clocks = Clocks(max(model.num_timesteps, self._horizon), model._n_updates, model._episode_num, progress=1.0)
        schedules = {key: parse_schedule(key, spec) for key, spec in self._specs.items()}
        self._specs = {}
        if spent := [
            key for key, schedule in schedules.items() if schedule(clocks) < _NEGLIGIBLE * self._peak(schedule)
        ]:
            logger.warning(
                f"The schedule of {' and '.join(spent)} ends at 0 by step {clocks.env_steps:,} and stays there, "
                f"so the steps after it learn at a rate of 0 or next to it. {self._advice}"
            )

    def _peak(self, schedule: Schedule) -> float:
        """A schedule with a warm-up starts at 0 too."""
        return max(schedule(Clocks(self._horizon * tenth // 10, progress=tenth / 10)) for tenth in range(10))
