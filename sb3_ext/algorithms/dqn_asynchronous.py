"""The DQN family with `asynchronous="workers"` or `"actors"`: collecting from envs that go at their own pace."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.dqn_hogwild import DQNHogwild
from sb3_ext.algorithms.dqn_rollouts import DQNRollouts
from sb3_ext.envs.observations import rows
from sb3_ext.errors import OptionError, WorkerError
from sb3_ext.parallel.actors import Actors
from sb3_ext.parallel.collectors import Behaviour, CentralInference, Collector, normalize_steps
from sb3_ext.parallel.modes import ActorsMode, steps_envs_apart
from sb3_ext.parallel.seats import Step
from sb3_ext.processes.worker_env import WorkerVecEnv, joined
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.rules.validation import Choice


class DQNAsynchronous(DQNRollouts, DQNHogwild):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_collector",)

    asynchronous: Choice | None = None
    _collector: Collector | None = None  # kept from one `learn` to the next, so that episodes go on

    @property
    def steps_envs_apart(self) -> bool:
        return steps_envs_apart(self._options.asynchronous)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if (mode := self._options.asynchronous) and self.steps_envs_apart:
            env = self._checked_worker_env()
            if mode.timeout:  # already for the first reset
                env.workers.set_timeout(mode.timeout)
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._may_take_shortcuts &= not self.steps_envs_apart
        return total_timesteps, callback

    def _checked_worker_env(self) -> WorkerVecEnv:
        env = self._vec_normalize_env.venv if self.env is not None and self.env is self._vec_normalize_env else self.env
        if not isinstance(env, WorkerVecEnv):
            raise OptionError(
                "asynchronous",
                f"needs a sb3_ext.WorkerVecEnv, but the env is {type(env).__name__}. VecNormalize may go around it; "
                "other wrappers go inside the functions that it is given.",
            )
        if env.envs_per_worker % len(self.task_names or [None]):
            raise OptionError("asynchronous", "each worker needs every task: have its function call make_multitask_env")
        if own := self._overridden("predict", "_sample_action") or self._policy_chooses * ["the policy's _predict"]:
            raise OptionError("asynchronous", f"would bypass {own[0]}. Write an `exploration` rule instead.")
        if not isinstance(self.replay_buffer, ReplayBuffer):
            raise OptionError("asynchronous", "needs the built-in buffer, in which each env has its own write position")
        every, mode = self.train_freq, self._options.asynchronous
        if not (isinstance(every, TrainFreq) and every.unit is TrainFrequencyUnit.STEP and every.frequency > 0):
            raise OptionError("train_freq", "must count steps in asynchronous training, and at least one")
        if isinstance(mode, ActorsMode) and mode.epsilon_spread and len(env.workers) == 1:
            raise OptionError("asynchronous.epsilon_spread", "has no effect with one actor; raise n_envs")
        return env

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        if not self.steps_envs_apart:
            arguments = env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
            return super().collect_rollouts(*arguments)
        if self._engine.needs_modes:
            self.policy.set_training_mode(False)
        with self._ending_cleanly(callback):
            callback.on_rollout_start()
            num_collected_episodes, continue_training = 0, True
            for num_collected_steps in range(1, train_freq.frequency + 1):
                steps = self._take_steps(at_random=self.num_timesteps < self._random_steps(learning_starts))
                # SB3's locals, and `envs`, which says whose each row is.
                envs, observations, actions, new_obs, rewards, dones = map(joined, [*zip(*steps, strict=True)][:6])
                buffer_actions, infos = actions, [info for step in steps for info in step.infos]
                self._last_obs = self._last_original_obs = observations
                if normalizer := self._vec_normalize_env:
                    self._last_obs = normalizer.normalize_obs(observations)
                    new_obs, rewards = normalize_steps(normalizer, steps, new_obs, rewards)
                self.num_timesteps += env.num_envs
                callback.update_locals(locals())
                try:
                    continue_training = callback.on_step()
                finally:  # a callback may be the first to meet a failed worker, and the checkpoint needs a whole step
                    self._update_info_buffer(infos, dones)
                    by_worker: Any = _ByWorker(replay_buffer, steps)
                    self._store_transition(by_worker, buffer_actions, new_obs, rewards, dones, infos)
                    self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                    self._on_step()
                    num_collected_episodes += self._count_episodes(sum(dones.tolist()), log_interval)
                if not continue_training:
                    return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
                idx, done = env.num_envs - 1, dones[-1]  # as SB3's loop over the envs leaves them for the next step
        callback.on_rollout_end()
        return RolloutReturn(train_freq.frequency * env.num_envs, num_collected_episodes, True)

    @contextmanager
    def _ending_cleanly(self, callback: BaseCallback) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._collector = None  # it may have lost steps, or left a worker without its next request
            if isinstance(error, WorkerError):  # these have a Checkpointer save
                callback.on_rollout_end()
                callback.on_training_end()
            raise

    def _take_steps(self, at_random: bool) -> list[Step]:
        assert self.env is not None
        env: Any = self.env.unwrapped
        normalizer, network = self._vec_normalize_env, self.policy.q_net
        behaviour = Behaviour(
            self._explorer, self._actions, self.n_heads, self._uses_masks, normalizer, network, self._act_on
        )
        if self._collector is None or not self._collector.can_go_on(env, behaviour):
            self._collector = self._new_collector(env, behaviour)
        if self._explorer.follows_exploration_rate:
            self._explorer.epsilons.fill(self.exploration_rate)
        return self._collector.take(at_random)

    def _new_collector(self, env: WorkerVecEnv, behaviour: Behaviour) -> Collector:
        """It starts new episodes, since the steps that were under way are lost."""
        assert isinstance(self.replay_buffer, ReplayBuffer)
        self.replay_buffer.end_episodes()
        if behaviour.normalizer:
            behaviour.normalizer.returns[:] = 0
        if isinstance(mode := self._options.asynchronous, ActorsMode):
            return Actors(env, behaviour, mode, self.policy, self._acting_engine().name == "fused")
        return CentralInference(env, behaviour)

    def _act_on(self, observations: Any) -> np.ndarray:
        start, engine, count = perf_counter(), self._acting_engine(), None
        if engine.name == "fused":  # it makes a plan for each size
            observations, count = np.resize(observations, (self.n_envs, *observations.shape[1:])), len(observations)
        q_values = engine.q_values(observations, noisy=True)[:count]
        self._stopwatch.acting += perf_counter() - start
        return q_values

    def _after_env_step(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray | None:
        return None if self.steps_envs_apart else super()._after_env_step(dones, infos)


class _ByWorker:
    """Takes a learner's step, as a buffer would, and adds each worker's rows at that worker's own position."""

    def __init__(self, buffer: ReplayBuffer, steps: list[Step]) -> None:
        self._buffer, self._steps = buffer, steps

    def add(self, *transitions: Any) -> None:
        for position, step in enumerate(self._steps):
            own = slice(position * len(step.envs), (position + 1) * len(step.envs))
            columns: dict[str, Any] = {} if step.next_legal is None else {"next_legal": step.next_legal}
            obs, next_obs, actions, rewards, dones, infos = (rows(part, own) for part in transitions)
            self._buffer.add(obs, next_obs, actions, rewards, dones, infos, step.envs, **columns)
