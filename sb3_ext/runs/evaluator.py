"""A run's evaluations: on an env of their own, logged, with the best model kept."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from tqdm import tqdm

from sb3_ext.config import RunConfig, RunSettings
from sb3_ext.config.environments import build_env, frame_skip_fix
from sb3_ext.config.recipe import EnvRecipe
from sb3_ext.runs.evaluation import evaluate, manner_of_play
from sb3_ext.runs.evaluation_results import Evaluation
from sb3_ext.runs.saving import save_model
from sb3_ext.runs.scoring import task_scales
from sb3_ext.storage.atomic import atomic_write
from sb3_ext.storage.run_folder import RunFolder

OnEvaluation = Callable[[int, Evaluation], bool | None]


class Evaluator:
    def __init__(self, config: RunConfig, model: BaseAlgorithm) -> None:
        self._settings, self._model = config.settings, model
        recipe = _evaluation_recipe(config)
        self._tasks = task_scales(recipe)
        self._protocol = _budget(config) | manner_of_play(recipe, config.training.evaluation.epsilon)
        self._env = build_env(
            recipe,
            n_envs=self._settings.n_eval_envs,
            vec_env=self._settings.vec_env,
            normalizer=deepcopy(model.get_vec_normalize_env()),
        )
        self.history: list[tuple[int, Evaluation]] = []

    def periodic(self, folder: RunFolder, on_evaluation: OnEvaluation | None) -> bool | None:
        steps, result = self._model.num_timesteps, self._evaluate("eval")
        is_best = all(result.score > earlier.score for _, earlier in self.history)
        self.history.append((steps, result))
        folder.follow()
        self.write_history(folder)
        if is_best:
            save_model(self._model, folder, folder.best_model)
        if self._settings.verbose > 0:
            returns = ", ".join(
                f"{name} {each.mean_return:.2f}" for name, each in (result.tasks or {"return": result}).items()
            )
            tqdm.write(f"Evaluation at {steps:,} steps: {returns}{' (best so far)' * is_best}")
        return on_evaluation(steps, result) if on_evaluation else None

    def final(self, folder: RunFolder) -> Evaluation:
        """On episodes that no periodic evaluation has played."""
        if not self.history:
            folder.follow()
            save_model(self._model, folder, folder.best_model)
        return self._evaluate("final")

    def _evaluate(self, section: str) -> Evaluation:
        trained, frozen = self._model.get_vec_normalize_env(), unwrap_vec_normalize(self._env)
        if trained is not None and frozen is not None and trained.norm_obs:
            frozen.obs_rms = trained.obs_rms  # shared, and only read
        number = 0 if section == "final" else len(self.history) + 1  # so the final score does not depend on the others
        seed = np.random.SeedSequence([self._settings.seed, number]).generate_state(1)
        result = evaluate(
            self._model,
            self._env,
            seed=int(seed[0]) // 2,  # each slot adds its index, and NumPy's seeds end at 2**32
            tasks=self._tasks,
            **self._protocol,
        )
        self._log(section, result)
        return result

    def _log(self, section: str, result: Evaluation) -> None:
        logger = self._model.logger
        for prefix, each in {section: result, **{f"{section}/{name}": t for name, t in result.tasks.items()}}.items():
            values = {"mean_reward": each.mean_return, "std_reward": each.std_return, "score": each.score}
            for name, value in (
                values | {"mean_ep_length": each.mean_length, "success_rate": each.success_rate}
            ).items():
                if value is not None:
                    logger.record(f"{prefix}/{name}", value, exclude="stdout")
        logger.record("time/total_timesteps", self._model.num_timesteps, exclude=("tensorboard", "stdout"))
        logger.dump(self._model.num_timesteps)

    def write_history(self, folder: RunFolder) -> None:
        """`evaluations.npz`, with the zoo's keys."""
        if not self.history:
            return
        steps, results = zip(*self.history, strict=True)
        arrays: dict[str, Any] = {
            "timesteps": steps,
            "results": _rows([result.returns for result in results]),
            "ep_lengths": _rows([result.lengths for result in results]),
            "scores": [result.score for result in results],
        }
        if all(len(result.successes) == len(result.returns) for result in results):
            arrays["successes"] = _rows([result.successes for result in results])
        if names := list(results[0].tasks):
            arrays |= {
                f"results_{i}": _rows([result.tasks[name].returns for result in results])
                for i, name in enumerate(names)
            }
            arrays["tasks"] = names
        with atomic_write(folder.path / "evaluations.npz") as file:
            np.savez(file, **arrays)

    def state_dict(self) -> dict[str, Any]:
        return {"history": [(steps, result.as_data()) for steps, result in self.history]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = [(steps, Evaluation.from_data(result)) for steps, result in state["history"]]

    def close(self) -> None:
        self._env.close()


def _budget(config: RunConfig) -> dict[str, Any]:
    """The entry's steps, unless `--eval-episodes` has been changed."""
    steps, episodes = config.training.evaluation.steps, config.settings.eval_episodes
    is_changed = episodes != RunSettings.model_fields["eval_episodes"].default
    return {"episodes": episodes} if steps is None or is_changed else {"steps": steps}


def _rows(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Under a step budget, evaluations differ in their number of episodes. The shorter rows end in NaN."""
    width = max(map(len, rows))
    return np.array([[*row, *[np.nan] * (width - len(row))] for row in rows])


def _evaluation_recipe(config: RunConfig) -> EnvRecipe:
    """The training env's, unless `--eval-env-kwargs` replaces its arguments."""
    if config.settings.eval_env_kwargs is None:
        return config.recipe
    recipe = config.recipe.model_copy(update={"env_kwargs": config.settings.eval_env_kwargs})
    return recipe.model_copy(update=frame_skip_fix(recipe))
