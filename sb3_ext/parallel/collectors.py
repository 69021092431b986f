"""Steps from workers that go at their own pace, handed to the learner as many at a time as there are workers.

So a learner's step holds `n_envs` transitions as usual, and every interval and ratio keeps its meaning.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_ext.envs.observations import rows
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.parallel.seats import Seat, Step, choose_actions, present_masks, take_step
from sb3_ext.policies.explorer import Explorer
from sb3_ext.processes.worker_env import WorkerVecEnv


@dataclass
class Behaviour:
    """How the learner wants its envs played."""

    explorer: Explorer
    layout: ActionLayout
    n_heads: int
    uses_masks: bool
    normalizer: VecNormalize | None
    network: nn.Module
    q_values: Callable[[Any], np.ndarray]  # of normalised observations

    @property
    def mask_layout(self) -> ActionLayout | None:
        return self.layout if self.uses_masks else None


class Collector:
    def __init__(self, env: WorkerVecEnv, behaviour: Behaviour) -> None:
        """It starts from the reset that `env` has just had, or else from one of its own."""
        if env.first_observations is None:
            env.seed(int(np.random.randint(2**31)))  # so that a resumed run does not play its first episodes again
            env.reset()
        observations = env.first_observations
        env.hand_to(self)
        self.env, self._workers, self._behaviour = env, env.workers, behaviour
        self._arrived: deque[Step] = deque()
        masks = env.workers.call_all(present_masks, [(behaviour.mask_layout,)] * len(env.workers))
        slots, envs = map(env.slots_of, range(len(masks))), np.arange(env.num_envs)
        self._seats = [
            Seat(envs[own], rows(observations, own), mask, behaviour.layout, behaviour.n_heads)
            for own, mask in zip(slots, masks, strict=True)
        ]
        self._is_started = False

    def can_go_on(self, env: WorkerVecEnv, behaviour: Behaviour) -> bool:
        return env.stepped_by is self and behaviour == self._behaviour

    def take(self, at_random: bool) -> list[Step]:
        """The oldest steps. A quick worker may have several among them, in its own order."""
        if not self._is_started:
            self._is_started = True
            self._start(at_random)
        while len(self._arrived) < len(self._seats):
            self._serve(self._workers.ready(), at_random)
        return [self._arrived.popleft() for _ in self._seats]

    def _start(self, at_random: bool) -> None:
        raise NotImplementedError

    def _serve(self, ready: list[int], at_random: bool) -> None:
        """Take these workers' answers, and give them more to do."""
        raise NotImplementedError


class CentralInference(Collector):
    def _start(self, at_random: bool) -> None:
        self._act(list(range(len(self._seats))), at_random)

    def _serve(self, ready: list[int], at_random: bool) -> None:
        self._arrived += (self._seats[worker].follow(self._workers.receive(worker)) for worker in ready)
        self._act(ready, at_random)

    def _act(self, workers: list[int], at_random: bool) -> None:
        seats, behaviour = [self._seats[worker] for worker in workers], self._behaviour
        choose_actions(seats, behaviour.explorer, None if at_random else self._q_values)
        for worker, seat in zip(workers, seats, strict=True):
            self._workers.send(worker, take_step, seat.actions, behaviour.mask_layout)

    def _q_values(self, observations: Any) -> np.ndarray:
        normalizer = self._behaviour.normalizer
        return self._behaviour.q_values(normalizer.normalize_obs(observations) if normalizer else observations)


def normalize_steps(normalizer: VecNormalize, steps: list[Step], new_obs: Any, rewards: np.ndarray) -> tuple[Any, Any]:
    """What VecNormalize does in a step, with each row's return kept for its own env."""
    normalizer.old_obs, normalizer.old_reward = new_obs, rewards
    returns = []
    for step in steps:
        returns.append(normalizer.returns[step.envs] * normalizer.gamma + step.rewards)
        normalizer.returns[step.envs] = np.where(step.dones, 0, returns[-1])
    if normalizer.training:
        normalizer.ret_rms.update(np.concatenate(returns))
    if normalizer.training and normalizer.norm_obs:
        if isinstance(normalizer.obs_rms, dict):
            for key, moments in normalizer.obs_rms.items():
                moments.update(new_obs[key])
        else:
            normalizer.obs_rms.update(new_obs)
    for info in (info for step in steps for info in step.infos if "terminal_observation" in info):
        info["terminal_observation"] = normalizer.normalize_obs(info["terminal_observation"])
    return normalizer.normalize_obs(new_obs), normalizer.normalize_reward(rewards)
