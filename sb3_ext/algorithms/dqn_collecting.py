"""How the DQN family collects: exploring, following masks, and storing what happened."""

from time import perf_counter
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.dqn_diagnostics import Stopwatch
from sb3_ext.algorithms.dqn_predicting import DQNPredicting
from sb3_ext.envs.lean import record_final_masks
from sb3_ext.envs.masks import masks_after_step, no_legal_action, read_masks
from sb3_ext.envs.probing import offers
from sb3_ext.errors import OptionError
from sb3_ext.networks.q_network import QNetwork
from sb3_ext.policies.explorer import Explorer
from sb3_ext.rules.exploration import Exploration
from sb3_ext.rules.overrides import is_replaced


class DQNCollecting(DQNPredicting):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_legal",)

    exploration_schedule: Schedule
    exploration_fraction: float
    exploration_initial_eps: float
    exploration_final_eps: float
    _stopwatch: Stopwatch
    _uses_masks = False
    _legal: np.ndarray | None = None  # in the envs' present states
    _episode_heads: np.ndarray  # the ensemble head that each env drew for its episode

    @property
    def task_names(self) -> list[str]:
        return []

    @property
    def _env_tasks(self) -> np.ndarray:
        return np.zeros(self.n_envs, np.int64)

    @property
    def _predicts_itself(self) -> bool:
        """Whether a user's `predict` or `_predict` is in play."""
        return is_replaced(self, "predict") or self._policy_chooses

    def _find_masks(self) -> None:
        if self.env is not None:
            self._uses_masks = self._env_has_masks()
            if self._uses_masks:
                record_final_masks(self.env)
        if self._uses_masks and not self._has_our_buffer:
            raise OptionError("replay_buffer_class", "cannot store the env's action masks, which targets need")

    def _env_has_masks(self) -> bool:
        return self.env is not None and offers(self.env, "action_masks")

    def _setup_exploration(self, rule: Exploration) -> None:
        network = self.policy.q_net
        exists = network.exists.cpu().numpy() if isinstance(network, QNetwork) else self._actions.exists[None]
        self._explorer = Explorer(rule, self._env_tasks, self.task_names, exists)
        self._explorer.reschedule(self._clocks())
        if len(getattr(self, "_episode_heads", ())) != self.n_envs:
            self._episode_heads = np.zeros(self.n_envs, np.int64)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        used_masks = self._uses_masks
        self._find_masks()
        if self._uses_masks != used_masks:  # `set_env` brought them, or took them away
            self._adopt_replay_buffer()
        self._explorer.check_envs()
        self._legal, self._stopwatch = None, Stopwatch()
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._explorer.reschedule(self._clocks())
        self._update_exploration()
        return total_timesteps, callback

    def _update_exploration(self) -> None:
        explorer = self._explorer
        if not explorer.is_constant:
            explorer.reschedule(self._clocks())
        decay_steps = getattr(explorer.rule, "decay_steps", None)
        if not explorer.follows_exploration_rate:
            self.exploration_rate = sum(explorer.epsilons.tolist()) / len(explorer.epsilons)
        elif decay_steps is None:
            remaining = self._current_progress_remaining
            is_over = remaining == 1 and self.exploration_fraction == 0  # where SB3's schedule would be 0 / 0
            self.exploration_rate = self.exploration_final_eps if is_over else self.exploration_schedule(remaining)
        else:
            change = self.exploration_final_eps - self.exploration_initial_eps
            self.exploration_rate = self.exploration_initial_eps + change * min(self.num_timesteps / decay_steps, 1)

    def _explores(self, q_values: np.ndarray | None) -> np.ndarray:
        explorer = self._explorer
        if explorer.follows_exploration_rate:
            explorer.epsilons.fill(self.exploration_rate)
        return explorer.collect(q_values, self._legal_now(), self._episode_heads)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        start = perf_counter()
        if self.num_timesteps < self._random_steps(learning_starts):
            actions = self._actions.to_env(self._explores(None))
        elif (engine := self._acting_engine()).name == "torch" and self._predicts_itself:
            masks = {"action_masks": self._legal_now()[:, self._actions.exists]} if self._uses_masks else {}
            state = (self._episode_heads,) if self.n_heads > 1 else None
            actions, _ = self.predict(self._last_obs, state, deterministic=False, **masks)  # type: ignore[arg-type]
        else:
            actions = self._actions.to_env(self._explores(engine.q_values(self._last_obs, noisy=True)))
        self._stopwatch.acting += perf_counter() - start
        return actions, actions

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._episode_heads = self._draw_heads(self.n_envs)

    def _store_transition(
        self,
        replay_buffer: buffers.ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        dones = np.asarray(dones, bool)  # SB3 takes any truth values
        if self._vec_normalize_env is None and type(new_obs) is np.ndarray and True not in dones.tolist():
            # The common step has nothing to un-normalise or patch, so it needs none of SB3's copies.
            replay_buffer.add(self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._store_next_state(replay_buffer, self._after_env_step(dones, infos), dones, infos)

    def _store_next_state(
        self, buffer: Any, legal: np.ndarray | None, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        if legal is not None:
            buffer.annotate_newest("next_legal", legal)

    def _legal_now(self) -> np.ndarray:
        if not self._uses_masks:
            return self._explorer.exists
        if self._legal is None:
            assert isinstance(self.env, VecEnv)
            self._legal = self._actions.legal(read_masks(self.env))
            for slot in np.flatnonzero(~self._legal.any(axis=-1).all(axis=-1)):
                self._legal = None
                raise no_legal_action(self.env, int(slot))
        return self._legal

    def _after_env_step(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray | None:
        """Draw heads for new episodes. Returns what is legal in the states that the step led to, if masks apply."""
        if self.n_heads > 1 and dones.any():
            self._episode_heads[dones] = np.random.randint(self.n_heads, size=dones.sum())
        if not self._uses_masks:
            return None
        self._legal = None
        return self._actions.legal(masks_after_step(self._legal_now()[:, self._actions.exists], dones, infos))
