"""What stood between the env and a saved model, rebuilt: wrappers, normalisation and frame stacking."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_ext.config import EnvRecipe
from sb3_ext.config.env_ids import UnknownEnvError, bare_id, find_env, is_atari
from sb3_ext.config.environments import build_env, frame_skip_fix, normalized
from sb3_ext.config.recipe import ENV_KEYS
from sb3_ext.errors import InputError, notice
from sb3_ext.loading.goals import VecJoinGoal, joins_goal
from sb3_ext.loading.matching import check_observations
from sb3_ext.loading.own_code import register_env, with_python_objects
from sb3_ext.loading.stored_run import StoredRun
from sb3_ext.loading.successors import AS_BEFORE, successor_of
from sb3_ext.loading.trust import restricted_imports, vet_run

_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"


@dataclass(frozen=True)
class Surroundings:
    name: str
    run: StoredRun
    model_space: spaces.Space
    normalizer: VecNormalize | None
    frame_stack: int
    trust: bool
    wrapper_statistics: VecNormalize | None = None  # for a `VecNormalize` among the run's `vec_env_wrapper`s

    def recipe(self, env_id: str | None = None) -> EnvRecipe:
        """For an env that gives raw observations. `env_id` is the user's own choice, in place of the stored one."""
        config = {key: value for key, value in self.run.config.items() if key not in ("normalize", "frame_stack")}
        vet_run(config, "", None, self.trust)
        config |= with_python_objects({key: config[key] for key in config if key in ENV_KEYS}, self.run, self.trust)
        if env_id is None and self.run.env_id is None:
            raise InputError(f"{self.name} does not say which env it was trained on; name one with --env")
        if "tasks" in config and env_id not in (None, self.run.env_id):
            raise InputError(f"{self.name} plays its own tasks, not {env_id}")
        if "tasks" in config:
            recipe = EnvRecipe.from_entry(str(self.run.env_id), config)
            for task_env in recipe.env_ids:
                register_env(task_env, self.run, self.trust)
            return recipe
        if env_id is not None and ":" in env_id:
            find_env(env_id)
        named = bare_id(env_id or str(self.run.env_id))
        register_env(named, self.run, self.trust)
        env_id = _current_id(named)
        recipe = EnvRecipe.from_entry(env_id, config or self._usual_config(env_id))
        if env_id != named:
            return _as_before(recipe)
        # A run that skipped 16 frames on its own env must go on doing so.
        return recipe if self.run.env_id == env_id and config else recipe.model_copy(update=frame_skip_fix(recipe))

    def raw_env(self, recipe: EnvRecipe, **settings: Any) -> VecEnv:
        with restricted_imports(self.trust):
            env = build_env(recipe, **settings)
        if self.wrapper_statistics is not None and unwrap_vec_normalize(env) is not None:
            normalized(env, recipe, deepcopy(self.wrapper_statistics), settings.get("training", False))
        return env.venv if isinstance(env, VecTransposeImage) else env

    def for_model(self, env: VecEnv, training: bool) -> VecEnv:
        """Training updates the agent's own statistics. Playing gets a frozen copy, which leaves rewards alone."""
        is_old_her = joins_goal(self.model_space, env.observation_space)
        if is_old_her and training:
            raise InputError(f"{self.name}: a HER model from before SB3 1.1 can play, but today's HER cannot train it")
        if self.normalizer is not None:
            check_observations(self.name, self.normalizer.observation_space, env.observation_space, images=False)
            normalizer = self.normalizer if training else deepcopy(self.normalizer)
            normalizer.set_venv(env)
            normalizer.action_space = env.action_space
            normalizer.training = training
            normalizer.norm_reward &= training
            env = normalizer
        if self.frame_stack > 1:
            env = VecFrameStack(env, self.frame_stack)
        return VecJoinGoal(env) if is_old_her else env

    def _usual_config(self, env_id: str) -> Mapping[str, Any]:
        if is_atari(find_env(env_id)) and is_atari_screen(self.model_space):
            notice(f"{self.name} has no config: assuming SB3's AtariWrapper")
            return {"env_wrapper": _ATARI_WRAPPER}
        return {}


def is_atari_screen(space: spaces.Space) -> bool:
    """As `AtariWrapper` leaves it, in any number of frames."""
    return (space.shape or ())[1:] == (84, 84)


def _current_id(env_id: str) -> str:
    with suppress(UnknownEnvError):
        find_env(env_id)  # imports the well-known package that has its successor
    successor = successor_of(env_id)
    if successor is None:
        return find_env(env_id).id
    notice(f"{env_id} is retired; using its successor {successor}, on which scores may differ")
    return successor


def _as_before(recipe: EnvRecipe) -> EnvRecipe:
    extra = EnvRecipe.from_entry(recipe.env_id, AS_BEFORE.get(recipe.env_id, {}))
    kwargs, wrappers = extra.env_kwargs | recipe.env_kwargs, extra.env_wrapper + recipe.env_wrapper
    return recipe.model_copy(update={"env_kwargs": kwargs, "env_wrapper": wrappers})
