"""Logs what reward shaping is doing, apart from the true return."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from sb3_ext.envs.shaping import PotentialShaping
from sb3_ext.errors import InputError
from sb3_ext.language.actions import MAX_ACTIONS, numbered_actions, slot_action_names
from sb3_ext.language.probe import spearman
from sb3_ext.storage.state import require_fields

RECENT_EPISODES = 100


class ShapingLogger(BaseCallback):
    """Records `shaping/...` at the end of a rollout, at most once in `every` steps, from the last `window` steps.

    A goal is an episode that ends with `is_success`, or with a positive true return where the env does not say.
    """

    def __init__(self, every: int = 1000, window: int = 2048) -> None:
        super().__init__()
        self.every, self.window = every, window
        self._state: dict[str, Any] = {}

    def _init_callback(self) -> None:
        shaping = unwrap_vec_wrapper(self.training_env, PotentialShaping)
        if not isinstance(shaping, PotentialShaping):
            raise InputError("ShapingLogger needs an env wrapped in PotentialShaping or LanguageReward")
        gamma = getattr(self.model, "gamma", shaping.discount)
        if gamma != shaping.discount:
            mismatch = f"shaping uses gamma {shaping.discount} and the algorithm {gamma}"
            warnings.warn(f"{mismatch}, so shaping may change the optimal policy", stacklevel=2)
        self._shaping = shaping
        self._action_names = _action_names(shaping)
        self._state = self._state or {
            **dict.fromkeys(["steps", "episodes", "goals", "next_record"], 0),
            "action_counts": np.zeros((shaping.num_envs, len(self._action_names))),
            "frequencies": np.zeros((self.window, len(self._action_names)), np.float32),
            "potentials": np.zeros(self.window, np.float32),
            "bonuses": np.zeros(self.window, np.float32),
            "returns": np.zeros((RECENT_EPISODES, 3)),  # true, shaped, goal
        }

    def _on_step(self) -> bool:
        state, shaping = self._state, self._shaping
        for slot, info in enumerate(self.locals["infos"]):
            row = state["steps"] % self.window
            state["steps"] += 1
            state["potentials"][row] = shaping.last_potentials[slot]
            state["bonuses"][row] = shaping.last_bonuses[slot]
            counts = state["action_counts"][slot]
            if self._action_names:
                counts[shaping.last_actions[slot]] += 1
                state["frequencies"][row] = counts / counts.sum()  # raw counts would all grow with time
            if "shaped_return" in info:
                counts[:] = 0
                self._count_episode(info)
        return True

    def _count_episode(self, info: dict[str, Any]) -> None:
        state = self._state
        reached_goal = bool(info.get("is_success", info["true_return"] > 0))
        state["returns"][state["episodes"] % RECENT_EPISODES] = info["true_return"], info["shaped_return"], reached_goal
        state["episodes"] += 1
        state["goals"] += reached_goal

    def _on_rollout_end(self) -> None:
        state = self._state
        if not (steps := state["steps"]) or steps < state["next_record"]:
            return
        state["next_record"] = steps + self.every
        potentials = state["potentials"][:steps]
        values = {"episodes": state["episodes"], "goals": state["goals"], "coef": self._shaping.current_coef}
        values["mean_potential"] = float(potentials.mean())
        values["mean_abs_bonus"] = float(np.abs(state["bonuses"][:steps]).mean())
        if state["episodes"]:
            means = state["returns"][: state["episodes"]].mean(axis=0).tolist()
            values |= zip(["true_return", "shaped_return", "goal_rate"], means, strict=True)
        if self._action_names:
            correlations = spearman(potentials, state["frequencies"][:steps]).tolist()
            values |= zip((f"spearman/{name}" for name in self._action_names), correlations, strict=True)
        for name, value in values.items():
            self.logger.record(f"shaping/{name}", value)

    def state_dict(self) -> dict[str, Any]:
        return _copied(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_fields(type(self).__name__, self._state, state)
        self._state = _copied(state)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in state.items()}


def _action_names(shaping: PotentialShaping) -> list[str]:
    space = shaping.action_space
    if not isinstance(space, spaces.Discrete) or space.start != 0 or space.n > MAX_ACTIONS:
        return []
    first, *others = slot_action_names(shaping)
    is_named = first is not None and len(first) == space.n and all(names == first for names in others)
    return first if first and is_named else numbered_actions(int(space.n))
