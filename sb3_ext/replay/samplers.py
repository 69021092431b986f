"""Which transitions a batch holds.

A transition's index is row * n_envs + env. Envs are dealt to `n_groups` groups in turn (env e is in group
e % n_groups), and a sampler draws equally from each group: that is how tasks are balanced.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.replay import sum_tree
from sb3_ext.replay.uniform import draw_uniform
from sb3_ext.rules.randomness import global_generator
from sb3_ext.rules.schedules import Clocks, parse_schedule
from sb3_ext.rules.validation import Choice, NonNegative, Positive, Probability, construct, split_choice, validated


class Extent(NamedTuple):
    """Env e has had `written[e]` transitions, in rows that wrap at `n_rows`. Its last `capacity` can be sampled."""

    written: np.ndarray
    capacity: int
    n_rows: int


@dataclass
class Sampler:
    """Uniform sampling. `include_latest` puts the newest transition in every batch (Zhang and Sutton, 2017)."""

    include_latest: bool = False

    def attach(self, n_rows: int, n_envs: int, n_groups: int) -> None:
        self.n_envs, self.n_groups = n_envs, n_groups

    def draw(self, per_group: int, extent: Extent) -> np.ndarray:
        """Indices as [per_group, n_groups]."""
        generator, lock = global_generator()
        with lock:
            return draw_uniform(generator, *extent, per_group, self.n_groups)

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
        self._trees = sum_tree.empty_trees(n_groups, n_rows * n_envs // n_groups)
        self._highest = np.ones(n_groups)

    def draw(self, per_group: int, extent: Extent) -> np.ndarray:
        generator, lock = global_generator()
        with lock:
            return sum_tree.draw_stratified(generator, self._trees, per_group)

    def beta_at(self, clocks: Clocks) -> float:
        return float(self._beta(clocks))

    def weights(self, indices: np.ndarray, clocks: Clocks) -> np.ndarray:
        return sum_tree.importance_weights(self._trees, indices, self.beta_at(clocks))

    def clear(self) -> None:
        self._trees[:], self._highest[:] = 0, 1

    def added(self, indices: np.ndarray) -> None:
        sum_tree.set_leaves(self._trees, indices, self._highest[indices % self.n_groups], self._highest)

    def removed(self, indices: np.ndarray) -> None:
        sum_tree.set_leaves(self._trees, indices, np.zeros(len(indices)), self._highest)

    def update(self, indices: np.ndarray, errors: np.ndarray) -> None:
        sum_tree.set_from_errors(self._trees, indices, errors, self.min_priority, self.alpha, self._highest)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"trees": self._trees, "highest": self._highest}


SAMPLERS: dict[str, type[Sampler]] = {"uniform": Sampler, "prioritized": PrioritizedSampler}


def parse_replay(choice: Choice) -> tuple[Sampler, bool | None]:
    """The option `replay`: its sampler, and `share_frames`, which goes with any sampler."""
    choice = {"type": "uniform", **choice} if isinstance(choice, Mapping) else choice
    cls, settings = split_choice("replay", choice, SAMPLERS, Sampler)
    share_frames = validated("replay.share_frames", bool | None, settings.pop("share_frames", None))
    return construct("replay", cls, settings, also_valid=["share_frames"]), share_frames
