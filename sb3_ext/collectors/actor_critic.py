"""The collector of DDPG, TD3 and SAC on the fused engine.

It is SB3's loop with all of its hooks, less what would cost more than a step: switching training modes, copying
infos, and calling callbacks that are not due. While no hook is the user's and no callback is due, whole stretches of
rollouts and updates run in one loop, with the same results.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from torch.optim import Optimizer

from sb3_ext.collectors.base import OffPolicyModel
from sb3_ext.collectors.callbacks import CallbackSchedule
from sb3_ext.collectors.stretches import LONGEST_STRETCH, Stretches
from sb3_ext.engine.kernels import q_replay
from sb3_ext.envs.observations import Info
from sb3_ext.envs.probing import runs_users_code
from sb3_ext.envs.stepping import Stepping
from sb3_ext.learners.actor_critic import ActorCriticLearner
from sb3_ext.learners.base import LearnerChoice
from sb3_ext.learners.fused_actor_critic import FusedActorCriticLearner
from sb3_ext.learners.replay import CompiledReplay, ReplaySource
from sb3_ext.rules.overrides import is_replaced

_STORING_HOOKS = ("_store_transition", "_update_info_buffer")


class ActorCriticModel(OffPolicyModel, Protocol):
    """What the collector needs besides SB3's hooks: gSDE's settings, and for a stretch the rest of `learn`'s loop."""

    actor: Any
    use_sde: bool
    sde_sample_freq: int
    batch_size: int
    gradient_steps: int

    def train(self, gradient_steps: int, batch_size: int) -> None: ...

    def _trains_steadily(self) -> bool: ...

    def _train_as_before(self, learner: FusedActorCriticLearner, gradient_steps: int) -> None: ...

    def _record_training(self, learner: ActorCriticLearner) -> None: ...

    def _optimizers(self) -> list[Optimizer]: ...

    def _update_learning_rate(self, optimizers: list[Optimizer]) -> None: ...


