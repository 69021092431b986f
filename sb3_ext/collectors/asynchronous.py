"""Collecting from worker processes that go at their own pace: `asynchronous="workers"`, and the base of `"actors"`.

The model takes as many workers' steps at a time as there are workers. So each of its steps holds `n_envs` transitions
as usual, and every interval and ratio keeps its meaning.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.collectors.base import Collector, QModel
from sb3_ext.collectors.behaviour import Behaviour, chooses_itself, draw_new_heads, legal_after_step, read_legal
from sb3_ext.envs.observations import Info, rows
from sb3_ext.envs.task_normalize import TaskNormalize
from sb3_ext.errors import OptionError, WorkerError
from sb3_ext.learners.base import LearnerChoice
from sb3_ext.learners.q import QLearner
from sb3_ext.learners.replay import ReplaySource
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.policies.explorer import Explorer
from sb3_ext.processes.modes import EnvWorkersMode, Mode
from sb3_ext.processes.worker_env import Hosted, WorkerVecEnv, joined
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.storage import Observations
from sb3_ext.rules.overrides import is_replaced

QFunction = Callable[[Observations, np.ndarray], np.ndarray]  # of raw observations and their tasks
M = TypeVar("M", bound=Mode)


class Outcome(NamedTuple):
    """What a VecEnv's step returns and, where masks apply, what is legal in the states that it leaves the envs in."""

    new_obs: Observations
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[Info]
    legal: np.ndarray | None


class Step(NamedTuple):
    """One step of one worker's envs, not normalised."""

    envs: np.ndarray
    observations: Observations
    actions: np.ndarray
    new_obs: Observations
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[Info]
    next_legal: np.ndarray | None


class WorkerEpisodes:
    """Where one worker's envs stand, followed in the same way whether the model or the worker chooses the actions."""

    actions: np.ndarray  # of the step that is under way

    def __init__(
        self, envs: np.ndarray, observations: Observations, legal: np.ndarray | None, behaviour: Behaviour
    ) -> None:
        self.envs, self.observations, self.legal = envs, observations, legal
        self.layout, self._n_heads, self.heads = behaviour.layout, behaviour.n_heads, behaviour.draw_heads(len(envs))

    @property
    def mask_layout(self) -> ActionLayout | None:
        return None if self.legal is None else self.layout

    def follow(self, outcome: Outcome) -> Step:
        new_obs, rewards, dones, infos, legal = outcome
        next_legal = None if legal is None else legal_after_step(legal, self.layout, dones, infos)
        step = Step(self.envs, self.observations, self.actions, new_obs, rewards, dones, infos, next_legal)
        self.observations, self.legal = new_obs, legal
        draw_new_heads(self.heads, dones, self._n_heads)
        return step


def choose_actions(workers: Sequence[WorkerEpisodes], explorer: Explorer, q_function: QFunction | None) -> None:
    """Set the actions of all `workers` in one batch: uniformly at random without `q_function`."""
    envs, heads = joined([each.envs for each in workers]), joined([each.heads for each in workers])
    legal = explorer.exists[envs] if workers[0].legal is None else joined([each.legal for each in workers])
    q_values = None
    if q_function is not None:
        q_values = q_function(joined([each.observations for each in workers]), explorer.env_tasks[envs])
    actions = workers[0].layout.to_env(explorer.collect_for(envs, q_values, legal, heads))
    for episodes, own in zip(workers, actions.reshape(len(workers), -1, *actions.shape[1:]), strict=True):
        episodes.actions = own


