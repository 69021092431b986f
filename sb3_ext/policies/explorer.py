"""An exploration rule at work: its scheduled values for each env, and a count of what it chose."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_ext.errors import OptionError, did_you_mean
from sb3_ext.rules.exploration import EPSILON, TEMPERATURE, Choosing, Exploration, draw_actions
from sb3_ext.rules.randomness import global_generator
from sb3_ext.rules.schedules import Clocks, Constant, parse_schedule
from sb3_ext.rules.validation import NonNegative, Probability
from sb3_ext.storage.snapshots import State


class PerEnv:
    """A scheduled value for every env.

    `spec` is a number or a schedule; a list of them, one for each env; or a mapping from each task's name to one.
    """

    def __init__(self, key: str, spec: Any, within: object) -> None:
        self._key = key
        self._is_list = isinstance(spec, list | tuple | np.ndarray)
        self._by_task = isinstance(spec, Mapping) and "type" not in spec
        specs = dict(enumerate(spec)) if self._is_list else spec if self._by_task else {None: spec}
        self._schedules = {
            name: parse_schedule(key if name is None else f"{key}.{name}", part, within) for name, part in specs.items()
        }
        self.is_constant = all(isinstance(schedule, Constant) for schedule in self._schedules.values())

    def check_envs(self, n_envs: int) -> None:
        if self._is_list and len(self._schedules) != n_envs:
            raise OptionError(self._key, f"has {len(self._schedules)} values, but there are {n_envs} envs")

    def check_tasks(self, task_names: Sequence[str]) -> None:
        if not self._by_task:
            return
        if not task_names:
            raise OptionError(self._key, "a schedule needs a 'type'; values by task name need MultiHeadDQN")
        for name in self._schedules.keys() - set(task_names):
            raise OptionError(f"{self._key}.{name}", f"unknown task.{did_you_mean(str(name), task_names)}")
        for name in set(task_names) - self._schedules.keys():
            raise OptionError(self._key, f"has no value for the task {name!r}")

    def fill(self, values: np.ndarray, clocks: Clocks, env_tasks: np.ndarray, task_names: Sequence[str]) -> None:
        """Write each env's present value. A list starts over where a loaded model plays more envs than it has."""
        if self._by_task:
            values[:] = np.array([self._schedules[name](clocks) for name in task_names])[env_tasks]
            return
        for first, schedule in enumerate(self._schedules.values()):
            values[first :: len(self._schedules)] = schedule(clocks)


def scheduled_values(rule: Exploration) -> tuple[PerEnv | None, PerEnv]:
    """Read the rule's epsilon, which is None where SB3's `exploration_rate` applies, and its temperature."""
    epsilon = None if rule.epsilon is None else PerEnv("exploration.epsilon", rule.epsilon, Probability)
    return epsilon, PerEnv("exploration.temperature", rule.temperature, NonNegative)


