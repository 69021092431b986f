"""Actors: workers that choose their own actions, with a copy of the network (Horgan et al., 2018)."""

from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from sb3_ext.collectors.asynchronous import AsynchronousCollector, Step, WorkerEpisodes, choose_actions, take_step
from sb3_ext.errors import OptionError
from sb3_ext.learners.fused_q import FusedQLearner
from sb3_ext.learners.q import QLearner, TorchQLearner
from sb3_ext.processes.modes import ActorsMode
from sb3_ext.processes.sharing import SharedWeights, packed, unpacked
from sb3_ext.processes.worker_env import Hosted
from sb3_ext.processes.workers import SECONDS_TO_START
from sb3_ext.replay.storage import Observations
from sb3_ext.rules.losses import Huber


def epsilon_exponents(n_actors: int, spread: float) -> np.ndarray:
    """Actor i explores with epsilon ** (1 + spread * i / (n - 1)), as in Ape-X."""
    return 1 + spread * np.arange(n_actors) / max(n_actors - 1, 1)


class _Request(NamedTuple):
    n_steps: int
    at_random: bool
    epsilons: np.ndarray
    temperatures: np.ndarray
    normalizer: VecNormalize | None


class ActorsCollector(AsynchronousCollector[ActorsMode]):
    """An actor plays only what it is asked for, and is asked again when the model takes its last answer."""

    def start(self) -> None:
        super().start()
        if self.mode.epsilon_spread and len(self.env.workers) == 1:
            raise OptionError("asynchronous.epsilon_spread", "has no effect with one actor; raise n_envs")

    def begin(self, at_random: bool) -> None:
        policy, explorer, spread = self.model.policy, self.behaviour.explorer, self.mode.epsilon_spread
        self._weights, self._steps_since_post = SharedWeights(policy.q_net), 0
        spread = (1 if spread is None else spread) if explorer.follows_exploration_rate else 0
        self._exponents = epsilon_exponents(len(self.episodes), spread)
        is_fused = self.learners.for_acting().engine == "fused"
        common = packed(policy), is_fused, CloudpickleWrapper(explorer), self._weights
        arguments = [(episodes, int(np.random.randint(2**31)), *common) for episodes in self.episodes]
        self.env.workers.call_all(_start_actor, arguments, longer=SECONDS_TO_START)
        for worker in list(range(len(self.episodes))) * self.mode.queue_size:
            self._request(worker, at_random)

    def serve(self, ready: list[int], at_random: bool) -> None:
        if self._steps_since_post >= self.mode.refresh_every:
            self._weights.post(self.model.policy.q_net)
            self._steps_since_post = 0
        explorer = self.behaviour.explorer
        for worker in ready:
            steps, tally, action_counts = self.env.workers.receive(worker)
            self.arrived += steps
            self._steps_since_post += len(steps) * self.env.envs_per_worker
            explorer.tally += tally
            explorer.action_counts += action_counts
            self._request(worker, at_random)

    def _request(self, worker: int, at_random: bool) -> None:
        explorer, normalizer = self.behaviour.explorer, self.model._vec_normalize_env
        levels = explorer.epsilons ** self._exponents[worker], explorer.temperatures
        normalizer = normalizer if normalizer and normalizer.norm_obs else None
        self.env.workers.send(worker, _play, _Request(self.mode.steps_per_message, at_random, *levels, normalizer))


# The rest runs in the worker.


class _Actor:
    def __init__(
        self,
        episodes: WorkerEpisodes,
        policy: bytes,
        is_fused: bool,
        explorer: CloudpickleWrapper,
        weights: SharedWeights,
    ) -> None:
        own = unpacked(policy).eval()
        self._learner: QLearner = FusedQLearner(own, [own.q_net_target], Huber()) if is_fused else TorchQLearner(own)
        self._episodes, self._network, self._explorer, self._weights = episodes, own.q_net, explorer.var, weights
        self._normalizer: VecNormalize | None = None
        choose_actions([episodes], self._explorer, self._q_values)  # compiles, before any answer is timed

    def play(self, hosted: Hosted, request: _Request) -> tuple[list[Step], np.ndarray, np.ndarray]:
        """Return the steps, and the explorer's counts for them."""
        episodes, explorer, self._normalizer = self._episodes, self._explorer, request.normalizer
        self._weights.refresh(self._network)
        explorer.epsilons[:], explorer.temperatures[:] = request.epsilons, request.temperatures
        explorer.tally[:] = explorer.action_counts[:] = 0
        steps = []
        for _ in range(request.n_steps):
            choose_actions([episodes], explorer, None if request.at_random else self._q_values)
            steps.append(episodes.follow(take_step(hosted, episodes.actions, episodes.mask_layout)))
        return steps, explorer.tally, explorer.action_counts

    def _q_values(self, observations: Observations, tasks: np.ndarray) -> np.ndarray:
        observations = self._normalizer.normalize_obs(observations) if self._normalizer else observations
        return self._learner.q_values(observations, tasks, noisy=True)


def _start_actor(
    hosted: Hosted,
    episodes: WorkerEpisodes,
    seed: int,
    policy: bytes,
    is_fused: bool,
    explorer: CloudpickleWrapper,
    weights: SharedWeights,
) -> None:
    hosted.actor = _Actor(episodes, policy, is_fused, explorer, weights)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _play(hosted: Hosted, request: _Request) -> tuple[list[Step], np.ndarray, np.ndarray]:
    return hosted.actor.play(hosted, request)