class AsynchronousCollector(Collector, Generic[M]):
    """Takes the workers' oldest steps. A subclass keeps them busy. Episodes go on from one `learn` to the next."""

    runs_ahead: ClassVar[bool] = True
    env: WorkerVecEnv
    episodes: list[WorkerEpisodes]
    arrived: deque[Step]  # a quick worker may have several among them, in its own order

    def __init__(
        self, model: QModel, behaviour: Behaviour, learners: LearnerChoice[QLearner], replay: ReplaySource, mode: M
    ) -> None:
        super().__init__(model, behaviour, learners, replay)
        self.mode = mode
        self._begun_with: tuple[object, ...] = ()

    def begin(self, at_random: bool) -> None:
        """Give every worker its first request."""
        raise NotImplementedError

    def serve(self, ready: list[int], at_random: bool) -> None:
        """Add these workers' steps to `arrived`, and give them more to do."""
        raise NotImplementedError

    def start(self) -> None:
        model, normalizer = self.model, self.model._vec_normalize_env
        env = normalizer.venv if normalizer is not None and model.env is normalizer else model.env
        if not isinstance(env, WorkerVecEnv):
            raise OptionError(
                "asynchronous",
                f"needs a sb3_ext.WorkerVecEnv, but the env is {type(env).__name__}. VecNormalize may go around it; "
                "other wrappers go inside the functions that it is given.",
            )
        tasks = self.behaviour.explorer.env_tasks.reshape(len(env.workers), -1)
        if (tasks != tasks[0]).any():
            raise OptionError(
                "asynchronous",
                "each worker needs every task: have its function call make_multitask_env, with the same n_envs",
            )
        bypassed = [hook for hook in ("predict", "_sample_action") if is_replaced(model, hook)]
        for own in bypassed + ["the policy's _predict"] * chooses_itself(model.policy):
            raise OptionError("asynchronous", f"would bypass {own}. Write an `exploration` rule instead.")
        if not isinstance(model.replay_buffer, ReplayBuffer):
            raise OptionError("asynchronous", "needs the built-in buffer, in which each env has its own write position")
        every = model.train_freq
        if not (isinstance(every, TrainFreq) and every.unit is TrainFrequencyUnit.STEP and every.frequency > 0):
            raise OptionError("train_freq", "must count steps in asynchronous training, and at least one")
        if self.mode.timeout:  # already for the first reset
            env.workers.set_timeout(self.mode.timeout)
        self.env = env

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: buffers.ReplayBuffer,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        """Callbacks see SB3's locals, and `envs`, which says whose each row is."""
        model, num_collected_episodes, continue_training, action_noise = self.model, 0, True, None
        assert isinstance(replay_buffer, ReplayBuffer)
        with self._ending_cleanly(callback):
            callback.on_rollout_start()
            for num_collected_steps in range(1, train_freq.frequency + 1):
                at_random = model.num_timesteps < learning_starts and not model.warm_up_with_policy
                steps = self._take(replay_buffer, at_random)
                envs, observations, actions, new_obs, rewards, dones = map(joined, [*zip(*steps, strict=True)][:6])
                buffer_actions, infos = actions, [info for step in steps for info in step.infos]
                model._last_obs = model._last_original_obs = observations
                if normalizer := model._vec_normalize_env:
                    model._last_obs = normalizer.normalize_obs(observations)
                    new_obs, rewards = _normalize_steps(normalizer, steps, new_obs, rewards)
                model.num_timesteps += env.num_envs
                callback.update_locals(locals() | {"self": model})
                try:
                    continue_training = callback.on_step()
                finally:  # a callback may be the first to meet a failed worker, and the checkpoint needs a whole step
                    model._update_info_buffer(infos, dones)
                    by_worker = cast(ReplayBuffer, _ByWorker(replay_buffer, steps))
                    model._store_transition(by_worker, buffer_actions, new_obs, rewards, dones, infos)
                    num_collected_episodes += self.end_step(dones.tolist(), log_interval)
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
            self._begun_with = ()  # steps may be lost, or a worker left without its next request
            if isinstance(error, WorkerError):  # these have a Checkpointer save
                callback.on_rollout_end()
                callback.on_training_end()
            raise

    def _take(self, buffer: ReplayBuffer, at_random: bool) -> list[Step]:
        model = self.model
        self.behaviour.set_exploration_rate(model.exploration_rate)
        present = self.behaviour.uses_masks, model._vec_normalize_env, model.policy.q_net
        if self.env.stepped_by is not self or self._begun_with != present:
            buffer.end_episodes()  # the steps that were under way are lost
            self._begin_episodes()
            self.begin(at_random)
            self._begun_with = present
        while len(self.arrived) < len(self.episodes):
            self.serve(self.env.workers.ready(), at_random)
        return [self.arrived.popleft() for _ in self.episodes]

    def _begin_episodes(self) -> None:
        """Start from the reset that the env has just had, or else from a new one."""
        env, behaviour = self.env, self.behaviour
        if normalizer := self.model._vec_normalize_env:
            normalizer.returns[:] = 0
        if env.first_observations is None:
            env.seed(int(np.random.randint(2**31)))  # so that a resumed run does not play its first episodes again
            env.reset()
        observations, envs = env.first_observations, np.arange(env.num_envs)
        env.hand_to(self)
        layout = behaviour.layout if behaviour.uses_masks else None
        legal = env.workers.call_all(_present_legal, [(layout,)] * len(env.workers))
        self.arrived = deque()
        self.episodes = [
            WorkerEpisodes(envs[slots], rows(observations, slots), own, behaviour)
            for slots, own in zip(map(env.slots_of, range(len(legal))), legal, strict=True)
        ]


