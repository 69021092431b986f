"""The DQN family's usual collector, in which all envs take each step together.

On the fused engine a step is chosen and stored in one compiled call each, and while no callback is due whole stretches
of training run in one loop. Warm-up and anything that a user has overridden go through SB3's hooks, with the same
results.
"""

from functools import cached_property

from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.collectors.base import Collector
from sb3_ext.collectors.callbacks import CallbackSchedule
from sb3_ext.collectors.compiled import CompiledStep
from sb3_ext.collectors.stretches import Stretches
from sb3_ext.envs.stepping import Stepping
from sb3_ext.learners.fused_q import FusedQLearner
from sb3_ext.rules.overrides import is_replaced


class LockstepCollector(Collector):
    """SB3's loop. Callbacks see its locals, so the names in `collect` are SB3's."""

    _schedule: CallbackSchedule | None = None
    _compiled: CompiledStep | None = None
    _stretches: Stretches | None = None
    _may_compile = False

    @cached_property
    def _stepping(self) -> Stepping:
        return Stepping()

    def start(self) -> None:
        self._schedule = self._compiled = self._stretches = None
        self._stepping = Stepping()

    def run_stretch(self, log_interval: int | None) -> None:
        if self._stretches and not self.learners.checks.each_step:
            self._stretches.run(self._compiled_step, log_interval)

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: buffers.ReplayBuffer,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        model, schedule, checks = self.model, self._schedule, self.learners.checks
        callback.on_rollout_start()
        if schedule is None or checks.each_step:  # only a user's code brings another callback or env, or patches one
            schedule = self._schedule = CallbackSchedule(callback, checks)
            self._step_envs = self._stepping.of(env)
            self._may_compile = not (
                is_replaced(model, "_store_transition") or is_replaced(model, "_update_info_buffer")
            )
            if not checks.each_step and Stretches.suit(model):
                self._stretches = Stretches(self, schedule, self._step_envs)
        compiled = self._compiled_step() if replay_buffer is model.replay_buffer else None
        num_collected_episodes, continue_training, action_noise = 0, True, None

        for num_collected_steps in range(1, train_freq.frequency + 1):
            if compiled and checks.each_step and not compiled.learner.can_act():
                compiled = None
            if compiled and (model.num_timesteps >= learning_starts or model.warm_up_with_policy):
                actions = buffer_actions = compiled.act()
            else:
                actions, buffer_actions = model._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = self._step_envs(actions)
            model.num_timesteps += env.num_envs

            if model.num_timesteps >= schedule.due:
                if not schedule.on_step(locals(), model):
                    return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
                idx, done = env.num_envs - 1, dones[-1]  # as SB3's loop over the envs leaves them for the next step
                if compiled and not compiled.replay.can_store():
                    compiled = None

            if compiled:
                may_have_ended = compiled.store(new_obs, buffer_actions, rewards, dones, infos)
            else:
                may_have_ended = True
                model._update_info_buffer(infos, dones)
                model._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            num_collected_episodes += self.end_step(dones if may_have_ended else (), log_interval)
        callback.on_rollout_end()
        return RolloutReturn(train_freq.frequency * env.num_envs, num_collected_episodes, continue_training)

    def _compiled_step(self) -> CompiledStep | None:
        learner, last = self.learners.current, self._compiled
        if not (self._may_compile and isinstance(learner, FusedQLearner) and (replay := self.replay.compiled())):
            return None
        if not (last and last.learner is learner and last.replay is replay):
            fits = CompiledStep.fits(learner, self.behaviour, replay)
            self._compiled = CompiledStep(self.model, learner, self.behaviour, replay) if fits else None
        return self._compiled
