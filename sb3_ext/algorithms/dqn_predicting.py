"""How the DQN family answers `predict`."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.algorithms.engine_choice import EngineChoice
from sb3_ext.algorithms.off_policy import OffPolicyExtension
from sb3_ext.engine.torch_q import TorchQEngine
from sb3_ext.errors import InputError
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.policies.explorer import Explorer
from sb3_ext.policies.prediction import as_batch, rows_of
from sb3_ext.rules.exploration import consensus
from sb3_ext.rules.overrides import is_replaced

State = tuple[np.ndarray, ...] | None
_PREDICTING_METHODS = ("predict", "_predict", "obs_to_tensor")


class DQNPredicting(OffPolicyExtension, EngineChoice):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_actions", "_explorer", "_average_engine")

    policy: DQNPolicy
    n_heads: int
    head_aggregation: str
    exploration_rate: float
    _actions: ActionLayout
    _explorer: Explorer
    _average_engine: TorchQEngine | None = None  # for the average that `evaluation_tau` keeps

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """As SB3's, with masks as in sb3-contrib. An ensemble that explores keeps each episode's head in `state`."""
        observations, is_batch = as_batch(self.policy, observation)
        envs = self._envs_like(observations)
        legal = self._explorer.exists[envs]
        if action_masks is not None:
            legal = legal & self._actions.legal(action_masks)
            for row in np.flatnonzero(~legal.any(axis=-1).all(axis=-1)):
                raise InputError(f"action_masks allows no action for env {row}")

        if self._policy_chooses and action_masks is None:
            chosen, state = self.policy.predict(observations, state, episode_start, deterministic)
            one_hot = np.eye(legal.shape[-1], dtype=np.float32)
            q_values = one_hot[self._actions.to_indices(chosen.reshape(len(envs), 1, -1))]
        else:
            q_values = self._q_values(observations, explores=not deterministic)
        if deterministic:
            indices = consensus(q_values, legal, vote=self.head_aggregation == "vote")
        else:
            heads = self._draw_heads(len(envs))
            if self.n_heads > 1:
                if state is not None:
                    heads = state[0] if episode_start is None else np.where(episode_start, heads, state[0])
                state = (heads,)
            if self._explorer.follows_exploration_rate:
                self._explorer.epsilons.fill(self.exploration_rate)
            indices, _ = self._explorer.choose(q_values, legal, heads, envs)
        actions = self._actions.to_env(indices)
        return actions if is_batch else actions.squeeze(axis=0), state

    def head_q_values(self, observation: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """Each ensemble head's Q-values, whose spread measures uncertainty: [heads, actions], or a batch of those.

        As in `q_net(obs)`, branches lie end to end and a task's padded actions are -inf.
        """
        observations, is_batch = as_batch(self.policy, observation)
        exists = self._explorer.exists[self._envs_like(observations)]
        q_values = np.where(exists[:, None], self._q_values(observations, explores=False), -np.inf)
        q_values = q_values[:, :, self._actions.exists]
        return q_values if is_batch else q_values[0]

    def _envs_like(self, observations: Any) -> np.ndarray:
        """For each observation, the env whose actions and exploration it takes."""
        return np.arange(rows_of(observations)) % len(self._explorer.exists)

    def _q_values(self, observations: Any, explores: bool) -> np.ndarray:
        if self.policy.training:
            self.policy.set_training_mode(False)
        average = None if explores else self.target_networks.evaluation_network
        if average is not None:
            if self._average_engine is None or not self._average_engine.can_train():
                self._average_engine = TorchQEngine(self.policy)
            return self._average_engine.q_values(observations, noisy=False, network=average)
        return self._acting_engine().q_values(observations, noisy=explores)

    @property
    def _policy_chooses(self) -> bool:
        """Whether the user's policy has its own way from an observation to an action."""
        policy = self.policy
        return is_replaced(policy.q_net, "_predict") or any(is_replaced(policy, name) for name in _PREDICTING_METHODS)

    def _draw_heads(self, count: int) -> np.ndarray:
        return np.random.randint(self.n_heads, size=count)
