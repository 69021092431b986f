"""Processes that try ARS's candidate policies side by side."""

from functools import partial

import numpy as np
from sb3_contrib import ARS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.callbacks.periodic import LightCallback
from sb3_ext.config import RunConfig
from sb3_ext.envs.subprocess_env import Reaper, deaf_to_signals
from sb3_ext.runs.building import training_env


class CandidateWorkers(LightCallback):
    """Gives the workers their seeds and statistics before each generation, so that they hold nothing to checkpoint."""

    model: ARS

    def __init__(self, config: RunConfig, model: BaseAlgorithm) -> None:
        super().__init__()
        make_env = partial(training_env, config.with_settings(vec_env="dummy", checkpoints=False))
        self.pool = AsyncEval([partial(deaf_to_signals, make_env)] * config.training.n_envs, model.policy)
        self._reaper = Reaper(lambda: self.pool.processes)
        self._seed = config.settings.seed

    def _on_rollout_start(self) -> None:
        self.pool.seed(int(np.random.SeedSequence([self._seed, self.model._n_updates]).generate_state(1)[0]))
        if self.model.old_count and (normalizer := self.model.get_vec_normalize_env()):
            self.pool.sync_obs_rms(normalizer.obs_rms.copy())  # type: ignore[arg-type]

    def close(self) -> None:
        self._reaper.close()
