"""One scale for tasks whose returns differ: (return - random) / (reference - random)."""

import logging
from contextlib import closing
from typing import Any

import numpy as np

from sb3_ext.config.env_ids import find_env
from sb3_ext.config.environments import build_env
from sb3_ext.config.recipe import EnvRecipe, TaskRecipe
from sb3_ext.runs.evaluation import evaluate
from sb3_ext.runs.evaluation_results import TaskScale

logger = logging.getLogger("sb3_ext")

RANDOM_EPISODES = 10


class _NoPolicy:
    """Its action is always replaced by a random one."""

    def predict(self, observation: Any, state: None, episode_start: np.ndarray, deterministic: bool) -> Any:
        return np.zeros(len(episode_start), dtype=np.int64), None


def task_scales(recipe: EnvRecipe) -> tuple[TaskScale, ...]:
    """Empty for a single env. The random return has a fixed seed, so that scores compare across runs."""
    return tuple(_scale(recipe, name, task) for name, task in recipe.tasks.items())


def _scale(recipe: EnvRecipe, name: str, task: TaskRecipe) -> TaskScale:
    alone = EnvRecipe(env_id=task.env, env_kwargs=recipe.env_kwargs | task.env_kwargs)
    with closing(build_env(alone.model_copy(update={"env_wrapper": recipe.env_wrapper}))) as venv:
        if (random_return := task.random_return) is None:
            random_return = evaluate(_NoPolicy(), venv, episodes=RANDOM_EPISODES, epsilon=1.0, seed=0).mean_return
    reference = find_env(task.env).reward_threshold if task.reference_return is None else task.reference_return
    if reference is None or reference <= random_return:
        reference = random_return + max(abs(random_return), 1.0)
        logger.warning(
            f"The task {name} has no reference_return or reward_threshold above its random return, "
            f"{random_return:.4g}, so a return of {reference:.4g} scores 1."
        )
    return TaskScale(name, int(venv.action_space.n), random_return, reference)  # type: ignore[attr-defined]
