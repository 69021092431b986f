"""The training env of a run whose `asynchronous` mode steps envs apart."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, is_vecenv_wrapped

from sb3_ext.config import RunConfig
from sb3_ext.config.env_ids import find_env
from sb3_ext.config.environments import build_env, normalized
from sb3_ext.config.recipe import EnvRecipe
from sb3_ext.errors import OptionError
from sb3_ext.parallel.modes import parse_mode
from sb3_ext.processes.worker_env import WorkerVecEnv
from sb3_ext.processes.workers import DEFAULT_TIMEOUT


def build_worker_env(config: RunConfig, saved_normalizer: VecNormalize | None) -> VecEnv:
    """Each of `n_envs` workers builds the whole recipe but its normalisation, whose statistics the learner keeps."""
    make, mode = worker_env_maker(config, saved_normalizer), parse_mode(config.options["asynchronous"])
    venv: VecEnv = WorkerVecEnv([make] * config.training.n_envs, (mode and mode.timeout) or DEFAULT_TIMEOUT)
    with ExitStack() as on_error:
        on_error.callback(venv.close)
        venv.seed(config.settings.seed)
        venv = normalized(venv, config.recipe, saved_normalizer, training=True)
        on_error.pop_all()
    return venv


def worker_env_maker(config: RunConfig, saved_normalizer: VecNormalize | None) -> Callable[[], VecEnv]:
    """It is tried here, so a recipe that workers cannot follow is refused before any process is started."""
    recipe, settings = config.recipe, config.settings
    if recipe.language is not None:
        raise OptionError("language", "shaping follows all envs in step, so of the asynchronous modes it takes hogwild")
    if settings.vec_env == "subproc":
        raise OptionError("asynchronous", "already gives each env a process; leave out --vec-env subproc")
    is_normalized = recipe.normalize is not None or saved_normalizer is not None
    specs = [*map(find_env, recipe.env_ids)]
    make = partial(_build, recipe.model_copy(update={"normalize": None}), settings.vec_env, specs)
    with closing(make()) as sample:
        if is_vecenv_wrapped(sample, VecNormalize):
            raise OptionError(
                "vec_env_wrapper", "each asynchronous worker would have its own VecNormalize; use normalize"
            )
        if is_normalized and (recipe.frame_stack or is_vecenv_wrapped(sample, VecTransposeImage)):
            raise OptionError("normalize", "with asynchronous workers, it cannot come before frame_stack or images")
    return make


def _build(recipe: EnvRecipe, vec_env: str, specs: list[EnvSpec]) -> VecEnv:
    for spec in specs:  # whatever registered them has not run in a worker
        if isinstance(spec.entry_point, str):  # its package may register it, and would warn of a second entry
            with suppress(ImportError, gymnasium.error.DependencyNotInstalled):  # `build_env` explains these
                load_env_creator(spec.entry_point)
        gymnasium.registry.setdefault(spec.id, spec)
    return build_env(recipe, training=True, vec_env=vec_env)
