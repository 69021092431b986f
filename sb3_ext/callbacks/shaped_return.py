"""The return that an agent learns from, where wrappers make it differ from the env's own."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.callbacks.training_state import envs_run_ahead

RECENT_EPISODES = 100


class ShapedReturnLogger(BaseCallback):
    """Logs the means `shaping/shaped_return` and `shaping/true_return`, from the first episode in which they differ.

    The true return is Monitor's. The shaped one sums the rewards that leave the wrappers, before any normalisation.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sums = np.zeros(0)
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_EPISODES)  # true, shaped
        self._is_shaped = False

    def _on_training_start(self) -> None:
        self._sums = np.zeros(self.training_env.num_envs)

    def _on_step(self) -> bool:
        normalizer, infos = self.model.get_vec_normalize_env(), self.locals["infos"]
        rewards = self.locals["rewards"] if normalizer is None else normalizer.old_reward
        envs = self.locals.get("envs", range(len(infos)))  # in asynchronous training, rows come as they arrive
        for env, reward, done, info in zip(envs, rewards.tolist(), self.locals["dones"], infos, strict=True):
            self._sums[env] += reward
            if not done:
                continue
            if "episode" in info:
                self._count_episode(float(info["episode"]["r"]), float(self._sums[env]))
            lost_a_life = "lives" in info and not info.get("TimeLimit.truncated")
            if "episode" in info or not lost_a_life:
                self._sums[env] = 0
        return True

    def _count_episode(self, true: float, shaped: float) -> None:
        self._recent.append((true, shaped))
        self._is_shaped |= not math.isclose(true, shaped, rel_tol=1e-5, abs_tol=1e-3)  # a VecEnv's rewards are float32
        if self._is_shaped:
            for name, returns in zip(("true_return", "shaped_return"), zip(*self._recent, strict=True), strict=True):
                self.logger.record(f"shaping/{name}", fmean(returns))

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums, "recent": list(self._recent), "is_shaped": self._is_shaped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent, self._is_shaped = deque(state["recent"], RECENT_EPISODES), state["is_shaped"]
        if not envs_run_ahead(self.model):  # those envs start new episodes
            self._sums = np.array(state["sums"])
