"""One task of a multi-task model, played in the task's own spaces."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.tasks import TaskSet
from sb3_ext.policies.observations import refuse_reset_result

State = tuple[np.ndarray, ...] | None


class TaskAgent:
    """Takes raw observations. It follows the model: more training shows at once."""

    def __init__(
        self,
        predict: Callable[..., tuple[np.ndarray, State]],
        tasks: TaskSet,
        name: str,
        normalizer: VecNormalize | None,
    ) -> None:
        self._predict, self._tasks, self._normalizer = predict, tasks, normalizer
        self._index = tasks.index(name)
        self.observation_space = tasks.tasks[self._index].observation_space
        self.action_space = tasks.tasks[self._index].action_space

    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        refuse_reset_result(observation)
        observation = maybe_transpose(np.asarray(observation), self.observation_space)
        is_batch = is_vectorized_observation(observation, self.observation_space)
        rows = [self._tasks.encode(self._index, row) for row in (observation if is_batch else [observation])]
        shared: Any = (
            {key: np.stack([row[key] for row in rows]) for key in rows[0]} if self._tasks.has_images else np.array(rows)
        )
        if self._normalizer is not None:
            shared = self._normalizer.normalize_obs(shared)
        if action_masks is not None:
            action_masks = self._tasks.pad_masks(self._index, action_masks)
        actions, state = self._predict(shared, state, episode_start, deterministic, action_masks=action_masks)
        actions = actions + self.action_space.start
        return actions if is_batch else actions.squeeze(axis=0), state
