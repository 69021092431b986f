"""Processes that try ARS's candidate policies side by side."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.callbacks.periodic import LightCallback
from sb3_ext.config import RunConfig
from sb3_ext.processes.workers import Workers
from sb3_ext.runs.building import training_env

Result = tuple[int, object]  # a candidate's index, and the returns and the lengths of its episodes


class CandidateWorkers(LightCallback):
    """Gives the workers their seeds and statistics before each generation, so that they hold nothing to checkpoint.

    `pool` is the `async_eval` of ARS's `learn`.
    """

    model: ARS

    def __init__(self, config: RunConfig, model: BaseAlgorithm) -> None:
        super().__init__()
        make_env = partial(training_env, config.with_settings(vec_env="dummy", checkpoints=False))
        self.pool = _AsyncEval(make_env, model.policy, config.training.n_envs)
        self._seed = config.settings.seed

    def _on_rollout_start(self) -> None:
        self.pool.seed(int(np.random.SeedSequence([self._seed, self.model._n_updates]).generate_state(1)[0]))
        if self.model.old_count and (normalizer := self.model.get_vec_normalize_env()):
            self.pool.sync_obs_rms(normalizer.obs_rms.copy())

    def close(self) -> None:
        self.pool.close()


class _AsyncEval:
    """What ARS uses of sb3-contrib's `AsyncEval`, on our workers."""

    def __init__(self, make_env: Callable[[], VecEnv], policy: BasePolicy, count: int) -> None:
        self.remotes = Workers([partial(_Evaluator, make_env, policy)] * count, "ARS worker", math.inf, threads=None)
        self._indices = range(count)

    def seed(self, seed: int) -> None:
        self.remotes.call_all(_Evaluator.seed, [(seed + index,) for index in self._indices])

    def send_jobs(self, candidate_weights: torch.Tensor, pop_size: int) -> None:
        weights = candidate_weights.cpu().numpy()
        for index in self._indices:
            own = {candidate: weights[candidate] for candidate in range(index, pop_size, len(self._indices))}
            self.remotes.send(index, _Evaluator.evaluate, own)

    def get_results(self) -> list[Result]:
        return [result for index in self._indices for result in self.remotes.receive(index)]

    def get_obs_rms(self) -> list[object]:
        return self.remotes.call_all(_Evaluator.statistics, [()] * len(self._indices))

    def sync_obs_rms(self, statistics: object) -> None:
        self.remotes.call_all(_Evaluator.set_statistics, [(statistics,)] * len(self._indices))

    def close(self) -> None:
        self.remotes.close()


class _Evaluator:
    """Plays one episode with each candidate, in a worker."""

    def __init__(self, make_env: Callable[[], VecEnv], policy: BasePolicy) -> None:
        self._env, self._policy = make_env(), policy
        self._normalizer = unwrap_vec_normalize(self._env)

    def seed(self, seed: int) -> None:
        self._env.seed(seed)

    def evaluate(self, candidates: dict[int, np.ndarray]) -> list[Result]:
        results: list[Result] = []
        for index, weights in candidates.items():
            self._policy.load_from_vector(weights)
            episodes = evaluate_policy(self._policy, self._env, 1, return_episode_rewards=True, warn=False)
            results.append((index, episodes))
        return results

    def statistics(self) -> object:
        return self._normalizer.obs_rms if self._normalizer else None

    def set_statistics(self, statistics: Any) -> None:
        assert self._normalizer is not None
        self._normalizer.obs_rms = statistics

    def close(self) -> None:
        self._env.close()
