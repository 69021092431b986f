"""The behaviour policy of the DQN family: how a model chooses its envs' actions while it trains."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.envs.masks import masks_after_step, no_legal_action, read_masks
from sb3_ext.envs.observations import Info
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.policies.explorer import Explorer
from sb3_ext.rules.overrides import is_replaced

_PREDICTING_METHODS = ("predict", "_predict", "obs_to_tensor")


class Behaviour:
    """Explores among the actions that each env allows. In an ensemble, an env follows one head for each episode.

    :param episode_heads: each env's head, which is kept up to date in place
    """

    def __init__(self, explorer: Explorer, layout: ActionLayout, n_heads: int, episode_heads: np.ndarray) -> None:
        self.explorer, self.layout, self.n_heads, self.episode_heads = explorer, layout, n_heads, episode_heads
        self.start(None)

    def start(self, masked_env: VecEnv | None) -> None:
        """Begin a call of `learn`. `masked_env` is the env, if it has action masks."""
        self._masked_env, self.uses_masks = masked_env, masked_env is not None
        self._legal: np.ndarray | None = None
        self.uses_predict: bool | None = None  # whether a user's `predict` chooses; None until that is looked up
        self.seconds = 0.0  # spent choosing actions

    def set_exploration_rate(self, rate: float) -> None:
        """Explore at SB3's rate, unless the rule has an epsilon of its own."""
        if self.explorer.follows_exploration_rate:
            self.explorer.epsilons.fill(rate)

    def act(self, q_values: np.ndarray | None) -> np.ndarray:
        """Choose every env's action: uniformly at random without `q_values`."""
        return self.layout.to_env(self.explorer.collect(q_values, self.legal(), self.episode_heads))

    def legal(self) -> np.ndarray:
        """The actions that the envs allow in their present states, as [envs, branches, actions]."""
        if self._masked_env is None:
            return self.explorer.exists
        if self._legal is None:
            self._legal = read_legal(self._masked_env, self.layout)
        return self._legal

    def follow(self, dones: np.ndarray, infos: Sequence[Info]) -> np.ndarray | None:
        """Take note of a step. Where masks apply, return what is legal in the states that it led to."""
        draw_new_heads(self.episode_heads, dones, self.n_heads)
        if not self.uses_masks:
            return None
        self._legal = None
        return legal_after_step(self.legal(), self.layout, dones, infos)

    def draw_heads(self, count: int) -> np.ndarray:
        return np.random.randint(self.n_heads, size=count)


def draw_new_heads(episode_heads: np.ndarray, dones: np.ndarray, n_heads: int) -> None:
    """Give each env whose episode has ended a head for its next one."""
    if n_heads > 1 and dones.any():
        episode_heads[dones] = np.random.randint(n_heads, size=dones.sum())


def read_legal(env: VecEnv, layout: ActionLayout) -> np.ndarray:
    """Read the envs' masks as [envs, branches, actions]. An env that allows nothing is an error."""
    legal = layout.legal(read_masks(env))
    for slot in np.flatnonzero(~legal.any(axis=-1).all(axis=-1)):
        raise no_legal_action(env, int(slot))
    return legal


def legal_after_step(legal: np.ndarray, layout: ActionLayout, dones: np.ndarray, infos: Sequence[Info]) -> np.ndarray:
    """`legal`, but with the final state's actions for an env that has been reset since its step."""
    return layout.legal(masks_after_step(legal[:, layout.exists], dones, infos))


def chooses_itself(policy: DQNPolicy) -> bool:
    """Whether a user's policy has its own way from an observation to an action."""
    return is_replaced(policy.q_net, "_predict") or any(is_replaced(policy, name) for name in _PREDICTING_METHODS)
