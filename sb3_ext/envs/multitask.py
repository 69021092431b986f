"""A VecEnv with one task in each slot."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.envs.masks import RecordFinalMask
from sb3_ext.envs.monitor import RecentMonitor
from sb3_ext.envs.tasks import Task, TaskSet
from sb3_ext.errors import InputError, OptionError
from sb3_ext.rules.validation import Count, Finite, Positive, construct, validated

EnvSource = str | Callable[..., Any]


@dataclass
class _TaskRecipe:
    env: EnvSource
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    reward_scale: Positive = 1.0
    reference_return: Finite | None = None

    def make(self) -> gymnasium.Env:
        return gymnasium.make(self.env, **self.env_kwargs) if isinstance(self.env, str) else self.env(**self.env_kwargs)

    def describe(self, name: str, env: gymnasium.Env) -> Task:
        threshold = env.spec.reward_threshold if env.spec else None
        reference = threshold if self.reference_return is None else self.reference_return
        has_masks = env.has_wrapper_attr("action_masks")
        return Task(name, env.observation_space, env.action_space, self.reward_scale, reference, has_masks)


class TaskEnv(gymnasium.Wrapper):
    """One task in the spaces that all share, with its reward scaled."""

    def __init__(self, env: gymnasium.Env, task_set: TaskSet, index: int) -> None:
        super().__init__(env)
        self.task_set, self._index, self._task = task_set, index, task_set.tasks[index]
        self.task_name = self._task.name
        self.observation_space, self.action_space = task_set.observation_space, task_set.action_space

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self.task_set.encode(self._index, observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = self._task.action_space
        if not 0 <= action < actions.n:
            raise InputError(f"task {self._task.name!r} has {actions.n} actions, so action {action} is only padding")
        observation, reward, terminated, truncated, info = self.env.step(int(action + actions.start))
        scaled = float(reward) * self._task.reward_scale
        return self.task_set.encode(self._index, observation), scaled, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        own = self.env.get_wrapper_attr("action_masks")() if self._task.has_masks else True
        return self.task_set.pad_masks(self._index, own)


def make_multitask_env(
    tasks: Sequence[str] | Mapping[str, EnvSource | Mapping[str, Any]],
    n_envs: int = 1,
    seed: int | None = None,
    monitor_dir: str | Path | None = None,
    monitor_kwargs: Mapping[str, Any] | None = None,
    wrapper: Callable[[gymnasium.Env, str], gymnasium.Env] | None = None,
    vec_env_cls: Callable[..., VecEnv] = DummyVecEnv,
) -> VecEnv:
    """An env for `MultiHeadDQN`, whose slot `copy * len(tasks) + task` plays that task.

    :param tasks: env ids, or a mapping from a name to an id, a factory, or a mapping of `env`, `env_kwargs`,
        `reward_scale` and `reference_return`
    :param n_envs: copies of each task
    :param wrapper: called with each env and its task's name; it goes outside Monitor and inside the padding
    """
    recipes = _recipes(tasks)
    names = list(recipes)

    def own_env(name: str, monitor_file: str | None = None) -> gymnasium.Env:
        env: gymnasium.Env = RecentMonitor(recipes[name].make(), monitor_file, **(monitor_kwargs or {}))
        return wrapper(env, name) if wrapper else env

    def describe(name: str) -> Task:
        with closing(own_env(name)) as env:
            return recipes[name].describe(name, env)

    task_set = TaskSet([describe(name) for name in names])

    def slot_env(slot: int) -> gymnasium.Env:
        index = slot % len(names)
        monitor_file = None if monitor_dir is None else str(Path(monitor_dir, str(slot)))
        env = TaskEnv(own_env(names[index], monitor_file), task_set, index)
        return RecordFinalMask(env) if any(task.has_masks for task in task_set.tasks) else env

    venv = vec_env_cls([partial(slot_env, slot) for slot in range(validated("n_envs", Count, n_envs) * len(names))])
    if seed is not None:
        venv.seed(seed)
    return venv


def _recipes(tasks: Sequence[str] | Mapping[str, Any]) -> dict[str, _TaskRecipe]:
    if not isinstance(tasks, Mapping):
        ids = validated("tasks", list[str], tasks)
        if len(set(ids)) < len(ids):
            raise OptionError("tasks", "an id is repeated; give a mapping, so that each task has its own name")
        tasks = {name: name for name in ids}
    return {
        name: construct(
            f"tasks.{name}", _TaskRecipe, {"env": name, **task} if isinstance(task, Mapping) else {"env": task}
        )
        for name, task in tasks.items()
    }
