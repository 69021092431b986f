"""Q-learning on a replay buffer's arrays: acting, storing and sampling in one call each.

These join kernels that the general path calls one at a time from Python, and give the same bits.
"""

from typing import NamedTuple

import numpy as np

from sb3_ext.engine.kernels.launch import Packed
from sb3_ext.engine.kernels.q_learning import QProgram, act, load, put
from sb3_ext.replay.kernels import ReplayArrays, add_step, draw_indices, gather_windows
from sb3_ext.rules.exploration import EPSILON, Choosing, draw_actions
from sb3_ext.rules.randomness import Generator
from sb3_ext.storage.compiled import kernel


class Acting(NamedTuple):
    generator: Generator
    program: QProgram
    choosing: Choosing
    legal: np.ndarray
    episode_heads: np.ndarray


class Replay(NamedTuple):
    generator: Generator
    arrays: ReplayArrays


class Sampling(NamedTuple):
    replay: Replay
    layout: np.ndarray
    values: np.ndarray
    drawn: np.ndarray  # the last batch's indices


@kernel()
def explore(packed: Packed, observations: np.ndarray, epsilon: float, actions: np.ndarray) -> None:
    """Fills `actions`, which is quicker than returning an array. A negative `epsilon` leaves the scheduled ones."""
    generator, program, choosing, legal, episode_heads = packed.contents
    if epsilon >= 0:
        for env in range(len(legal)):
            choosing.levels[EPSILON, env] = epsilon
    q_values = act(program, observations, np.bool_(True))
    chosen = draw_actions(generator, q_values, legal, episode_heads, choosing)
    for env in range(len(legal)):
        actions[env] = chosen[env, 0]


@kernel()
def store(
    packed: Packed,
    observations: np.ndarray,
    next_observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
) -> bool:
    """Stores nothing, and says so, unless the step is an ordinary one in which no episode ended."""
    generator, replay = packed.contents
    n_envs, n_features = len(replay.written), replay.observations.shape[1]
    fits = observations.shape == next_observations.shape == (n_envs, n_features)
    if not (fits and len(actions) == len(rewards) == len(dones) == n_envs) or dones.any():
        return False
    add_step(generator, replay, observations, next_observations, actions, rewards)
    return True


@kernel()
def sample(packed: Packed, n_steps: int, gamma: float, beta: float) -> None:
    """Draw a batch into the workspace."""
    (generator, replay), layout, values, drawn = packed.contents
    at, one = layout[0], np.intp(1)
    indices, weights = draw_indices(generator, replay, len(drawn), beta)
    if len(weights):
        put(layout, values, at.weights, one, weights)
    for position in range(len(drawn)):
        drawn[position] = indices[position]
    last, _, totals = gather_windows(
        indices, replay.rewards, replay.dones, replay.timeouts, replay.written, n_steps, gamma, one
    )
    observations, next_observations = _take(replay.observations, indices), _take(replay.next_observations, last)
    load(
        layout, values, observations, next_observations, _take(replay.actions, indices), totals[0], totals[1], totals[2]
    )
    if replay.head_masks.size:
        put(layout, values, at.head_masks, at.n_heads, _take(replay.head_masks, indices))


@kernel(entry=False)
def _take(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    taken = np.empty((len(indices), rows.shape[1]), rows.dtype)
    for position in range(len(indices)):
        for column in range(rows.shape[1]):
            taken[position, column] = rows[indices[position], column]
    return taken
