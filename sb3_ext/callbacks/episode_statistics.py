"""Statistics of each episode that the user names, such as a pendulum's largest angle."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.callbacks.periodic import StepObserver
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


class EpisodeStatistics(StepObserver):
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

    def observe(
        self,
        new_obs: VecEnvObs,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Sequence[Info],
        envs: Iterable[int] | None = None,
    ) -> None:
        for row, env in enumerate(range(len(infos)) if envs is None else envs):
            info, done = infos[row], dones[row]
            observation = self._raw_observation(new_obs, row, info)
            for index, (name, statistic) in enumerate(self._statistics.items()):
                total, count, highest = self._totals[env, index].tolist()
                if (value := statistic.read(observation, info)) is not None:
                    self._totals[env, index] = total, count, highest = total + value, count + 1, max(highest, value)
                if done and count:
                    self.logger.record_mean(f"episode/{name}", highest if statistic.reduce == "max" else total / count)
                    self._totals[env, index] = 0, 0, -math.inf

    def _raw_observation(self, new_obs: VecEnvObs, row: int, info: Info) -> object:
        normalizer = self.model.get_vec_normalize_env()
        if "terminal_observation" in info:
            final = info["terminal_observation"]
            return final if normalizer is None else normalizer.unnormalize_obs(final)
        return rows(new_obs if normalizer is None else normalizer.old_obs, row)

    def state_dict(self) -> State:
        return {"totals": self._totals}

    def load_state_dict(self, state: State) -> None:
        if not envs_run_ahead(getattr(self, "model", None)):  # those envs start new episodes
            self._totals = np.array(state["totals"])