class EnvWorkersCollector(AsynchronousCollector[EnvWorkersMode]):
    """The model chooses the actions, for whichever workers are ready."""

    def begin(self, at_random: bool) -> None:
        self._act(range(len(self.episodes)), at_random)

    def serve(self, ready: list[int], at_random: bool) -> None:
        self.arrived += (self.episodes[worker].follow(self.env.workers.receive(worker)) for worker in ready)
        self._act(ready, at_random)

    def _act(self, workers: Sequence[int], at_random: bool) -> None:
        waiting = [self.episodes[worker] for worker in workers]
        choose_actions(waiting, self.behaviour.explorer, None if at_random else self._q_values)
        for worker, episodes in zip(workers, waiting, strict=True):
            self.env.workers.send(worker, take_step, episodes.actions, episodes.mask_layout)

    def _q_values(self, observations: Observations, tasks: np.ndarray) -> np.ndarray:
        start, learner, count = perf_counter(), self.learners.for_acting(), len(tasks)
        if normalizer := self.model._vec_normalize_env:
            observations = normalizer.normalize_obs(observations)
        if learner.engine == "fused":  # it makes a plan for each size
            repeated = np.arange(self.env.num_envs) % count
            observations, tasks = rows(observations, repeated), tasks[repeated]
        q_values = learner.q_values(observations, tasks, noisy=True)[:count]
        self.behaviour.seconds += perf_counter() - start
        return q_values


class _ByWorker:
    """Takes a model's step, as a buffer would, and adds each worker's rows at that worker's own position."""

    def __init__(self, buffer: ReplayBuffer, steps: list[Step]) -> None:
        self._buffer, self._steps = buffer, steps

    def add(self, *transitions: object) -> None:
        for position, step in enumerate(self._steps):
            own = slice(position * len(step.envs), (position + 1) * len(step.envs))
            columns = {} if step.next_legal is None else {"next_legal": step.next_legal}
            obs, next_obs, actions, rewards, dones, infos = (rows(part, own) for part in transitions)
            self._buffer.add(obs, next_obs, actions, rewards, dones, infos, step.envs, **columns)


def _normalize_steps(
    normalizer: VecNormalize, steps: list[Step], new_obs: Observations, rewards: np.ndarray
) -> tuple[Observations, np.ndarray]:
    """Do what VecNormalize does in a step, with each row's return kept for its own env."""
    normalizer.old_obs, normalizer.old_reward = new_obs, rewards
    returns = []
    for step in steps:
        returns.append(normalizer.returns[step.envs] * normalizer.gamma + step.rewards)
        normalizer.returns[step.envs] = np.where(step.dones, 0, returns[-1])
    if normalizer.training and isinstance(normalizer, TaskNormalize):  # every worker has the same tasks
        normalizer.ret_rms.update(np.concatenate(returns), normalizer.env_tasks)
    elif normalizer.training:
        normalizer.ret_rms.update(np.concatenate(returns))
    if normalizer.training and normalizer.norm_obs:
        if isinstance(normalizer.obs_rms, dict):
            for key, moments in normalizer.obs_rms.items():
                moments.update(new_obs[key])
        else:
            normalizer.obs_rms.update(cast(np.ndarray, new_obs))
    for info in (info for step in steps for info in step.infos if "terminal_observation" in info):
        info["terminal_observation"] = normalizer.normalize_obs(info["terminal_observation"])
    return normalizer.normalize_obs(new_obs), normalizer.normalize_reward(rewards)


# The rest runs in the worker. `layout` is None where masks do not apply.


def _present_legal(hosted: Hosted, layout: ActionLayout | None) -> np.ndarray | None:
    return None if layout is None else read_legal(hosted.venv, layout)


def take_step(hosted: Hosted, actions: np.ndarray, layout: ActionLayout | None) -> Outcome:
    new_obs, rewards, dones, infos = hosted.venv.step(actions)
    return Outcome(cast(Observations, new_obs), rewards, dones, infos, _present_legal(hosted, layout))
