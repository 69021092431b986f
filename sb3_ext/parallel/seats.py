"""One worker's episodes, followed in the same way whether the learner or the worker chooses the actions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.envs.masks import masks_after_step, no_legal_action, read_masks
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.policies.explorer import Explorer
from sb3_ext.processes.worker_env import Hosted, joined


class Outcome(NamedTuple):
    """What a VecEnv's step returns, and the masks of the states that it leaves the envs in."""

    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    masks: np.ndarray | None


class Step(NamedTuple):
    """One step of one worker's envs, not normalised."""

    envs: np.ndarray
    observations: Any
    actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    next_legal: np.ndarray | None


class Seat:
    """Where a worker's envs stand."""

    actions: np.ndarray  # of the step that is under way

    def __init__(
        self, envs: np.ndarray, observations: Any, masks: np.ndarray | None, layout: ActionLayout, n_heads: int
    ) -> None:
        self.envs, self.observations, self.masks, self.layout = envs, observations, masks, layout
        self._n_heads, self.heads = n_heads, np.random.randint(n_heads, size=len(envs))

    def follow(self, outcome: Outcome) -> Step:
        new_obs, rewards, dones, infos, masks = outcome
        next_legal = None if masks is None else self.layout.legal(masks_after_step(masks, dones, infos))
        step = Step(self.envs, self.observations, self.actions, new_obs, rewards, dones, infos, next_legal)
        self.observations, self.masks = new_obs, masks
        if self._n_heads > 1 and dones.any():
            self.heads[dones] = np.random.randint(self._n_heads, size=dones.sum())
        return step


def choose_actions(seats: Sequence[Seat], explorer: Explorer, q_values: Callable[[Any], np.ndarray] | None) -> None:
    """Set the actions of all `seats` in one batch: uniformly at random without `q_values`."""
    layout, envs = seats[0].layout, joined([seat.envs for seat in seats])
    legal = explorer.exists[envs]
    if seats[0].masks is not None:
        legal = layout.legal(joined([seat.masks for seat in seats]))
    values = None if q_values is None else q_values(joined([seat.observations for seat in seats]))
    actions = layout.to_env(explorer.collect_for(envs, values, legal, joined([seat.heads for seat in seats])))
    for seat, own in zip(seats, actions.reshape(len(seats), -1, *actions.shape[1:]), strict=True):
        seat.actions = own


# The rest runs in the worker.


def present_masks(hosted: Hosted, layout: ActionLayout | None) -> np.ndarray | None:
    """`layout` is None where masks do not apply."""
    if layout is None:
        return None
    masks = read_masks(hosted.venv)
    for slot in np.flatnonzero(~layout.legal(masks).any(axis=-1).all(axis=-1)):
        raise no_legal_action(hosted.venv, int(slot))
    return masks


def take_step(hosted: Hosted, actions: np.ndarray, layout: ActionLayout | None) -> Outcome:
    new_obs, rewards, dones, infos = hosted.venv.step(actions)
    return Outcome(new_obs, rewards, dones, infos, present_masks(hosted, layout))
