"""A loaded agent: the algorithm, together with what its observations pass through."""

from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.errors import InputError
from sb3_ext.loading.frames import FrameMemory
from sb3_ext.loading.goals import join_goal, joins_goal
from sb3_ext.loading.surroundings import Surroundings
from sb3_ext.policies.prediction import refuse_reset_result


class Agent:
    """What `sb3_ext.load` returns. `model` is the algorithm, `algo` its name, and `path` the zip that it came from."""

    def __init__(self, model: BaseAlgorithm, algo: str, path: Path, surroundings: Surroundings) -> None:
        self.model, self.algo, self.path = model, algo, path
        self._surroundings = surroundings
        self._frames = FrameMemory(model.observation_space, self.frame_stack)

    @property
    def env_id(self) -> str | None:
        """As the run recorded it."""
        return self._surroundings.run.env_id

    @property
    def normalizer(self) -> VecNormalize | None:
        return self._surroundings.normalizer

    @property
    def frame_stack(self) -> int:
        return self._surroundings.frame_stack

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """SB3's `predict` for a raw observation, or a batch of them: it is normalised and stacked here.

        An agent that stacks frames remembers the earlier ones until `episode_start` or `reset()`.
        """
        refuse_reset_result(observation)
        if not isinstance(observation, dict):
            observation = np.asarray(observation)
        if self.normalizer is not None:
            observation = self.normalizer.normalize_obs(observation)
        if self.frame_stack > 1:
            observation = self._frames.stack(observation, episode_start)
        if joins_goal(self.model.observation_space, observation):
            observation = join_goal(observation)
        return self.model.predict(observation, state, episode_start, deterministic, **kwargs)

    def reset(self) -> None:
        self._frames.forget()

    def for_task(self, name: str) -> Any:
        """One task of a multi-task agent, whose `predict` takes that task's own raw observations."""
        if not hasattr(self.model, "for_task"):
            raise InputError(f"{self.path} is a {self.algo} agent, which has no tasks")
        return self.model.for_task(name, self.normalizer)

    def make_env(
        self, env_id: str | None = None, n_envs: int = 1, seed: int | None = None, **env_kwargs: Any
    ) -> VecEnv:
        """The run's env, or `env_id`, in the run's wrappers. It gives the raw observations that `predict` takes."""
        recipe = self._surroundings.recipe(env_id)
        return self._surroundings.raw_env(recipe, n_envs=n_envs, seed=seed, env_kwargs=env_kwargs)

    def __repr__(self) -> str:
        return f"Agent({self.algo!r}, env_id={self.env_id!r}, path={str(self.path)!r})"