class Explorer:
    """Chooses the envs' actions under an exploration rule, and counts what it chose.

    :param env_tasks: the task that each env plays; zeros where there is one task
    :param task_names: empty where there is one task
    :param exists: which actions each task has, as [tasks, branches, actions]
    """

    def __init__(self, rule: Exploration, env_tasks: np.ndarray, task_names: Sequence[str], exists: np.ndarray) -> None:
        self.rule, self.env_tasks, self._task_names = rule, np.array(env_tasks, np.int64), task_names
        self._epsilon, self._temperature = scheduled_values(rule)
        for values in filter(None, (self._epsilon, self._temperature)):
            values.check_tasks(task_names)
        self.follows_exploration_rate = self._epsilon is None
        self.is_constant = self._temperature.is_constant and (self._epsilon is None or self._epsilon.is_constant)
        self.exists = exists[self.env_tasks]
        self._levels = np.zeros((2, len(self.exists)))
        self.has_own_scores = type(rule).scores is not Exploration.scores
        self.probabilities = np.zeros(self.exists.shape, np.float32)  # of the last step's actions
        self.tally = np.zeros(3)
        self.action_counts = np.zeros(self.exists.shape, np.int64)

    @property
    def epsilons(self) -> np.ndarray:
        return self._levels[EPSILON]

    @property
    def temperatures(self) -> np.ndarray:
        return self._levels[TEMPERATURE]

    def check_envs(self) -> None:
        """Check that each list has a value for every env. Only training asks: a model may play any number."""
        for values in filter(None, (self._epsilon, self._temperature)):
            values.check_envs(len(self.exists))

    def reschedule(self, clocks: Clocks) -> None:
        """Set every env's epsilon and temperature from their schedules."""
        if self._epsilon is not None:
            self._epsilon.fill(self.epsilons, clocks, self.env_tasks, self._task_names)
        self._temperature.fill(self.temperatures, clocks, self.env_tasks, self._task_names)

    def choosing(self) -> Choosing:
        """Give the explorer's own arrays, as the kernel that draws actions takes them."""
        return Choosing(self.rule._combination(), self._levels, self.probabilities, self.tally, self.action_counts)

    def collect(self, q_values: np.ndarray | None, legal: np.ndarray, episode_heads: np.ndarray) -> np.ndarray:
        """Choose an action for every env, as [envs, branches]: uniformly at random without `q_values`."""
        if q_values is not None:
            return self._draw(self._ranked(q_values, episode_heads), legal, episode_heads, self.choosing())
        at_random = self.choosing()._replace(levels=np.ones_like(self._levels))
        return self._draw(np.zeros_like(self.probabilities)[:, None], legal, episode_heads, at_random)

    def collect_for(
        self, envs: np.ndarray, q_values: np.ndarray | None, legal: np.ndarray, episode_heads: np.ndarray
    ) -> np.ndarray:
        """Do as `collect` does, for some of the envs."""
        levels = np.ones((2, len(envs))) if q_values is None else self._levels.take(envs, axis=1)
        probabilities, counts = np.zeros(legal.shape, np.float32), np.zeros(legal.shape, np.int64)
        ranked = probabilities[:, None].copy() if q_values is None else self._ranked(q_values, episode_heads)
        choosing = Choosing(self.rule._combination(), levels, probabilities, self.tally, counts)
        actions = self._draw(ranked, legal, episode_heads, choosing)
        self.action_counts[envs] += counts
        return actions

    def choose(
        self, q_values: np.ndarray, legal: np.ndarray, episode_heads: np.ndarray, envs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose actions, with their probabilities, as those `envs` would explore. They are not counted."""
        probabilities, uncounted = np.empty(legal.shape, np.float32), (np.zeros(3), np.zeros(legal.shape, np.int64))
        choosing = Choosing(self.rule._combination(), self._levels.take(envs, axis=1), probabilities, *uncounted)
        return self._draw(self._ranked(q_values, episode_heads), legal, episode_heads, choosing), probabilities

    def state_dict(self) -> State:
        return {
            "epsilons": self.epsilons,
            "temperatures": self.temperatures,
            "probabilities": self.probabilities,
            "tally": self.tally,
            "action_counts": self.action_counts,
        }

    def load_state_dict(self, state: State) -> None:
        for name, array in self.state_dict().items():
            array[...] = state[name]

    def _ranked(self, q_values: np.ndarray, episode_heads: np.ndarray) -> np.ndarray:
        """A user's scores stand in as the Q-values of a single head."""
        q_values = np.ascontiguousarray(q_values, np.float32)
        return self.rule.scores(q_values, episode_heads)[:, None] if self.has_own_scores else q_values

    @staticmethod
    def _draw(q_values: np.ndarray, legal: np.ndarray, episode_heads: np.ndarray, choosing: Choosing) -> np.ndarray:
        generator, lock = global_generator()
        with lock:
            return draw_actions(generator, q_values, legal, episode_heads, choosing)
