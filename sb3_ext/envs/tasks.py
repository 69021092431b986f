"""Several tasks in one VecEnv: the spaces that they share, the task of each slot, and `make_multitask_env`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymResetReturn, GymStepReturn
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.envs.lean import LeanVecEnv
from sb3_ext.envs.masks import RecordFinalMask
from sb3_ext.envs.resumable import RecentMonitor
from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.rules.validation import Count, Finite, Positive, construct, validated

EnvSource = str | Callable[..., gymnasium.Env]


class Task(NamedTuple):
    """One task, in its own spaces."""

    name: str
    observation_space: Any  # Box or Discrete
    action_space: Any  # Discrete
    reward_scale: float = 1.0
    reference_return: float | None = None
    has_masks: bool = False

    @property
    def n_features(self) -> int:
        space = self.observation_space
        return int(space.n) if isinstance(space, spaces.Discrete) else math.prod(space.shape)


class TaskSet:
    """The tasks of a VecEnv, and the spaces that they share.

    A shared observation is a task's own, flattened or one-hot, padded with zeros, then a one-hot tag of the task.
    Where every task shows images of one shape, it is a Dict of `image` and the tag, `task`.

    :param env_tasks: the task that each slot of the VecEnv plays; by default there is one slot for each
    """

    def __init__(self, tasks: Sequence[Task], env_tasks: Sequence[int] | np.ndarray | None = None) -> None:
        _check_spaces(tasks)
        self.env_tasks = np.array(range(len(tasks)) if env_tasks is None else env_tasks, np.int64)
        self.tasks = list(tasks)
        self.names = [task.name for task in tasks]
        self.has_images = is_image_space(tasks[0].observation_space)
        self.action_space = spaces.Discrete(max(int(task.action_space.n) for task in tasks))
        self._width = max(task.n_features for task in tasks) + len(tasks)
        self.observation_space: spaces.Space = spaces.Box(-np.inf, np.inf, (self._width,), np.float32)
        if self.has_images:
            tag = spaces.Box(0, 1, (len(tasks),), np.float32)
            self.observation_space = spaces.Dict(image=tasks[0].observation_space, task=tag)

    @classmethod
    def of(cls, venv: VecEnv) -> "TaskSet":
        """The tasks of an env from `make_multitask_env`, or of several such envs that are joined into one."""
        if not venv.has_attr("task_set"):
            raise InputError("expected an env made by sb3_ext.make_multitask_env")
        return cls(venv.get_attr("task_set", 0)[0].tasks, venv.get_attr("task_index"))

    def index(self, name: str) -> int:
        if name not in self.names:
            raise InputError(f"unknown task {name!r}.{did_you_mean(name, self.names)} The tasks: {self.names}")
        return self.names.index(name)

    def encode(self, index: int, observation: Any) -> Any:
        """Convert one observation of task `index` to the shared form."""
        task = self.tasks[index]
        vector = np.zeros(len(self.tasks) if self.has_images else self._width, np.float32)
        vector[index - len(self.tasks)] = 1
        if self.has_images:
            return {"image": observation, "task": vector}
        if isinstance(task.observation_space, spaces.Discrete):
            state = int(observation) - int(task.observation_space.start)
            if not 0 <= state < task.n_features:
                raise InputError(f"task {task.name!r}: {observation} is not in {task.observation_space}")
            vector[state] = 1
        else:
            size = task.n_features
            vector[:size] = np.asarray(observation).reshape(size)
        return vector

    def pad_masks(self, index: int, masks: np.ndarray | bool = True) -> np.ndarray:
        """Convert masks over task `index`'s own actions to masks over the shared ones."""
        padded = np.zeros((*np.shape(masks)[:-1], self.action_space.n), bool)
        padded[..., : self.tasks[index].action_space.n] = masks
        return padded


def _check_spaces(tasks: Sequence[Task]) -> None:
    if not tasks:
        raise InputError("expected at least one task")
    first = tasks[0]
    for name, observations, actions, *_ in tasks:
        if not isinstance(actions, spaces.Discrete):
            raise InputError(f"task {name!r} has the action space {actions}, but every task needs a Discrete one")
        if not isinstance(observations, spaces.Box | spaces.Discrete):
            raise InputError(f"task {name!r} has {type(observations).__name__} observations, not Box or Discrete")
        images = is_image_space(observations) or is_image_space(first.observation_space)
        if images and observations != first.observation_space:
            raise InputError(
                f"tasks {first.name!r} ({first.observation_space}) and {name!r} ({observations}) cannot be mixed: "
                "images go only with images of the same shape"
            )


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
        self.task_set, self.task_index, self._task = task_set, index, task_set.tasks[index]
        self.task_name = self._task.name
        self.observation_space, self.action_space = task_set.observation_space, task_set.action_space

    def reset(self, **kwargs: Any) -> GymResetReturn:
        observation, info = self.env.reset(**kwargs)
        return self.task_set.encode(self.task_index, observation), info

    def step(self, action: int) -> GymStepReturn:
        actions = self._task.action_space
        if not 0 <= action < actions.n:
            raise InputError(f"task {self._task.name!r} has {actions.n} actions, so action {action} is only padding")
        observation, reward, terminated, truncated, info = self.env.step(int(action + actions.start))
        scaled = float(reward) * self._task.reward_scale
        return self.task_set.encode(self.task_index, observation), scaled, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        own = self.env.get_wrapper_attr("action_masks")() if self._task.has_masks else True
        return self.task_set.pad_masks(self.task_index, own)


