"""The collector of DDPG, TD3 and SAC on the fused engine.

It is SB3's loop with all of its hooks, less what would cost more than a step: switching training modes, copying
infos, and calling callbacks that are not due.
"""

from typing import Any, Protocol

from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.collectors.base import OffPolicyModel
from sb3_ext.collectors.callbacks import CallbackSchedule
from sb3_ext.envs.stepping import Stepping
from sb3_ext.learners.base import Checks


class ExploringModel(OffPolicyModel, Protocol):
    """An off-policy model whose actor may explore by gSDE."""

    actor: Any
    use_sde: bool
    sde_sample_freq: int


class ActorCriticCollector:
    """Steps a model's envs together. Callbacks see the locals of `collect`, so the names there are SB3's."""

    def __init__(self, model: ExploringModel, checks: Checks) -> None:
        self._model, self._checks = model, checks
        self.start()

    def start(self) -> None:
        """`learn` is about to begin, perhaps with another callback or env."""
        self._schedule: CallbackSchedule | None = None
        self._stepping = Stepping()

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
        model, schedule, n_envs = self._model, self._schedule, env.num_envs
        assert train_freq.frequency > 0, "Should at least collect one step or episode."
        assert n_envs == 1 or train_freq.unit is TrainFrequencyUnit.STEP, "Episodic training needs a single env."
        if model.use_sde:
            model.actor.reset_noise(n_envs)
        callback.on_rollout_start()
        if schedule is None or self._checks.each_step:  # only a user's code brings another callback or env
            schedule = self._schedule = CallbackSchedule(callback, self._checks)
            self._step_envs = self._stepping.of(env)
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

            model._update_info_buffer(infos, dones)
            model._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()
            for idx, done in enumerate(dones):
                if done:
                    num_collected_episodes += 1
                    model._episode_num += 1
                    if action_noise is not None:
                        action_noise.reset(**{"indices": [idx]} if n_envs > 1 else {})
                    if log_interval is not None and model._episode_num % log_interval == 0:
                        model.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training)
