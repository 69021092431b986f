"""Samplers, which decide which transitions a batch holds.

A transition's index is row * n_envs + env. Each env is in one group, and a sampler draws equally from every group:
that is how tasks are balanced.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.envs.tasks import tasks_in_turn
from sb3_ext.replay import kernels
from sb3_ext.replay.kernels import EnvGroups, SumTrees
from sb3_ext.rules.randomness import global_generator
from sb3_ext.rules.schedules import Clocks, parse_schedule
from sb3_ext.rules.validation import Choice, NonNegative, Positive, Probability, construct, split_choice, validated
from sb3_ext.storage.snapshots import State


class Extent(NamedTuple):
    """Env e has had `written[e]` transitions, in rows that wrap at `n_rows`. Its last `capacity` can be sampled."""

    written: np.ndarray
    capacity: int
    n_rows: int


@dataclass
class Sampler:
    """Draws uniformly, and is the base of every sampler. `env_groups[e]` is the group of env e.

    :param include_latest: put the newest transition in every batch (Zhang and Sutton, 2017)
    """

    include_latest: bool = False

    def assign_groups(self, env_groups: np.ndarray) -> None:
        """Take the group of each env. A buffer calls this just before `attach`."""
        self._groups = EnvGroups.of(env_groups)
        self.env_groups = self._groups.of_env

    def attach(self, n_rows: int, n_envs: int, n_groups: int) -> None:
        """Prepare for a buffer of this shape."""
        self.n_envs, self.n_groups = n_envs, n_groups
        if len(vars(self).get("env_groups", ())) != n_envs:  # attached by a user's sampler that it is a part of
            self.assign_groups(tasks_in_turn(n_envs, n_groups))

    def draw(self, per_group: int, extent: Extent) -> np.ndarray:
        """Draw indices as [per_group, n_groups]."""
        generator, lock = global_generator()
        with lock:
            return kernels.draw_uniform(generator, *extent, per_group, self._groups)

    def weights(self, indices: np.ndarray, clocks: Clocks) -> np.ndarray | None:
        """Importance weights for a draw, or None when all are 1."""
        return None

    def clear(self) -> None:
        """The buffer was emptied."""

    def added(self, indices: np.ndarray) -> None:
        """These transitions are new."""

    def removed(self, indices: np.ndarray) -> None:
        """These transitions can no longer be sampled."""

    def update(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """These transitions were learned from, and the network was this far off."""

    def state_dict(self) -> dict[str, np.ndarray]:
        """The sampler's own arrays, not copies: they are restored by writing into them."""
        return {}

    def sum_trees(self) -> SumTrees:
        """The priorities as kernels take them. There are no nodes where draws are uniform."""
        return SumTrees(np.zeros((0, 0)), np.zeros(0), self._groups)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_groups"}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        if "env_groups" in state:
            self.assign_groups(state["env_groups"])
        elif "n_groups" in state:  # stored by 0.1.0
            self.assign_groups(tasks_in_turn(state["n_envs"], state["n_groups"]))


@dataclass
class PrioritizedSampler(Sampler):
    """Draws in proportion to error ** alpha (Schaul et al., 2016), with one tree and one maximum per group."""

    alpha: NonNegative = 0.6
    beta: Any = None  # from 0.4 to 1 over the run
    min_priority: Positive = 1e-6

    def __post_init__(self) -> None:
        beta = {"type": "linear", "start": 0.4, "end": 1.0} if self.beta is None else self.beta
        self._beta = parse_schedule("beta", beta, Probability)

    def attach(self, n_rows: int, n_envs: int, n_groups: int) -> None:
        super().attach(n_rows, n_envs, n_groups)
        n_leaves = n_rows * int(self._groups.sizes.max())
        self._trees = np.zeros((n_groups, 2 << (n_leaves - 1).bit_length()))
        self._highest = np.ones(n_groups)

    def sum_trees(self) -> SumTrees:
        return SumTrees(self._trees, self._highest, self._groups)

    def draw(self, per_group: int, extent: Extent) -> np.ndarray:
        generator, lock = global_generator()
        with lock:
            return kernels.draw_stratified(generator, self.sum_trees(), per_group)

    def beta_at(self, clocks: Clocks) -> float:
        return float(self._beta(clocks))

    def weights(self, indices: np.ndarray, clocks: Clocks) -> np.ndarray:
        return kernels.importance_weights(self.sum_trees(), indices, self.beta_at(clocks))

    def clear(self) -> None:
        self._trees[:], self._highest[:] = 0, 1

    def added(self, indices: np.ndarray) -> None:
        kernels.reset_priorities(self.sum_trees(), indices, True)

    def removed(self, indices: np.ndarray) -> None:
        kernels.reset_priorities(self.sum_trees(), indices, False)

    def update(self, indices: np.ndarray, errors: np.ndarray) -> None:
        kernels.prioritize(self.sum_trees(), indices, errors, self.min_priority, self.alpha)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"trees": self._trees, "highest": self._highest}


SAMPLERS: dict[str, type[Sampler]] = {"uniform": Sampler, "prioritized": PrioritizedSampler}


def parse_replay(choice: Choice) -> tuple[Sampler, bool | None]:
    """Read the option `replay`: its sampler, and `share_frames`, which goes with any sampler."""
    choice = {"type": "uniform", **choice} if isinstance(choice, Mapping) else choice
    cls, settings = split_choice("replay", choice, SAMPLERS, Sampler)
    share_frames = validated("replay.share_frames", bool | None, settings.pop("share_frames", None))
    return construct("replay", cls, settings, also_valid=["share_frames"]), share_frames