def make_multitask_env(
    tasks: Sequence[str] | Mapping[str, EnvSource | Mapping[str, object]],
    n_envs: int | Mapping[str, int] = 1,
    seed: int | None = None,
    monitor_dir: str | Path | None = None,
    monitor_kwargs: Mapping[str, Any] | None = None,
    wrapper: Callable[[gymnasium.Env, str], gymnasium.Env] | None = None,
    vec_env_cls: Callable[..., VecEnv] = DummyVecEnv,
) -> VecEnv:
    """Make an env for `MultiHeadDQN`, in which each slot plays one task.

    :param tasks: env ids, or a mapping from a name to an id, a factory, or a mapping of `env`, `env_kwargs`,
        `reward_scale` and `reference_return`
    :param n_envs: the number of envs of each task, or a mapping from every task's name to its own number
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

    task_set = TaskSet([describe(name) for name in names], assign_slots(_env_counts(n_envs, names)))

    def slot_env(slot: int) -> gymnasium.Env:
        index = int(task_set.env_tasks[slot])
        monitor_file = None if monitor_dir is None else str(Path(monitor_dir, str(slot)))
        env = TaskEnv(own_env(names[index], monitor_file), task_set, index)
        return RecordFinalMask(env) if any(task.has_masks for task in task_set.tasks) else env

    vectorize = LeanVecEnv if vec_env_cls is DummyVecEnv else vec_env_cls
    venv = vectorize([partial(slot_env, slot) for slot in range(len(task_set.env_tasks))])
    if seed is not None:
        venv.seed(seed)
    return venv


def _env_counts(n_envs: int | Mapping[str, int], names: Sequence[str]) -> list[int]:
    if not isinstance(n_envs, Mapping):
        return [validated("n_envs", Count, n_envs)] * len(names)
    for name in n_envs.keys() - set(names):
        raise OptionError(f"n_envs.{name}", f"unknown task.{did_you_mean(str(name), names)}")
    for name in set(names) - n_envs.keys():
        raise OptionError("n_envs", f"has no value for the task {name!r}")
    return [validated(f"n_envs.{name}", Count, n_envs[name]) for name in names]


def _recipes(tasks: Sequence[str] | Mapping[str, object]) -> dict[str, _TaskRecipe]:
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


# The tasks of slots and of rows


def tagged_tasks(observations: np.ndarray | dict[str, np.ndarray], n_tasks: int) -> np.ndarray:
    """Read the task of each shared observation from its tag."""
    return (observations["task"] if isinstance(observations, dict) else observations[..., -n_tasks:]).argmax(-1)


def tasks_in_turn(length: int, n_tasks: int) -> np.ndarray:
    """Tasks 0, 1, ..., 0, 1, ...: the order of a drawn batch, and of the slots where every task has equally many."""
    return np.arange(length) % n_tasks


def are_in_turn(tasks: np.ndarray, n_tasks: int) -> bool:
    """Whether `tasks` is a whole number of rounds of 0, 1, ..., n_tasks - 1."""
    return len(tasks) % n_tasks == 0 and bool((tasks == tasks_in_turn(len(tasks), n_tasks)).all())


def assign_slots(counts: Sequence[int]) -> np.ndarray:
    """Give each task its count of slots, and return the task of each. They take turns until they have enough."""
    return np.nonzero(np.arange(max(counts, default=0))[:, None] < counts)[1]


class TaskGrid(NamedTuple):
    """Rows of any tasks in any order, laid out as rounds that hold one row of each task.

    The fused engine and `TaskNormalize` compute on such rounds. `values[grid.rows]` is [rounds, tasks, ...], and
    `grid.cells` picks each row's result out of the flattened grid again.
    """

    rows: np.ndarray  # [rounds, tasks]; row 0 pads the tasks that have fewer
    is_filled: np.ndarray  # [rounds, tasks], false where padded
    cells: np.ndarray  # [rows]
    is_in_order: bool  # whether the rows already lie so, with no padding

    @staticmethod
    def of(tasks: np.ndarray, n_tasks: int) -> "TaskGrid":
        return _task_grid(tuple(tasks.tolist()), n_tasks)


@lru_cache(maxsize=64)
def _task_grid(tasks: tuple[int, ...], n_tasks: int) -> TaskGrid:
    counts, cells = [0] * n_tasks, np.empty(len(tasks), np.int64)
    for row, task in enumerate(tasks):
        cells[row] = counts[task] * n_tasks + task
        counts[task] += 1
    rows = np.zeros((max(counts), n_tasks), np.int64)
    rows.flat[cells] = np.arange(len(tasks))
    return TaskGrid(rows, np.arange(len(rows))[:, None] < counts, cells, are_in_turn(np.array(tasks), n_tasks))
