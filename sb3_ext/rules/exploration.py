"""How Q-values become actions while collecting.

Every rule gives the same kind of policy: with probability epsilon a uniform legal action, otherwise a softmax of the
rule's scores at some temperature, where 0 means the best score. Axes: envs, heads, branches, actions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.errors import OptionError
from sb3_ext.rules.randomness import Generator, uniform
from sb3_ext.rules.validation import Count, NonNegative
from sb3_ext.storage.compiled import kernel


class Exploration:
    """Greedy in the mean over heads. `epsilon` and `temperature` may be schedules, and given per env or per task."""

    epsilon: Any = 0.0
    temperature: Any = 0.0

    def scores(self, q_values: np.ndarray, episode_heads: np.ndarray) -> np.ndarray:
        """Override to rank actions in your own way: [envs, heads, branches, actions] -> [envs, branches, actions].

        Each env draws one of the heads for each episode.
        """
        return combine_heads(q_values, episode_heads, *self._combination())

    def _combination(self) -> tuple[bool, float]:
        """Whether the episode's head acts alone, and the standard deviations that are added to the mean otherwise."""
        return False, 0.0


@dataclass
class EpsilonGreedy(Exploration):
    """A random legal action with probability `epsilon`, and otherwise the best.

    Without `epsilon`, SB3's `exploration_*` arguments apply; `decay_steps` replaces their fraction.
    """

    epsilon: Any = None
    decay_steps: Count | None = None

    def __post_init__(self) -> None:
        if self.epsilon is not None and self.decay_steps is not None:
            raise OptionError("decay_steps", "has no effect beside epsilon; give that schedule a duration instead")


@dataclass
class Boltzmann(Exploration):
    """A softmax of the Q-values at `temperature`."""

    temperature: Any = 1.0


class Thompson(Exploration):
    """Follows one head for a whole episode (Osband et al., 2016)."""

    def _combination(self) -> tuple[bool, float]:
        return True, 0.0


@dataclass
class UpperConfidenceBound(Exploration):
    """The heads' mean plus `coef` standard deviations (Chen et al., 2017)."""

    coef: NonNegative = 1.0

    def _combination(self) -> tuple[bool, float]:
        return False, self.coef


EXPLORATIONS: dict[str, type[Exploration]] = {
    "epsilon": EpsilonGreedy,
    "boltzmann": Boltzmann,
    "thompson": Thompson,
    "ucb": UpperConfidenceBound,
    "greedy": Exploration,
}


def consensus(q_values: np.ndarray, legal: np.ndarray, vote: bool) -> np.ndarray:
    """The legal action with the best mean over heads, among those with the most votes if `vote`. -> [envs, branches]"""
    q_values = np.where(legal[:, None], q_values, -np.inf)
    mean = q_values[:, 0] if q_values.shape[1] == 1 else q_values.mean(axis=1)
    if vote:
        votes = (q_values.argmax(axis=-1)[..., None] == np.arange(q_values.shape[-1])).sum(axis=1)
        mean = np.where(votes == votes.max(axis=-1, keepdims=True), mean, -np.inf)
    return mean.argmax(axis=-1)


GREEDY, RANDOM, ENTROPY = range(3)  # the entries of a tally
EPSILON, TEMPERATURE = range(2)  # the rows of `levels`


class Choosing(NamedTuple):
    """The settings that `draw_actions` reads, and the arrays that it writes."""

    combination: tuple[bool, float]
    levels: np.ndarray  # [2, envs]
    # These are outputs.
    probabilities: np.ndarray
    tally: np.ndarray
    action_counts: np.ndarray


@kernel()
def combine_heads(q_values: np.ndarray, episode_heads: np.ndarray, follows_one: bool, deviations: float) -> np.ndarray:
    """Each env's own head if `follows_one`, or else the heads' mean, plus `deviations` standard deviations."""
    n_envs, n_heads, n_branches, n_actions = q_values.shape
    scores = np.empty((n_envs, n_branches, n_actions), np.float32)
    for env in range(n_envs):
        for branch in range(n_branches):
            for action in range(n_actions):
                by_head = q_values[env, :, branch, action]
                score = by_head[episode_heads[env] % n_heads] if follows_one else by_head.mean()
                scores[env, branch, action] = score + deviations * by_head.std() if deviations else score
    return scores


@kernel()
def draw_actions(
    generator: Generator, q_values: np.ndarray, legal: np.ndarray, episode_heads: np.ndarray, choosing: Choosing
) -> np.ndarray:
    """Draw an action for each env and branch, each with its own coin. -> [envs, branches]"""
    combination, levels, probabilities, tally, action_counts = choosing
    n_envs, n_branches, n_actions = legal.shape
    if len(q_values) != n_envs or len(episode_heads) != n_envs or q_values.shape[2:] != legal.shape[1:]:
        raise ValueError("the Q-values are not shaped as the actions are")
    scores = combine_heads(q_values, episode_heads, *combination)
    actions = np.empty((n_envs, n_branches), np.int64)
    for env in range(n_envs):
        for branch in range(n_branches):
            allowed, policy, epsilon = legal[env, branch], probabilities[env, branch], levels[EPSILON, env]
            best = _softmax(scores[env, branch], allowed, levels[TEMPERATURE, env], policy)
            n_legal = 0
            for action in range(n_actions):
                n_legal += allowed[action]

            explores, remaining, chosen = uniform(generator) < epsilon, uniform(generator), best
            for action in range(n_actions):
                share = allowed[action] / n_legal if explores else policy[action]
                if share > 0 and remaining >= 0:
                    chosen = action
                    remaining -= share
                policy[action] = (1 - epsilon) * policy[action] + epsilon * allowed[action] / n_legal
                if policy[action] > 0:
                    tally[ENTROPY] -= policy[action] * np.log(policy[action])
            actions[env, branch] = chosen
            action_counts[env, branch, chosen] += 1
            tally[RANDOM if explores or chosen != best else GREEDY] += 1
    return actions


@kernel(entry=False)
def _softmax(scores: np.ndarray, legal: np.ndarray, temperature: float, policy: np.ndarray) -> int:
    """Write the softmax over the legal actions to `policy`, and return the best of them."""
    best = 0
    for action in range(len(scores)):
        if legal[action] and (not legal[best] or scores[action] > scores[best]):
            best = action
    total = 0.0
    for action in range(len(scores)):
        policy[action] = action == best
        if temperature > 0 and legal[action]:
            policy[action] = np.exp((scores[action] - scores[best]) / temperature)
        total += policy[action]
    for action in range(len(scores)):
        policy[action] /= total
    return best
