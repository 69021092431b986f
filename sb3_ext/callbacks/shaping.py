"""Callbacks that log what shaping does to an episode, apart from the env's true return."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import asdict, dataclass, fields
from statistics import fmean

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.callbacks.periodic import StepObserver
from sb3_ext.callbacks.training_state import envs_run_ahead
from sb3_ext.envs.observations import Info
from sb3_ext.envs.shaping import PotentialShaping
from sb3_ext.errors import InputError
from sb3_ext.language.instruction_reward import InstructionReward
from sb3_ext.language.learned.trajectories import MAX_ACTIONS, numbered_actions, slot_action_names, spearman
from sb3_ext.storage.snapshots import State
from sb3_ext.storage.state import PartialState

RECENT_EPISODES = 100


class ShapedReturnLogger(StepObserver):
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

    def observe(
        self,
        new_obs: VecEnvObs,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Sequence[Info],
        envs: Iterable[int] | None = None,
    ) -> None:
        normalizer, envs = self.model.get_vec_normalize_env(), range(len(infos)) if envs is None else envs
        rewards = rewards if normalizer is None else normalizer.old_reward
        for env, reward, done, info in zip(envs, rewards.tolist(), dones, infos, strict=True):
            self._sums[env] += reward
            if not done:
                continue
            if "episode" in info:
                self._count_episode(float(info["episode"]["r"]), float(self._sums[env]))
            lost_a_life = "lives" in info and not info.get("TimeLimit.truncated")
            if "episode" in info or not lost_a_life:
                self._sums[env] = 0

    def _count_episode(self, true: float, shaped: float) -> None:
        self._recent.append((true, shaped))
        self._is_shaped |= not math.isclose(true, shaped, rel_tol=1e-5, abs_tol=1e-3)  # a VecEnv's rewards are float32
        if self._is_shaped:
            for name, returns in zip(("true_return", "shaped_return"), zip(*self._recent, strict=True), strict=True):
                self.logger.record(f"shaping/{name}", fmean(returns))

    def state_dict(self) -> State:
        return {"sums": self._sums, "recent": list(self._recent), "is_shaped": self._is_shaped}

    def load_state_dict(self, state: State) -> None:
        self._recent, self._is_shaped = deque(state["recent"], RECENT_EPISODES), state["is_shaped"]
        if not envs_run_ahead(self.model):  # those envs start new episodes
            self._sums = np.array(state["sums"])


class ShapingLogger(StepObserver):
    """Records `shaping/...` at the end of a rollout, at most once in `every` steps, from the last `window` steps.

    A goal is an episode that ends with `is_success`, or with a positive true return where the env does not say.
    """

    def __init__(self, every: int = 1000, window: int = 2048) -> None:
        super().__init__()
        self.every, self.window = every, window
        self._recent: _RecentShaping | None = None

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
        self._recent = self._recent or _RecentShaping(
            action_counts=np.zeros((shaping.num_envs, len(self._action_names))),
            frequencies=np.zeros((self.window, len(self._action_names)), np.float32),
            potentials=np.zeros(self.window, np.float32),
            bonuses=np.zeros(self.window, np.float32),
            returns=np.zeros((RECENT_EPISODES, 3)),
        )

    def observe(
        self,
        new_obs: VecEnvObs,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Sequence[Info],
        envs: Iterable[int] | None = None,
    ) -> None:
        recent, shaping = self._recent, self._shaping
        assert recent is not None
        for slot, info in enumerate(infos):
            row = recent.steps % self.window
            recent.steps += 1
            recent.potentials[row] = shaping.last_potentials[slot]
            recent.bonuses[row] = shaping.last_bonuses[slot]
            counts = recent.action_counts[slot]
            if self._action_names:
                counts[shaping.last_actions[slot]] += 1
                recent.frequencies[row] = counts / counts.sum()  # raw counts would all grow with time
            if "shaped_return" in info:
                counts[:] = 0
                recent.add_episode(info)

    def next_rollout_due(self) -> float:
        assert self._recent is not None
        return self.model.num_timesteps + self._recent.next_record - self._recent.steps

    def _on_rollout_end(self) -> None:
        recent = self._recent
        if recent is None or not (steps := recent.steps) or steps < recent.next_record:
            return
        recent.next_record = steps + self.every
        potentials = recent.potentials[:steps]
        values = {"episodes": recent.episodes, "goals": recent.goals, "coef": self._shaping.current_coef}
        values["mean_potential"] = float(potentials.mean())
        values["mean_abs_bonus"] = float(np.abs(recent.bonuses[:steps]).mean())
        if recent.episodes:
            means = recent.returns[: recent.episodes].mean(axis=0).tolist()
            values |= zip(["true_return", "shaped_return", "goal_rate"], means, strict=True)
        if self._action_names:
            correlations = spearman(potentials, recent.frequencies[:steps]).tolist()
            values |= zip((f"spearman/{name}" for name in self._action_names), correlations, strict=True)
        for name, value in values.items():
            self.logger.record(f"shaping/{name}", value)

    def state_dict(self) -> State:
        return asdict(self._recent) if self._recent else {}

    def load_state_dict(self, state: State) -> None:
        if state or self._recent:  # before its first `learn`, a logger has no state
            self._recent = _RecentShaping(**{field.name: copy(state[field.name]) for field in fields(_RecentShaping)})


@dataclass
class _RecentShaping:
    """Ring buffers of the latest steps and episodes. The fields' names are those in a checkpoint."""

    action_counts: np.ndarray  # [envs, actions], in the episodes under way
    frequencies: np.ndarray  # [window, actions]
    potentials: np.ndarray  # [window]
    bonuses: np.ndarray  # [window]
    returns: np.ndarray  # [RECENT_EPISODES, 3]: true, shaped, and whether the goal was reached
    steps: int = 0
    episodes: int = 0
    goals: int = 0
    next_record: int = 0

    def add_episode(self, info: Info) -> None:
        reached_goal = bool(info.get("is_success", info["true_return"] > 0))
        self.returns[self.episodes % RECENT_EPISODES] = info["true_return"], info["shaped_return"], reached_goal
        self.episodes += 1
        self.goals += reached_goal


