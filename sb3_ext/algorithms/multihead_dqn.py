"""One DQN agent on several tasks."""

import warnings
from collections import deque
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.algorithms.diagnostics import NOT_ON_SCREEN, action_keys
from sb3_ext.algorithms.dqn import DQN
from sb3_ext.algorithms.options import Layout, MultiHeadDQNOptions
from sb3_ext.envs.observations import Info
from sb3_ext.envs.task_normalize import TaskNormalize
from sb3_ext.envs.tasks import Task, TaskSet, are_in_turn, tagged_tasks, tasks_in_turn
from sb3_ext.errors import InputError
from sb3_ext.networks.q_network import Architecture, TaskShape
from sb3_ext.policies.dqn import CnnPolicy, DQNPolicy, MultiInputPolicy
from sb3_ext.policies.prediction import TaskAgent
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.storage import Observations
from sb3_ext.storage.snapshots import State

_LONGEST_KEY_ON_SCREEN = 33  # SB3's table cuts longer ones, and fails if two are then alike


class MultiHeadDQN(DQN):
    """An encoder for each task, a shared trunk and a head for each task, on an env from `make_multitask_env`.

    Takes every option of `DQN`, and:

    :param layout: `separate`, where a head sees its own task alone, or `joint`, for bodies that act together
    """

    options_class = MultiHeadDQNOptions
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_task_set",)
    _tasks: list[dict[str, Any]]  # as saved: plain data and spaces
    _tasks_of_envs: list[int]  # saved, for a model that is loaded without an env
    _task_episodes: dict[str, deque[tuple[float, int]]]

    def __init__(self, policy: Any, env: Any, *args: Any, layout: Layout = "separate", **kwargs: Any) -> None:
        self.layout = layout
        if isinstance(env, str) or (env is not None and not hasattr(env, "num_envs")):
            raise InputError("MultiHeadDQN needs an env made by sb3_ext.make_multitask_env")
        if env is not None and isinstance(env.observation_space, spaces.Dict) and policy in ("CnnPolicy", CnnPolicy):
            policy = MultiInputPolicy  # the tag comes beside the image
        super().__init__(policy, env, *args, **kwargs)

    @property
    def tasks(self) -> list[Task]:
        return self._task_set.tasks

    @property
    def task_names(self) -> list[str]:
        return self._task_set.names

    @property
    def _env_tasks(self) -> np.ndarray:
        return self._task_set.env_tasks

    def for_task(self, name: str, normalizer: VecNormalize | None = None) -> TaskAgent:
        """An agent for that task's own env. It normalises with `normalizer`, or else as the model's env does."""
        if self.layout == "joint":
            raise InputError("for_task needs layout='separate': a head of the joint layout sees every task at once")
        return TaskAgent(self.predict, self._task_set, name, normalizer or self._vec_normalize_env)

    def _setup_model(self) -> None:
        if not hasattr(self, "_tasks"):
            if self.env is None:
                raise InputError("this is not a MultiHeadDQN model: it names no tasks")
            self._tasks = [task._asdict() for task in TaskSet.of(self.env).tasks]
            self._task_episodes = {task["name"]: deque(maxlen=self._stats_window_size) for task in self._tasks}
        if self.env is not None:
            self._tasks_of_envs = TaskSet.of(self.env).env_tasks.tolist()
        elif not hasattr(self, "_tasks_of_envs"):  # saved by 0.1.0
            self._tasks_of_envs = tasks_in_turn(self.n_envs, len(self._tasks)).tolist()
        self._task_set = TaskSet([Task(**task) for task in self._tasks], self._tasks_of_envs)
        self._check_env()
        if self._task_set.has_images and self.policy_class is DQNPolicy:
            self.policy_class = MultiInputPolicy
        super()._setup_model()

    def _check_env(self) -> None:
        if self.env is None:
            return
        self._check_tasks(self.env)
        shared = self._task_set.observation_space
        if isinstance(shared, spaces.Box) and self.observation_space.shape != shared.shape:
            raise InputError("a VecEnv wrapper has changed the observations' shape; wrap each task's own env instead")
        if self._vec_normalize_env is not None and not isinstance(self._vec_normalize_env, TaskNormalize):
            warnings.warn(
                "VecNormalize pools the tasks' statistics; sb3_ext.TaskNormalize keeps them apart", stacklevel=2
            )

    def _check_tasks(self, env: VecEnv) -> None:
        tasks = TaskSet.of(env)
        if tasks.names != self.task_names:
            raise InputError(f"the model's tasks are {self.task_names}, but the env's are {tasks.names}")
        if env.num_envs == self.n_envs and (tasks.env_tasks != self._env_tasks).any():  # SB3 refuses another number
            raise InputError(
                f"the model's envs play the tasks {self._env_tasks}, but these play {tasks.env_tasks}. "
                "To change the numbers of envs of each task, save the model and load it with the new env."
            )

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._check_tasks(self._wrap_env(env))
        super().set_env(env, force_reset)

    def _architecture(self) -> Architecture:
        images = self._task_set.has_images
        shapes = [TaskShape(t.name, None if images else t.n_features, int(t.action_space.n)) for t in self.tasks]
        return replace(super()._architecture(), tasks=tuple(shapes), joint=self.layout == "joint")

    def _buffer_options(self, n_envs: int) -> dict[str, Any]:
        env_tasks = np.resize(self._env_tasks, n_envs)  # a loaded buffer may have another number of envs
        n_tasks = len(self.tasks)  # a user's buffer may take only this
        tasks = {"n_tasks": n_tasks} if are_in_turn(env_tasks, n_tasks) else {"env_tasks": env_tasks}
        return super()._buffer_options(n_envs) | tasks | {"joint": self.layout == "joint"}

    def _adopt_replay_buffer(self) -> None:
        stored = self.replay_buffer
        played = stored.env_tasks if isinstance(stored, ReplayBuffer) else np.zeros(0)
        if played.any() and (played != np.resize(self._env_tasks, len(played))).any():
            raise InputError(
                f"the stored buffer's envs played the tasks {played}, but the model's play {self._env_tasks}. "
                "Move the transitions with dump_replay and preload_replay."
            )
        super()._adopt_replay_buffer()

    @property
    def _replay_tasks(self) -> list[str]:
        return self.task_names

    def _has_masks(self, env: VecEnv) -> bool:
        return any(task.has_masks for task in TaskSet.of(env).tasks)

    def _action_keys(self) -> list[list[str]]:
        exists, slots = self._behaviour.explorer.exists, self._first_envs(np.arange(len(self.tasks))).tolist()
        return [
            action_keys(f"task/{name}/actions", exists[slot], self.env, slot)
            for name, slot in zip(self.task_names, slots, strict=True)
        ]

    def _first_envs(self, tasks: np.ndarray) -> np.ndarray:
        """For each of `tasks`, the first env that plays it."""
        return (self._env_tasks == tasks[:, None]).argmax(axis=1)

    def _envs_like(self, observations: Observations) -> np.ndarray:
        tasks, in_order = tagged_tasks(observations, len(self.tasks)), super()._envs_like(observations)
        is_whole = len(tasks) == self.n_envs or len(tasks) % len(self.tasks) == 0
        if is_whole and (tasks == self._env_tasks[in_order]).all():
            return in_order
        if self.layout == "joint":
            raise InputError(f"the joint layout needs one observation of each task, in the order {self.task_names}")
        return self._first_envs(tasks)

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any
    ) -> Any:
        if reset_num_timesteps:
            for episodes in self._task_episodes.values():
                episodes.clear()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)

    def _store_transition(self, *step: Any) -> None:
        if self.layout == "joint":
            *others, infos = step
            # The other bodies go on beside a terminated one's reset state, and never see its final one.
            infos = [i if i.get("TimeLimit.truncated") else {**i, "terminal_observation": None} for i in infos]
            step = (*others, infos)
        super()._store_transition(*step)

    def _update_info_buffer(self, infos: list[Info], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        for slot, info in enumerate(infos):
            if episode := info.get("episode"):
                name = self.task_names[self._env_tasks[slot]]
                self._task_episodes[name].append((float(episode["r"]), int(episode["l"])))

    def state_dict(self) -> State:
        return super().state_dict() | {"task_episodes": self._task_episodes}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._task_episodes = {name: state["task_episodes"][name] for name in self.task_names}

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        explorer, record = self._behaviour.explorer, self.logger.record
        for task, name in enumerate(self.task_names):
            envs = explorer.env_tasks == task
            record(f"task/{name}/exploration_rate", float(explorer.epsilons[envs].mean()), exclude=NOT_ON_SCREEN)
            if explorer.temperatures.any():
                record(f"task/{name}/temperature", float(explorer.temperatures[envs].mean()), exclude=NOT_ON_SCREEN)
            if episodes := self._task_episodes[name]:
                returns, lengths = zip(*episodes, strict=True)
                fits = len(f"{name}/ep_rew_mean") <= _LONGEST_KEY_ON_SCREEN
                record(f"task/{name}/ep_rew_mean", sum(returns) / len(returns), exclude=None if fits else NOT_ON_SCREEN)
                record(f"task/{name}/ep_len_mean", sum(lengths) / len(lengths), exclude=NOT_ON_SCREEN)
