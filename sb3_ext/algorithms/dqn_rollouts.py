"""The DQN family's collection loop. Callbacks see the locals of SB3's loop, so the names here are SB3's.

On small networks the interpreter is most of the cost, so an ordinary step takes the fused engine's shortcuts. Warm-up,
an episode's end and anything that a user has overridden go through SB3's methods, with the same results.
"""

from time import perf_counter
from typing import Any, ClassVar

import numba
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.dqn_collecting import DQNCollecting
from sb3_ext.engine.kernels.q_shortcuts import explore, store
from sb3_ext.engine.shortcuts import Shortcuts
from sb3_ext.replay.batch import Batch

_STEP = TrainFrequencyUnit.STEP


class DQNRollouts(DQNCollecting):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_shortcuts", "_may_take_shortcuts")
    _shortcuts: Shortcuts | None = None
    _may_take_shortcuts = False

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._shortcuts = None
        self._may_take_shortcuts = (
            isinstance(self.observation_space, spaces.Box)
            and isinstance(self.action_space, spaces.Discrete)
            and isinstance(self._last_obs, np.ndarray)
            and self._last_obs.dtype in (np.float32, np.float64)
            and (self.action_space.start, self.action_space.dtype) == (0, "int64")
            and not (self._predicts_itself or self._overridden("_store_transition", "_update_info_buffer"))
        )
        return total_timesteps, callback

    def _current_shortcuts(self) -> Shortcuts | None:
        last = self._shortcuts
        if last and (self._is_sealed or (self._is_alone and last.engine is self._engine and last.can_store())):
            return last
        if not self._may_take_shortcuts or self._vec_normalize_env is not None:
            return None
        engine, buffer, heads = self._engine, self.replay_buffer, self._episode_heads
        if not (self._shortcuts and self._shortcuts.are_for(engine, buffer, heads)):
            applies = Shortcuts.apply(engine, self._explorer, buffer)
            self._shortcuts = Shortcuts(engine, self._explorer, buffer, heads) if applies else None
        return self._shortcuts

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: buffers.ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        if train_freq.unit is not _STEP or train_freq.frequency < 1 or action_noise is not None:
            arguments = env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
            return super().collect_rollouts(*arguments)
        if self._engine.needs_modes:
            self.policy.set_training_mode(False)
        if is_watched := not self._is_alone:
            callback.on_rollout_start()
        shortcuts = self._current_shortcuts() if replay_buffer is self.replay_buffer else None
        num_collected_episodes, continue_training = 0, True

        for num_collected_steps in range(1, train_freq.frequency + 1):
            if shortcuts and is_watched and not shortcuts.engine.can_act():
                shortcuts = None
            if shortcuts and (self.num_timesteps >= learning_starts or self.warm_up_with_policy):
                actions = buffer_actions = self._explore_quickly(shortcuts)
            else:
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += env.num_envs
            if is_watched:
                callback.update_locals(locals())
                if not callback.on_step():
                    return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
                idx, done = env.num_envs - 1, dones[-1]  # as SB3's loop over the envs leaves them for the next step
                if shortcuts and not shortcuts.can_store():
                    shortcuts = None

            n_ended = 0
            if shortcuts and self._store_quickly(shortcuts, buffer_actions, new_obs, rewards, dones, infos):
                self._last_original_obs, self._last_obs = self._last_obs, new_obs  # type: ignore[assignment]
            else:
                self._update_info_buffer(infos, dones)
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
                n_ended = sum(map(bool, dones))
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            if n_ended:
                num_collected_episodes += self._count_episodes(n_ended, log_interval)
        if is_watched:
            callback.on_rollout_end()
        return RolloutReturn(train_freq.frequency * env.num_envs, num_collected_episodes, continue_training)

    def _count_episodes(self, n_ended: int, log_interval: int | None) -> int:
        for _ in range(n_ended):
            self._episode_num += 1
            if log_interval is not None and self._episode_num % log_interval == 0:
                self.dump_logs()
        return n_ended

    def _explore_quickly(self, shortcuts: Shortcuts) -> Any:
        start = perf_counter()
        for noise in shortcuts.noise:
            noise.normal_()
        epsilon = max(float(self.exploration_rate), 0.0) if self._explorer.follows_exploration_rate else -1.0
        with shortcuts.lock:
            explore(shortcuts.acting, self._last_obs, epsilon, shortcuts.actions)  # type: ignore[arg-type]
        self._stopwatch.acting += perf_counter() - start
        return shortcuts.actions.copy()

    def _store_quickly(
        self, shortcuts: Shortcuts, actions: Any, new_obs: Any, rewards: Any, dones: Any, infos: list[dict[str, Any]]
    ) -> bool:
        for info in infos:
            if "episode" in info:
                return False
        try:
            with shortcuts.lock:
                return store(shortcuts.storing, self._last_obs, new_obs, actions, rewards, dones)  # type: ignore[arg-type]
        except (numba.TypingError, NotImplementedError):  # the env gives lists, or arrays that the kernel cannot take
            self._shortcuts, self._may_take_shortcuts = None, False
            return False

    def _draw(self, batch_size: int) -> Batch:
        if (shortcuts := self._current_shortcuts()) is None:
            return super()._draw(batch_size)
        self._share_gamma()
        return shortcuts.draw(batch_size, self._clocks)