class ActorCriticCollector:
    """Steps a model's envs together. Callbacks see the locals of `collect`, so the names there are SB3's."""

    def __init__(
        self, model: ActorCriticModel, learners: LearnerChoice[ActorCriticLearner], replay: ReplaySource
    ) -> None:
        self._model, self._learners, self._replay = model, learners, replay
        self.start()

    def start(self) -> None:
        """`learn` is about to begin, perhaps with another callback or env."""
        self._schedule: CallbackSchedule | None = None
        self._stepping, self._may_stretch = Stepping(), False

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: buffers.ReplayBuffer,
        action_noise: ActionNoise | None,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        """Take the steps or the episodes of `train_freq`, as SB3's `collect_rollouts` does."""
        model, schedule, checks, n_envs = self._model, self._schedule, self._learners.checks, env.num_envs
        assert train_freq.frequency > 0, "Should at least collect one step or episode."
        assert n_envs == 1 or train_freq.unit is TrainFrequencyUnit.STEP, "Episodic training needs a single env."
        if schedule and self._may_stretch and not checks.each_step and model.num_timesteps > learning_starts:
            self._run_stretch(schedule, train_freq.frequency, n_envs, action_noise, log_interval)
        if model.use_sde:
            model.actor.reset_noise(n_envs)
        callback.on_rollout_start()
        if schedule is None or checks.each_step:  # only a user's code brings another callback or env
            schedule = self._schedule = CallbackSchedule(callback, checks)
            self._step_envs = self._stepping.of(env)
            self._may_stretch = not checks.each_step and self._suits_stretches(env, train_freq)
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True

        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if model.use_sde and model.sde_sample_freq > 0 and num_collected_steps % model.sde_sample_freq == 0:
                model.actor.reset_noise(n_envs)
            actions, buffer_actions = model._sample_action(learning_starts, action_noise, n_envs)
            new_obs, rewards, dones, infos = self._step_envs(actions)
            model.num_timesteps += n_envs
            num_collected_steps += 1
            if model.num_timesteps >= schedule.due and not schedule.on_step(locals(), model):
                return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, False)
            idx, done = n_envs - 1, dones[-1]  # as SB3's loop over the envs leaves them for the next step

            model._update_info_buffer(infos, dones)
            model._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            num_collected_episodes += self._end_step(dones, action_noise, log_interval)
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training)

    def _end_step(
        self, dones: Sequence[object] | np.ndarray, action_noise: ActionNoise | None, log_interval: int | None
    ) -> int:
        """Advance the model's schedules, targets and logs after a step is stored. Return how many episodes it ended."""
        model, n_ended = self._model, 0
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
        for env, done in enumerate(dones):
            if done:
                n_ended += 1
                model._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**{"indices": [env]} if len(dones) > 1 else {})
                if log_interval is not None and model._episode_num % log_interval == 0:
                    model.dump_logs()
        return n_ended

    # Stretches

    def _suits_stretches(self, env: VecEnv, train_freq: TrainFreq) -> bool:
        has_stock_hooks = Stretches.suit(self._model) and not any(is_replaced(self._model, h) for h in _STORING_HOOKS)
        return has_stock_hooks and train_freq.unit is TrainFrequencyUnit.STEP and not runs_users_code(env)

    def _run_stretch(
        self, schedule: CallbackSchedule, n_steps: int, n_envs: int, noise: ActionNoise | None, log_interval: int | None
    ) -> None:
        """Collect and train until something is due, and leave at least one rollout for SB3's loop."""
        model, learner, checks = self._model, self._learners.current, self._learners.checks
        last_start = min(model._total_timesteps, schedule.quiet_until()) - n_steps * n_envs
        n_updates = model.gradient_steps if model.gradient_steps >= 0 else n_steps * n_envs
        if not (isinstance(learner, FusedActorCriticLearner) and n_updates and model.num_timesteps < last_start):
            return
        replay, deadline = self._replay.compiled(), perf_counter() + LONGEST_STRETCH
        is_steady = model._trains_steadily() and learner.can_repeat(replay)
        replay = replay if replay and replay.samples_observations else None
        checked_each_update, checks.each_update = checks.each_update, False
        try:
            while model.num_timesteps < last_start and perf_counter() < deadline:
                if model.use_sde:
                    model.actor.reset_noise(n_envs)
                for step in range(n_steps):
                    if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                        model.actor.reset_noise(n_envs)
                    dones = self._take_step(learner, noise, schedule, replay)
                    if len(dones):
                        self._log_repeated_updates(learner)
                    if len(dones) or not is_steady:
                        self._end_step(dones, noise, log_interval)
                if is_steady:
                    model._train_as_before(learner, n_updates)
                else:
                    model.train(n_updates, model.batch_size)
        finally:
            checks.each_update = checked_each_update
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            self._log_repeated_updates(learner)

    def _take_step(
        self,
        learner: FusedActorCriticLearner,
        noise: ActionNoise | None,
        schedule: CallbackSchedule,
        replay: CompiledReplay | None,
    ) -> Sequence[object] | np.ndarray:
        """Act, step and store. Return the dones, or nothing if no episode has ended."""
        model = self._model
        assert model._last_obs is not None and model.replay_buffer is not None
        actions, scaled = learner.act(model._last_obs, noise)
        new_obs, rewards, dones, infos = self._step_envs(actions)
        model.num_timesteps += len(actions)
        for observe in schedule.observers:
            observe(new_obs, rewards, dones, infos)
        if replay and _stores(replay, model._last_obs, new_obs, scaled, rewards, dones, infos):
            model._last_original_obs, model._last_obs = model._last_obs, new_obs
            return ()
        model._update_info_buffer(infos, dones)
        model._store_transition(model.replay_buffer, scaled, new_obs, rewards, dones, infos)
        return dones if any(dones) else ()

    def _log_repeated_updates(self, learner: FusedActorCriticLearner) -> None:
        """Log what `train` would have."""
        if learner.has_means:
            self._model._update_learning_rate(self._model._optimizers())
            self._model._record_training(learner)


def _stores(
    replay: CompiledReplay,
    before: Any,
    after: Any,
    actions: np.ndarray,
    rewards: Any,
    dones: Any,
    infos: Sequence[Info],
) -> bool:
    """Store a step in one kernel and say so, unless an episode has ended or the env gives what no kernel takes."""
    for info in infos:
        if "episode" in info:
            return False
    if not (type(rewards) is type(dones) is np.ndarray and before.dtype == after.dtype == np.float32):
        return False
    with replay.lock:
        return q_replay.store(replay.for_storing, before, after, actions, rewards, dones, False)
