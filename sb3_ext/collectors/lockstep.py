"""The DQN family's usual collector, in which all envs take each step together.

On small networks the interpreter is most of the cost, so an ordinary step is chosen and stored in one compiled call
each. Warm-up, an episode's end and anything that a user has overridden go through SB3's hooks, with the same results.
"""

from collections.abc import Callable
from time import perf_counter
from typing import cast

import numba
import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.collectors.base import Collector, QModel
from sb3_ext.collectors.behaviour import Behaviour
from sb3_ext.collectors.callbacks import CallbackSchedule
from sb3_ext.engine.kernels import q_replay
from sb3_ext.engine.kernels.launch import pack
from sb3_ext.envs.lean import fast_step
from sb3_ext.envs.observations import Info
from sb3_ext.learners.fused_q import FusedQLearner
from sb3_ext.learners.replay import CompiledReplay
from sb3_ext.replay.storage import Observations
from sb3_ext.rules.overrides import is_replaced

EnvStep = Callable[[np.ndarray], tuple[Observations, np.ndarray, np.ndarray, list[Info]]]


class CompiledStep:
    """Chooses and stores the ordinary steps of one model, each in one kernel."""

    def __init__(self, learner: FusedQLearner, behaviour: Behaviour, replay: CompiledReplay) -> None:
        self.learner, self.replay, self._behaviour = learner, replay, behaviour
        explorer = behaviour.explorer
        self._actions = np.zeros(len(explorer.exists), np.int64)
        choices = explorer.choosing(), explorer.exists, behaviour.episode_heads
        self._acting = pack(q_replay.Acting(replay.arrays.generator, learner.program(len(self._actions)), *choices))

    @staticmethod
    def fits(learner: FusedQLearner, behaviour: Behaviour, replay: CompiledReplay) -> bool:
        explorer = behaviour.explorer
        has_a_row_each = replay.buffer.n_envs == len(explorer.exists)
        return has_a_row_each and not explorer.has_own_scores and learner.takes_in_order(explorer.env_tasks)

    def act(self, model: QModel) -> np.ndarray:
        start, behaviour = perf_counter(), self._behaviour
        for noise in self.learner.online_noise:
            noise.normal_()
        epsilon = max(float(model.exploration_rate), 0.0) if behaviour.explorer.follows_exploration_rate else -1.0
        with self.replay.lock:
            q_replay.explore(self._acting, model._last_obs, epsilon, self._actions)  # type: ignore[arg-type]
        behaviour.seconds += perf_counter() - start
        return self._actions.copy()

    def store(self, model: QModel, step: tuple[Observations, ...], infos: list[Info]) -> bool:
        """Store `step`, which is the new observations, actions, rewards and dones, unless it is no ordinary one."""
        for info in infos:
            if "episode" in info:
                return False
        with self.replay.lock:
            is_stored = q_replay.store(self.replay.packed, model._last_obs, *step)  # type: ignore[arg-type]
        if is_stored:
            model._last_original_obs, model._last_obs = model._last_obs, step[0]
        return is_stored


class LockstepCollector(Collector):
    """SB3's loop. Callbacks see its locals, so the names in `collect` are SB3's."""

    _schedule: CallbackSchedule | None = None
    _compiled: CompiledStep | None = None
    _may_compile = False

    def start(self) -> None:
        self._schedule = self._compiled = None
        self._may_compile = not any(
            is_replaced(self.model, hook) for hook in ("_store_transition", "_update_info_buffer")
        )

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
            self._step_envs = cast(EnvStep, fast_step(env))
        compiled = self._compiled_step() if replay_buffer is model.replay_buffer else None
        num_collected_episodes, continue_training, action_noise = 0, True, None

        for num_collected_steps in range(1, train_freq.frequency + 1):
            if compiled and checks.each_step and not compiled.learner.can_act():
                compiled = None
            if compiled and (model.num_timesteps >= learning_starts or model.warm_up_with_policy):
                actions = buffer_actions = compiled.act(model)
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

            try:
                is_stored = compiled and compiled.store(model, (new_obs, buffer_actions, rewards, dones), infos)
            except (numba.TypingError, NotImplementedError):  # the env gives lists, or arrays that no kernel takes
                compiled, is_stored, self._may_compile = None, False, False
            if not is_stored:
                model._update_info_buffer(infos, dones)
                model._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            num_collected_episodes += self.end_step(() if is_stored else dones, log_interval)
        callback.on_rollout_end()
        return RolloutReturn(train_freq.frequency * env.num_envs, num_collected_episodes, continue_training)

    def _compiled_step(self) -> CompiledStep | None:
        learner, last = self.learners.current, self._compiled
        if not (self._may_compile and isinstance(learner, FusedQLearner) and (replay := self.replay.compiled())):
            return None
        if not (last and last.learner is learner and last.replay is replay):
            observations = self.model._last_obs
            are_floats = isinstance(observations, np.ndarray) and observations.dtype in (np.float32, np.float64)
            fits = are_floats and CompiledStep.fits(learner, self.behaviour, replay)
            self._compiled = CompiledStep(learner, self.behaviour, replay) if fits else None
        return self._compiled
