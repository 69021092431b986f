"""Callbacks that cost next to nothing on the steps where they have nothing to do."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.envs.observations import Info
from sb3_ext.processes.ranks import n_ranks


class LightCallback(BaseCallback):
    """Does without `locals`, which SB3 would otherwise copy for it on every step, and says when it is next due."""

    def next_due(self) -> float:
        """The number of env steps at which `on_step` must next be called. Override it with `on_step`."""
        return math.inf

    def next_rollout_due(self) -> float:
        """The same for the hooks around a rollout, which are called several times a second in any case."""
        return math.inf

    def update_locals(self, locals_: dict[str, Any]) -> None:
        pass

    def _on_step(self) -> bool:
        return True


class StepObserver(BaseCallback):
    """Reads every step in `observe`, which a collector may call without building SB3's locals."""

    def observe(
        self,
        new_obs: VecEnvObs,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Sequence[Info],
        envs: Iterable[int] | None = None,
    ) -> None:
        """Take note of a step. In asynchronous training rows come as they arrive, and `envs` says whose each is."""
        raise NotImplementedError

    def next_due(self) -> float:
        return 0

    def next_rollout_due(self) -> float:
        return math.inf

    def _on_step(self) -> bool:
        self.observe(*map(self.locals.get, ("new_obs", "rewards", "dones", "infos", "envs")))  # type: ignore[arg-type]
        return True


class StatelessCallback(LightCallback):
    """A checkpoint keeps none of its attributes."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EverySteps(StatelessCallback):
    """Calls `action` every `period` env steps, rounded down to whole vector steps of `stride`. False stops training.

    It goes by the model's step count and keeps none of its own, so it stays in phase when a run is resumed, also with
    another number of ranks.
    """

    def __init__(self, period: int, stride: int, action: Callable[[], bool | None]) -> None:
        super().__init__()
        self._stride, self._action = stride, action
        self._period = max(period // stride, 1) * stride

    def next_due(self) -> float:
        following = self.model.num_timesteps + 1
        return following if following % self._period < self._stride else -(-following // self._period) * self._period

    def on_step(self) -> bool:
        return self.model.num_timesteps % self._period >= self._stride or self._action() is not False


class IterationLog(LightCallback):
    """Dumps an on-policy algorithm's logs in place of its own loop, whose count of iterations restarts on resuming."""

    model: OnPolicyAlgorithm

    def __init__(self, interval: int) -> None:
        super().__init__()
        self._interval = interval

    def _on_rollout_end(self) -> None:
        iteration = self.model.num_timesteps // (self.model.n_steps * self.model.n_envs * n_ranks())
        if iteration % self._interval == 0:
            self.model.dump_logs(iteration)
