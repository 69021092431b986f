"""One run, fully described and validated."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.config.atari import frame_skip_fix
from sb3_ext.config.checks import CHECKS, refuse_missing_objects
from sb3_ext.config.documents import Document
from sb3_ext.config.env_ids import find_env, register_for_backend
from sb3_ext.config.hyperparameters import Training, constructor_options
from sb3_ext.config.language import InstructionConfig
from sb3_ext.config.overrides import apply_overrides, parse_expression_keys, without_rivals
from sb3_ext.config.recipe import EnvRecipe
from sb3_ext.config.registry import ALGORITHMS, algorithm_class, algorithm_name, keyword_parameters
from sb3_ext.config.settings import RunSettings
from sb3_ext.config.sizes import out_of_memory
from sb3_ext.config.sources import choose_entry, read_entries, shipped_file
from sb3_ext.errors import InputError, OptionError
from sb3_ext.rules.validation import validate_flags, validate_model
from sb3_ext.storage.imports import import_modules

logger = logging.getLogger("sb3_ext")


@dataclass(frozen=True)
class RunConfig:
    """Make one with `load_config`, and vary it with `with_overrides` and `with_settings`."""

    algo: str
    env: str
    hyperparams: dict[str, Any]  # plain data, as the run's config.yml holds it
    settings: RunSettings
    search: Any = None
    conf_file: str | None = None
    pinned: frozenset[str] = frozenset()  # the dotted keys that overrides set
    origins: dict[str, str] = field(default_factory=dict, compare=False)  # dotted key -> "file:line: entry"

    @classmethod
    def from_entry(cls, algo: str, env: str, document: Document, name: str, settings: RunSettings) -> "RunConfig":
        """Not yet checked, so that overrides can still complete it."""
        if faults := document.faults_in(name):
            raise InputError(faults[0].message)
        label = f": {name}" if name else ""
        paths = [(), *(path[1:] for path in document.lines if path[0] == name)]
        origins = {".".join(path): document.where(name, *path) + label for path in paths}
        config = cls(algo, env, {}, settings, document.data[name].get("search"), origins=origins)
        with config.located():
            entry = parse_expression_keys({k: v for k, v in document.data[name].items() if k != "search"})
        own_keys = [key for key in entry if (name, key) not in document.inherited]
        return replace(config, hyperparams=without_rivals(entry, own_keys))

    @cached_property
    def algorithm(self) -> type[BaseAlgorithm]:
        return algorithm_class(self.algo)

    @property
    def algo_name(self) -> str:
        """Fit for a folder's name, also where `algo` is an import path."""
        return re.split("[.:]", self.algo)[-1].lower()

    @cached_property
    def options(self) -> dict[str, Any]:
        """The part of `hyperparams` that goes to the algorithm's constructor."""
        return constructor_options(self.algorithm, self.hyperparams)

    @cached_property
    def training(self) -> Training:
        if "n_timesteps" not in self.hyperparams:
            raise OptionError("n_timesteps", "is missing. Add it to the entry, or give -n.")
        return validate_model(Training, {k: v for k, v in self.hyperparams.items() if k in Training.model_fields})

    @cached_property
    def recipe(self) -> EnvRecipe:
        gamma = keyword_parameters(self.algorithm).get("gamma")
        return EnvRecipe.from_entry(self.env, {"gamma": gamma.default if gamma else None} | self.hyperparams)

    @property
    def n_timesteps(self) -> int:
        return self.training.n_timesteps

    def with_overrides(self, overrides: Mapping[str, Any]) -> "RunConfig":
        """This config with values set by dotted key, checked again."""
        changed = replace(self, pinned=self.pinned | set(overrides))
        with changed.located():
            hyperparams = apply_overrides(self.hyperparams, overrides, self.pinned)
        if "search" in hyperparams:
            changed = replace(changed, search=hyperparams.pop("search"))
        return replace(changed, hyperparams=hyperparams).checked()

    def with_settings(self, **settings: Any) -> "RunConfig":
        return replace(self, settings=validate_flags(RunSettings, dict(self.settings) | settings))

    def checked(self) -> "RunConfig":
        """This config, once everything that can be known without building the env has been found right."""
        with self.located():
            config = self.normalized()
            for check in CHECKS:
                check(config)
        return config

    def normalized(self) -> "RunConfig":
        """This config with its values in the types that the schema gives them."""
        refuse_missing_objects(self.hyperparams)
        options, counts = self.options, {key: getattr(self.training, key) for key in ("n_timesteps", "n_envs")}
        exact = {key: (options | counts).get(key, value) for key, value in self.hyperparams.items()}
        if algorithm_name(self.algorithm) == "multihead_dqn" and not exact.get("tasks"):
            exact["tasks"] = [self.env]
        if isinstance(self.recipe.language, InstructionConfig):
            exact["language"] = self.recipe.language.with_plan()
        return replace(self, hyperparams=exact | frame_skip_fix(self.recipe))

    @contextmanager
    def located(self) -> Iterator[None]:
        """Add the file and line to the `OptionError`s of the block, and blame a setting where memory runs out."""
        try:
            yield
        except OptionError as error:
            raise InputError(self.describe(error)) from error
        except MemoryError:
            too_large = out_of_memory(self)
            raise InputError(self.describe(too_large)) from too_large

    def describe(self, error: OptionError) -> str:
        message = str(error) if error.key else error.reason
        parts = error.key.split(".")
        keys = [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
        if self.pinned.intersection(keys):
            return f"override: {message}"
        return next((f"{self.origins[key]}: {message}" for key in keys if key in self.origins), message)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def load_config(
    algo: str,
    env: str,
    conf_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    **settings: Any,
) -> RunConfig:
    """The entry for `env` in `conf_file`, by default the shipped one, under `overrides` and the `RunSettings` given."""
    run_settings = validate_flags(RunSettings, settings)
    import_modules(run_settings.gym_packages)
    algorithm = algorithm_class(algo)
    document = read_entries(conf_file or shipped_file(algorithm))
    for entry in (overrides, document.data.get(env), document.data.get("default")):
        register_for_backend(env, entry)
    name = choose_entry(document, env)
    algo = algo.lower() if algo.lower() in ALGORITHMS else algo
    if "tasks" not in document.data[name] and "tasks" not in (overrides or {}):
        find_env(env)
    config = RunConfig.from_entry(algo, env, document, name, run_settings)
    if faults := document.faults:
        others = f" `sb3-ext check` lists all {len(faults)} faults." if len(faults) > 1 else ""
        logger.warning(f"{faults[0].message} That is outside the entry {name!r}, so it is ignored.{others}")
    return replace(config, conf_file=str(conf_file) if conf_file else None).with_overrides(overrides or {})
