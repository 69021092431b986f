"""Stopping any algorithm at a non-finite loss, with a model worth keeping."""

import math
from copy import deepcopy
from time import monotonic
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_ext.callbacks.periodic import StatelessCallback
from sb3_ext.errors import NonFiniteError

_COPY_EVERY_SECONDS = 5.0


class DivergenceGuard(StatelessCallback):
    """Refuses an optimizer step whose gradient is not finite, and keeps a recent copy of the weights in case."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._good: dict[str, Any] | None = None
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
        """What `error` comes down to, if it is a divergence. The model is then left with its last good weights."""
        self._remove_hooks()
        name = self._good and non_finite_weights(self.model)
        if name and self._good:
            self.model.set_parameters(self._good)
        if isinstance(error, NonFiniteError):
            return error
        if name:
            return NonFiniteError(f"an update made the weights {name} non-finite")
        if isinstance(error, ValueError) and "found invalid values" in str(error):  # from torch.distributions
            return NonFiniteError("the policy's output is not finite")
        return None

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def non_finite_weights(model: BaseAlgorithm) -> str | None:
    return next((name for name, weights in model.policy.named_parameters() if not weights.isfinite().all()), None)
