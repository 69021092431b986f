"""Actors: workers that choose their own actions, with a copy of the network (Horgan et al., 2018)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.engine.fused_q import FusedQEngine
from sb3_ext.engine.q_engine import QEngine
from sb3_ext.engine.torch_q import TorchQEngine
from sb3_ext.parallel.collectors import Behaviour, Collector
from sb3_ext.parallel.modes import ActorsMode
from sb3_ext.parallel.seats import Seat, Step, choose_actions, take_step
from sb3_ext.parallel.sharing import WeightBoard, packed, unpacked
from sb3_ext.policies.explorer import Explorer
from sb3_ext.processes.worker_env import Hosted, WorkerVecEnv
from sb3_ext.processes.workers import SECONDS_TO_START
from sb3_ext.rules.losses import Huber


def epsilon_exponents(n_actors: int, spread: float) -> np.ndarray:
    """Actor i explores with epsilon ** (1 + spread * i / (n - 1)), as in Ape-X."""
    return 1 + spread * np.arange(n_actors) / max(n_actors - 1, 1)


class _Order(NamedTuple):
    n_steps: int
    at_random: bool
    epsilons: np.ndarray
    temperatures: np.ndarray
    normalizer: VecNormalize | None


class Actors(Collector):
    """An actor plays only what it is asked for, and is asked again when the learner takes its last answer."""

    def __init__(
        self, env: WorkerVecEnv, behaviour: Behaviour, mode: ActorsMode, policy: DQNPolicy, fused: bool
    ) -> None:
        super().__init__(env, behaviour)
        self._mode = mode
        self._board, self._steps_since_post = WeightBoard(behaviour.network), 0
        self._exponents = np.ones(len(self._seats))
        if behaviour.explorer.follows_exploration_rate:
            self._exponents = epsilon_exponents(
                len(self._seats), 1 if mode.epsilon_spread is None else mode.epsilon_spread
            )
        common = packed(policy), fused, CloudpickleWrapper(behaviour.explorer), self._board
        arguments = [(seat, int(np.random.randint(2**31)), *common) for seat in self._seats]
        self._workers.call_all(_hire, arguments, longer=SECONDS_TO_START)

    def _start(self, at_random: bool) -> None:
        for worker in list(range(len(self._seats))) * self._mode.queue_size:
            self._order(worker, at_random)

    def _serve(self, ready: list[int], at_random: bool) -> None:
        if self._steps_since_post >= self._mode.refresh_every:
            self._board.post(self._behaviour.network)
            self._steps_since_post = 0
        explorer = self._behaviour.explorer
        for worker in ready:
            steps, tally, action_counts = self._workers.receive(worker)
            self._arrived += steps
            self._steps_since_post += len(steps) * self.env.envs_per_worker
            explorer.tally += tally
            explorer.action_counts += action_counts
            self._order(worker, at_random)

    def _order(self, worker: int, at_random: bool) -> None:
        explorer, normalizer = self._behaviour.explorer, self._behaviour.normalizer
        levels = explorer.epsilons ** self._exponents[worker], explorer.temperatures
        normalizer = normalizer if normalizer and normalizer.norm_obs else None
        self._workers.send(worker, _play, _Order(self._mode.steps_per_message, at_random, *levels, normalizer))


# The rest runs in the worker.


class _Actor(NamedTuple):
    seat: Seat
    policy: DQNPolicy
    engine: QEngine
    explorer: Explorer
    board: WeightBoard


def _hire(
    hosted: Hosted, seat: Seat, seed: int, packed_policy: bytes, fused: bool, explorer: Any, board: WeightBoard
) -> None:
    policy = unpacked(packed_policy).eval()
    engine: QEngine = FusedQEngine(policy, [policy.q_net_target], Huber()) if fused else TorchQEngine(policy)
    hosted.actor = _Actor(seat, policy, engine, explorer.var, board)
    choose_actions([seat], explorer.var, lambda observations: engine.q_values(observations, True))  # compiles, untimed
    np.random.seed(seed)
    torch.manual_seed(seed)


def _play(hosted: Hosted, order: _Order) -> tuple[list[Step], np.ndarray, np.ndarray]:
    seat, policy, engine, explorer, board = hosted.actor
    board.refresh(policy.q_net)
    explorer.epsilons[:], explorer.temperatures[:] = order.epsilons, order.temperatures
    explorer.tally[:] = explorer.action_counts[:] = 0

    def q_values(observations: Any) -> np.ndarray:
        return engine.q_values(order.normalizer.normalize_obs(observations) if order.normalizer else observations, True)

    steps = []
    for _ in range(order.n_steps):
        choose_actions([seat], explorer, None if order.at_random else q_values)
        steps.append(seat.follow(take_step(hosted, seat.actions, None if seat.masks is None else seat.layout)))
    return steps, explorer.tally, explorer.action_counts
