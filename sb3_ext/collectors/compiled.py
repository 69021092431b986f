"""Choosing and storing a step of the DQN family in one compiled call each, with the bits of the model's hooks."""

from time import perf_counter
from typing import Any

import numba
import numpy as np
from gymnasium import spaces

from sb3_ext.collectors.base import QModel
from sb3_ext.collectors.behaviour import Behaviour
from sb3_ext.engine.kernels import q_replay
from sb3_ext.engine.kernels.launch import pack
from sb3_ext.envs.normalizing import CompiledNormalizer
from sb3_ext.envs.observations import Info, Observations, copied, set_rows
from sb3_ext.learners.fused_q import FusedQLearner
from sb3_ext.learners.replay import CompiledReplay


class CompiledStep:
    """Stands in for a model's `_sample_action`, `_update_info_buffer` and `_store_transition`."""

    def __init__(self, model: QModel, learner: FusedQLearner, behaviour: Behaviour, replay: CompiledReplay) -> None:
        self.model, self.learner, self.replay, self.behaviour = model, learner, replay, behaviour
        explorer, observations = behaviour.explorer, model._last_obs
        self.actions, self._legal = np.zeros(len(explorer.exists), np.int64), explorer.exists.copy()
        choices = explorer.choosing(), explorer.follows_exploration_rate, self._legal, behaviour.episode_heads
        self._acting = pack(q_replay.Acting(replay.generator, learner.program(len(self.actions)), *choices))
        are_floats = isinstance(observations, np.ndarray) and observations.dtype in (np.float32, np.float64)
        self._are_features = are_floats and isinstance(replay.buffer.observation_space, spaces.Box)
        self._no_observations = np.zeros((len(self.actions), 0), np.float32)
        self._fits_the_env = True

    @staticmethod
    def fits(learner: FusedQLearner, behaviour: Behaviour, replay: CompiledReplay) -> bool:
        explorer = behaviour.explorer
        has_a_row_each = replay.buffer.n_envs == len(explorer.exists)
        return has_a_row_each and not explorer.has_own_scores and learner.takes_in_order(explorer.env_tasks)

    def act(self) -> np.ndarray:
        """Choose every env's action for the model's last observations."""
        if self.behaviour.uses_masks:
            self._legal[...] = self.behaviour.legal()
        observations: Any = self.model._last_obs
        self.choose(observations if self._are_features else self.learner.features(observations))
        return self.actions.copy()

    def choose(self, features: np.ndarray) -> None:
        """Fill `actions`."""
        start = perf_counter()
        for noise in self.learner.online_noise:
            noise.normal_()
        with self.replay.lock:
            q_replay.explore(self._acting, features, float(self.model.exploration_rate), self.actions)
        self.behaviour.seconds += perf_counter() - start

    def store(
        self, new_obs: Observations, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[Info]
    ) -> bool:
        """Store a step. False means that no episode has ended in it."""
        model, normalizer = self.model, self.replay.normalizer
        if normalizer is None:
            before, after, raw_rewards = model._last_obs, new_obs, rewards
        else:
            own = normalizer.normalizer
            before, after, raw_rewards = model._last_original_obs, copied(own.old_obs), own.old_reward
        raw_rewards, dones = np.asarray(raw_rewards), np.asarray(dones)  # an env may give lists
        is_ordinary = self._add(before, after, actions, raw_rewards, dones, False)
        if is_ordinary:
            for info in infos:
                if "episode" in info:
                    model._update_info_buffer(infos, dones)
                    break
        else:
            model._update_info_buffer(infos, dones)
            arrivals = _with_final_observations(after, dones, infos, normalizer) if self._fits_the_env else after
            if not self._add(before, arrivals, actions, raw_rewards, dones, True):
                model._store_transition(self.replay.buffer, actions, new_obs, rewards, dones, infos)
                return True
            self.replay.buffer.mark_time_limits(infos)
        model._last_original_obs, model._last_obs = before if normalizer is None else after, new_obs
        if not is_ordinary or self.behaviour.uses_masks:
            legal = self.behaviour.follow(np.asarray(dones, bool), infos)
            if legal is not None:
                self.replay.buffer.annotate_newest("next_legal", legal)
        return not is_ordinary

    def _add(
        self,
        before: Observations | None,
        after: Observations,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        has_finals: bool,
    ) -> bool:
        """Run the kernel, and say whether it has taken the step."""
        replay = self.replay
        if not self._fits_the_env:
            return False
        pair: Any = (before, after) if replay.stores_observations else (self._no_observations,) * 2
        try:
            with replay.lock:
                is_stored = q_replay.store(replay.for_storing, pair[0], pair[1], actions, rewards, dones, has_finals)
        except (numba.TypingError, NotImplementedError):  # the env gives arrays that no kernel takes
            is_stored = self._fits_the_env = False
        if is_stored and not replay.stores_observations:
            assert before is not None
            replay.buffer.storage.write(replay.buffer.newest_row, before, after, dones)
        return is_stored


def _with_final_observations(
    observations: Observations, dones: np.ndarray, infos: list[Info], normalizer: CompiledNormalizer | None
) -> Observations:
    """Put each ended episode's last observation in place of the next one's first, before normalisation as SB3 does."""
    arrivals = copied(observations)
    for env, done in enumerate(dones):
        if done and (final := infos[env].get("terminal_observation")) is not None:
            if normalizer and isinstance(arrivals, np.ndarray):
                arrivals[env] = final  # SB3 rounds it to the batch's type first
                final = arrivals[env]
            set_rows(arrivals, env, normalizer.normalizer.unnormalize_obs(final) if normalizer else final)
    return arrivals