def _action_names(shaping: PotentialShaping) -> list[str]:
    """Name the actions whose frequencies are logged: none, unless they are discrete and few enough."""
    space = shaping.action_space
    if not isinstance(space, spaces.Discrete) or space.start != 0 or space.n > MAX_ACTIONS:
        return []
    first, *others = slot_action_names(shaping)
    is_named = first is not None and len(first) == space.n and all(names == first for names in others)
    return first if first and is_named else numbered_actions(int(space.n))


class InstructionLogger(PartialState, BaseCallback):
    """Records `instruction/...` over the last 100 episodes, at the end of a rollout and at most once in `every` steps.

    `stage_1`, `stage_2`, ... are the shares of the episodes that passed each stage, and `completed` of those that
    passed them all. `paid` and `violations` are means for an episode.
    """

    def __init__(self, every: int = 1000) -> None:
        super().__init__()
        self.every, self._due = every, 0

    def _init_callback(self) -> None:
        reward = unwrap_vec_wrapper(self.training_env, InstructionReward)
        if not isinstance(reward, InstructionReward):
            raise InputError("InstructionLogger needs an env wrapped in InstructionReward")
        gamma = getattr(self.model, "gamma", reward.discount)
        if reward.payment == "potential" and gamma != reward.discount:
            mismatch = f"InstructionReward uses gamma {reward.discount} and the algorithm {gamma}"
            warnings.warn(f"{mismatch}, so it may change the optimal policy", stacklevel=2)
        self._reward = reward
        self._due = min(self._due, self.model.num_timesteps + self.every)  # `learn` may have started again from zero

    def next_due(self) -> float:
        return math.inf

    def next_rollout_due(self) -> float:
        return self._due

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self._reward.outcomes and self.model.num_timesteps >= self._due:
            self._due = self.model.num_timesteps + self.every
            self._record()

    def _on_training_end(self) -> None:
        if self._reward.outcomes:
            self._record()

    def _record(self) -> None:
        outcomes = self._reward.outcomes
        for stage in range(1, max(outcome.n_stages for outcome in outcomes) + 1):
            passed = [outcome.stages_passed >= stage for outcome in outcomes if outcome.n_stages >= stage]
            self.logger.record(f"instruction/stage_{stage}", fmean(passed))
        self.logger.record("instruction/completed", fmean(each.stages_passed == each.n_stages for each in outcomes))
        self.logger.record("instruction/paid", fmean(outcome.paid for outcome in outcomes))
        self.logger.record("instruction/violations", fmean(outcome.violations for outcome in outcomes))

    def state_dict(self) -> State:
        return {"next_record": self._due}

    def load_state_dict(self, state: State) -> None:
        self._due = state["next_record"]
