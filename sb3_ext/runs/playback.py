"""A stored agent on its env, for `evaluate` and `enjoy`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.config import EnvRecipe
from sb3_ext.config.hyperparameters import EvaluationPlan
from sb3_ext.loading.loader import StoredAgent
from sb3_ext.loading.models import spaces_for
from sb3_ext.loading.trust import restricted_imports
from sb3_ext.runs.evaluation import evaluate, manner_of_play
from sb3_ext.runs.evaluation_results import Evaluation, TaskScale
from sb3_ext.runs.scoring import task_scales

_ENDLESS = 2**62


@dataclass
class Playback:
    model: BaseAlgorithm
    env: VecEnv
    recipe: EnvRecipe
    tasks: tuple[TaskScale, ...]
    plan: EvaluationPlan

    @classmethod
    def of(
        cls, stored: StoredAgent, env_id: str | None, n_envs: int, env_kwargs: Mapping[str, Any], device: str = "auto"
    ) -> "Playback":
        surroundings = stored.surroundings
        recipe, plan = surroundings.recipe(env_id), EvaluationPlan.of(surroundings.run.config.get("evaluation"))
        model = stored.restore_to_play(device).model
        raw = surroundings.raw_env(recipe, n_envs=n_envs, env_kwargs=env_kwargs)
        try:
            env = BaseAlgorithm._wrap_env(surroundings.for_model(raw, training=False))
            spaces_for(stored.saved, env)
            with restricted_imports(surroundings.trust):
                return cls(model, env, recipe, task_scales(recipe), plan)
        except BaseException:
            raw.close()
            raise

    def evaluate(
        self,
        deterministic: bool | None = None,
        epsilon: float | None = None,
        env: VecEnv | None = None,
        **settings: Any,
    ) -> Evaluation:
        """Unless told how, it plays as in the run's own evaluations."""
        if deterministic is None and epsilon is None:
            epsilon = self.plan.epsilon
        settings |= manner_of_play(self.recipe, epsilon, deterministic)
        return evaluate(self.model, env or self.env, tasks=self.tasks, **settings)

    def watch(
        self,
        env: VecEnv,
        episodes: int | None,
        steps: int | None,
        on_step: Callable[[list[dict[str, Any]]], None],
        **settings: Any,
    ) -> None:
        """Play until `episodes` of each task or `steps` steps, whichever comes first, be it in mid-episode."""
        with suppress(_OutOfSteps):
            self.evaluate(env=_Watched(env, steps or _ENDLESS, on_step), episodes=episodes or _ENDLESS, **settings)


class _OutOfSteps(Exception):
    pass


class _Watched(VecEnvWrapper):
    def __init__(self, venv: VecEnv, steps: int, on_step: Callable[[list[dict[str, Any]]], None]) -> None:
        super().__init__(venv)
        self._steps_left, self._on_step = steps, on_step

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self._on_step(result[3])
        self._steps_left -= 1
        if self._steps_left <= 0:
            raise _OutOfSteps
        return result
