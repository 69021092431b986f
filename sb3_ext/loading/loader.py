"""`sb3_ext.load`: find the files, read them as data, and put the agent together."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium
import psutil
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ext.config import EnvRecipe
from sb3_ext.config.registry import LIBRARIES, algorithm_class, keyword_parameters
from sb3_ext.errors import InputError, notice
from sb3_ext.loading.agent import Agent
from sb3_ext.loading.inference import infer_algorithm
from sb3_ext.loading.layout import AgentFiles, Checkpoint, locate
from sb3_ext.loading.models import explained, open_model, restore_model, spaces_for
from sb3_ext.loading.stored_run import StoredRun, read_run
from sb3_ext.loading.surroundings import Surroundings, is_atari_screen
from sb3_ext.loading.training import read_normalizer
from sb3_ext.loading.upgrades import release
from sb3_ext.replay.storage import replay_bytes
from sb3_ext.storage.imports import is_import_path
from sb3_ext.storage.known import UntrustedError
from sb3_ext.storage.model_zip import SavedModel
from sb3_ext.storage.pickles import error_in

_TOKEN_BUFFER = 1000
_LIBRARY_PREFIXES = tuple(f"{library}{mark}" for library in LIBRARIES for mark in ".:")


def load(
    source: str | Path,
    env: str | gymnasium.Env | VecEnv | None = None,
    *,
    best: bool = False,
    checkpoint: Checkpoint = None,
    algo: str | None = None,
    trust: bool = False,
    **options: Any,
) -> Agent:
    """The agent in a run folder (ours or the zoo's), an SB3 or sb3-contrib zip, or `hf://owner/name`.

    Nothing stored in the files is run.

    :param env: only for training on: an id, which gets the run's wrappers, or an env that gives raw observations.
    :param best: take the run's best model instead of its final one.
    :param checkpoint: take the run's model of this many steps, or the `"last"` of them.
    :param algo: a name or an import path, where the inferred algorithm is not the one wanted.
    :param trust: allow classes from outside the known libraries, which runs their code.
    :param options: arguments of the algorithm that replace the saved ones, such as `device` or `double`.
    """
    stored = open_agent(source, best, checkpoint, algo, trust, options)
    if env is None:
        stored.adopt_todays_bounds()
        return stored.restore(None, **_replay_without_env(stored.saved, options) | options)
    return stored.restore(stored.training_env(env, options.get("seed")), **options)


@dataclass
class StoredAgent:
    """Read and checked, but not yet built."""

    files: AgentFiles
    saved: SavedModel
    algo: str
    algorithm: type[BaseAlgorithm]
    surroundings: Surroundings

    def restore(self, env: VecEnv | None, **options: Any) -> Agent:
        model = restore_model(self.saved, self.algorithm, env, self.surroundings.trust, **options)
        return Agent(model, self.algo, Path(self.saved.name), self.surroundings)

    def restore_to_play(self, device: str) -> Agent:
        """With next to no replay buffer, and no wait for the fused engine to compile."""
        options: dict[str, Any] = {"buffer_size": _TOKEN_BUFFER} if "buffer_size" in self.saved.attributes else {}
        if "engine" in keyword_parameters(self.algorithm):
            options["engine"] = "torch"
        return self.restore(None, device=device, **options, **_without_hindsight(self.saved))

    def adopt_todays_bounds(self) -> None:
        """Since gym's time some envs state other bounds for the same observations, which `set_env` would refuse."""
        surroundings = self.surroundings
        if release(self.saved) >= (2, 0) or surroundings.normalizer is not None or surroundings.run.env_id is None:
            return
        # Predicting needs no env, so one that is missing or broken here is no obstacle.
        with suppress(Exception), closing(surroundings.raw_env(surroundings.recipe())) as raw:
            env = BaseAlgorithm._wrap_env(surroundings.for_model(raw, training=False))
            self.saved.attributes |= spaces_for(self.saved, env)

    def training_env(self, env: str | gymnasium.Env | VecEnv, seed: int | None) -> VecEnv:
        if isinstance(env, str):
            recipe = self.surroundings.recipe(env)
            n_envs = max(self.saved.attributes.get("n_envs", 1) // len(recipe.env_ids), 1)
            env = self.surroundings.raw_env(recipe, n_envs=n_envs, seed=seed, training=True)
        elif isinstance(env, gymnasium.Env):
            monitored = env if is_wrapped(env, Monitor) else Monitor(env)
            env = DummyVecEnv([lambda: monitored])
        elif self.surroundings.normalizer is not None and unwrap_vec_normalize(env) is not None:
            raise InputError("give the env without VecNormalize: the agent's own statistics are put around it")
        return self.surroundings.for_model(env, training=True)


def open_agent(
    source: str | Path, best: bool, checkpoint: Checkpoint, algo: str | None, trust: bool, given: dict[str, Any]
) -> StoredAgent:
    files = locate(source, best, checkpoint)
    run = read_run(files)
    saved = open_model(files, run.config, trust, given)
    with explained(saved.name):
        algo = algo or _algorithm_of(run, saved, trust)
        if (tasks := saved.attributes.get("_tasks")) and not run.config:  # a bare zip knows its tasks' names
            run = replace(run, env_id="tasks", config={"tasks": [task["name"] for task in tasks]})
    return StoredAgent(files, saved, algo, algorithm_class(algo), _surroundings(files, run, saved, trust))


def _algorithm_of(run: StoredRun, saved: SavedModel, trust: bool) -> str:
    """The zip knows best: the zoo's `her` names no algorithm. Only a user's own class is taken from the run."""
    if run.algo is None or not is_import_path(run.algo) or run.algo.startswith(_LIBRARY_PREFIXES):
        return infer_algorithm(saved)
    if not trust:
        raise UntrustedError(f"{saved.name}: the algorithm {run.algo!r} is not one of the known classes")
    return run.algo


def _surroundings(files: AgentFiles, run: StoredRun, saved: SavedModel, trust: bool) -> Surroundings:
    try:
        recipe = EnvRecipe.from_entry("", {key: run.config.get(key) for key in ("normalize", "frame_stack")})
    except InputError as error:
        raise error_in(f"{files.settings}/config.yml", error) from error
    space = saved.attributes["observation_space"]
    frames = space.shape[0] if not run.config and is_atari_screen(space) else recipe.frame_stack or 1
    normalizer = _normalizer(files, recipe, saved, trust)
    of_wrapper = read_normalizer(files, trust) if normalizer is None and run.config.get("vec_env_wrapper") else None
    return Surroundings(saved.name, run, space, normalizer, frames, trust, of_wrapper)


def _normalizer(files: AgentFiles, recipe: EnvRecipe, saved: SavedModel, trust: bool) -> VecNormalize | None:
    has_config = files.settings is not None and (files.settings / "config.yml").is_file()
    if files.statistics is not None and (recipe.normalize or not has_config):
        return read_normalizer(files, trust)
    if recipe.normalize and recipe.normalize.norm_obs:
        raise InputError(f"{files.settings}: the run normalises its observations, but vecnormalize.pkl is missing")
    if not has_config and was_normalized(saved):
        notice(f"{saved.name} was trained under VecNormalize, and no vecnormalize.pkl lies beside it")
    return None


def was_normalized(saved: SavedModel) -> bool:
    """Whether the model shows that it was trained under `VecNormalize`. Only an on-policy one can."""
    return "gae_lambda" in saved.attributes and saved.attributes.get("_last_original_obs") is not None


def _without_hindsight(saved: SavedModel) -> dict[str, Any]:
    buffer = saved.attributes.get("replay_buffer_class")
    needs_env = isinstance(buffer, type) and issubclass(buffer, HerReplayBuffer)
    return {"replay_buffer_class": None, "replay_buffer_kwargs": {}} if needs_env else {}


def _replay_without_env(saved: SavedModel, given: dict[str, Any]) -> dict[str, Any]:
    """Someone who only wants to predict is not stopped by the replay buffer."""
    if options := _without_hindsight(saved):
        notice(f"{saved.name}: HER needs an env, so the model has a plain replay buffer; to train, load it with env=")
    attributes = saved.attributes
    if "buffer_size" in attributes and "buffer_size" not in given:
        with explained(saved.name):
            needed = replay_bytes(
                attributes["observation_space"], attributes["action_space"], attributes["buffer_size"], False
            )
        if needed > psutil.virtual_memory().available:
            notice(
                f"{saved.name}: its replay buffer would take {needed / 1e9:.1f} GB; to train, load it with buffer_size="
            )
            options["buffer_size"] = _TOKEN_BUFFER
    return options
