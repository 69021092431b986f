"""Playing a policy on an env of its own, by episodes or by a step budget."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.config.env_ids import find_env, is_atari, is_minigrid
from sb3_ext.config.recipe import EnvRecipe
from sb3_ext.errors import InputError
from sb3_ext.runs.evaluation_results import Evaluation, TaskScale
from sb3_ext.storage.randomness import separate_randomness


def evaluate(
    model: Any,
    venv: VecEnv,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    deterministic: bool = True,
    epsilon: float = 0.0,
    seed: int | None = None,
    tasks: Sequence[TaskScale] = (),
) -> Evaluation:
    """Play `episodes` episodes of each task, or those that end within `steps` steps of it (one at least).

    `model` is anything with SB3's `predict`. With probability `epsilon` a random legal action replaces its choice.
    """
    if (episodes is None) == (steps is None) or (episodes or steps or 0) < 1:
        raise InputError("evaluate for a number of episodes or for a number of steps, of at least 1")
    if not 0 <= epsilon <= 1:
        raise InputError(f"epsilon must be between 0 and 1, not {epsilon}")
    action_spaces: list[spaces.Space] = [spaces.Discrete(task.n_actions) for task in tasks] or [venv.action_space]
    results = [Evaluation.empty(space) for space in action_spaces]
    copies = venv.num_envs // len(results)
    slots = [
        _Slot(result, space, _share(episodes, copy, copies), _share(steps, copy, copies))
        for copy in range(copies)
        for result, space in zip(results, action_spaces, strict=True)
    ]
    with _isolated(model, seed):
        _play(model, venv, slots, deterministic, epsilon, seed)
    return Evaluation.of_tasks(results, tasks) if tasks else results[0]


def manner_of_play(recipe: EnvRecipe, epsilon: float | None, deterministic: bool | None = None) -> dict[str, Any]:
    """For `evaluate`. An epsilon takes the place of the policy's own exploration, unless that is asked for too."""
    if deterministic is None:
        deterministic = epsilon is not None or _plays_deterministically(recipe)
    return {"deterministic": deterministic, "epsilon": epsilon or 0.0}


def _plays_deterministically(recipe: EnvRecipe) -> bool:
    """As in the zoo: on Atari and MiniGrid a deterministic policy gets stuck, so evaluation samples."""
    return not any(is_atari(spec) or is_minigrid(spec) for spec in map(find_env, recipe.env_ids))


def _share(total: int | None, copy: int, copies: int) -> int | None:
    """Each copy plays a fixed share: stopping at the first episodes to end would favour short ones."""
    return None if total is None else (total + copy) // copies


class _Slot:
    """One env's part in an evaluation."""

    def __init__(self, result: Evaluation, space: spaces.Space, episodes: int | None, steps: int | None) -> None:
        self.result, self.space = result, deepcopy(space)
        self._episodes_left, self._steps_left = episodes, steps
        self._rewards: list[float] = []

    @property
    def active(self) -> bool:
        if self._steps_left is None:
            return bool(self._episodes_left)
        return self._steps_left > 0 or not self.result.returns

    def record(self, action: Any, reward: float, done: bool, info: dict[str, Any]) -> None:
        self._rewards.append(float(reward))
        self.result.count_step(
            int(action - self.space.start) if isinstance(self.space, spaces.Discrete) else None, reward
        )
        if self._steps_left is not None:
            self._steps_left -= 1
        lost_a_life = "lives" in info and not info.get("TimeLimit.truncated")
        if done and ("episode" in info or not lost_a_life):
            # Monitor has the true return. It misses only an episode that a wrapper outside it has ended.
            episode = info.get("episode", {"r": sum(self._rewards), "l": len(self._rewards)})
            self.result.count_episode(episode["r"], episode["l"], info.get("is_success"))
            self._rewards = []
            self._episodes_left = self._episodes_left and self._episodes_left - 1

    def random_action(self, mask: np.ndarray | None) -> Any:
        if mask is not None and isinstance(self.space, spaces.Discrete):
            return self.space.sample(mask[: self.space.n].astype(np.int8))
        if mask is not None and isinstance(self.space, spaces.MultiDiscrete):
            return self.space.sample(tuple(np.split(mask.ravel().astype(np.int8), self.space.nvec.cumsum()[:-1])))
        return self.space.sample()


def _play(model: Any, venv: VecEnv, slots: list[_Slot], deterministic: bool, epsilon: float, seed: int | None) -> None:
    has_masks = venv.has_attr("action_masks")
    takes_masks = has_masks and _takes_masks(model)
    for slot in slots:
        slot.space.seed(np.random.randint(2**31))
    observations, state, starts = _fresh_start(venv, seed), None, np.ones(venv.num_envs, dtype=bool)
    while any(slot.active for slot in slots):
        masks = np.stack(venv.env_method("action_masks")) if has_masks else None
        actions, state = model.predict(
            observations,
            state=state,
            episode_start=starts,
            deterministic=deterministic,
            **({"action_masks": masks} if takes_masks else {}),
        )
        for index in np.flatnonzero(np.random.random(len(slots)) < epsilon) if epsilon else ():
            actions[index] = slots[index].random_action(None if masks is None else masks[index])
        observations, rewards, starts, infos = venv.step(actions)
        for slot, action, reward, done, info in zip(slots, actions, rewards, starts, infos, strict=True):
            if slot.active:
                slot.record(action, reward, done, info)


def _takes_masks(model: Any) -> bool:
    parameters = inspect.signature(model.predict).parameters
    return "action_masks" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _fresh_start(venv: VecEnv, seed: int | None) -> Any:
    if seed is not None:
        venv.seed(seed)
    # Otherwise Atari's episodic-life wrapper would go on with the game that the last evaluation left.
    venv.env_method("set_wrapper_attr", "was_real_done", True, force=False)
    return venv.reset()


@contextmanager
def _isolated(model: Any, seed: int | None) -> Iterator[None]:
    """Evaluating, or not, must not change what training does next."""
    generator = model.action_space.np_random if hasattr(model, "action_space") else np.random.default_rng()
    before = generator.bit_generator.state
    with separate_randomness(seed):
        generator.bit_generator.state = type(generator.bit_generator)(np.random.randint(2**31)).state
        try:
            yield
        finally:
            generator.bit_generator.state = before
