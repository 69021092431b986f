"""Statistics of each episode that the user names, such as a pendulum's largest angle."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.callbacks.training_state import envs_run_ahead
from sb3_ext.envs.observations import Info, rows
from sb3_ext.errors import OptionError
from sb3_ext.rules.validation import construct, validated
from sb3_ext.storage.imports import import_object
from sb3_ext.storage.snapshots import State


@dataclass
class _Statistic:
    """One statistic: where a step's value comes from, and how an episode's values become one."""

    info: str | None = None
    observation: int | str | Callable[[Any], SupportsFloat] | None = None
    reduce: Literal["mean", "max"] = "mean"

    def __post_init__(self) -> None:
        if (self.info is None) == (self.observation is None):
            raise OptionError("info", "give either info or observation")
        if isinstance(self.observation, str):
            self.observation = import_object(self.observation)

    def read(self, observation: Any, info: Info) -> float | None:
        if self.info is not None:
            return float(info[self.info]) if self.info in info else None
        return float(self.observation(observation) if callable(self.observation) else observation[self.observation])


class EpisodeStatistics(BaseCallback):
    """Logs `episode/<name>`, averaged over the episodes that ended since the last dump.

    `EpisodeStatistics(angle={"observation": 2, "reduce": "max"}, speed={"info": "x_velocity"})`. An `observation` is
    an index, a function of the observation before normalisation, or such a function's import path.
    """

    def __init__(self, **statistics: Mapping[str, object]) -> None:
        super().__init__()
        self._statistics = {
            name: construct(name, _Statistic, validated(name, dict[str, Any], settings))
            for name, settings in statistics.items()
        }
        self._totals = np.zeros((0, len(statistics), 3))  # for each env and statistic: sum, count, maximum

    def _on_training_start(self) -> None:
        if len(self._totals) != self.training_env.num_envs or self.num_timesteps == 0:
            self._totals = np.tile([0, 0, -math.inf], (self.training_env.num_envs, len(self._statistics), 1))

    def _on_step(self) -> bool:
        dones, infos = self.locals["dones"], self.locals["infos"]
        envs = self.locals.get("envs", range(len(infos)))  # in asynchronous training, rows come as they arrive
        for row, (env, done, info) in enumerate(zip(envs, dones, infos, strict=True)):
            observation = self._raw_observation(row, info)
            for totals, (name, statistic) in zip(self._totals[env], self._statistics.items(), strict=True):
                if (value := statistic.read(observation, info)) is not None:
                    totals[:] = totals[0] + value, totals[1] + 1, max(totals[2], value)
                if done and totals[1]:
                    result = totals[2] if statistic.reduce == "max" else totals[0] / totals[1]
                    self.logger.record_mean(f"episode/{name}", float(result))
                    totals[:] = 0, 0, -math.inf
        return True

    def _raw_observation(self, row: int, info: Info) -> object:
        normalizer = self.model.get_vec_normalize_env()
        if "terminal_observation" in info:
            final = info["terminal_observation"]
            return final if normalizer is None else normalizer.unnormalize_obs(final)
        batch = self.locals["new_obs"] if normalizer is None else normalizer.old_obs
        return rows(batch, row)

    def state_dict(self) -> State:
        return {"totals": self._totals}

    def load_state_dict(self, state: State) -> None:
        if not envs_run_ahead(getattr(self, "model", None)):  # those envs start new episodes
            self._totals = np.array(state["totals"])
