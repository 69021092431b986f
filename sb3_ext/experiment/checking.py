"""Checking every entry of a hyperparameter file without training."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import gymnasium

from sb3_ext.errors import InputError, OptionError
from sb3_ext.experiment.config import RunConfig, RunSettings
from sb3_ext.experiment.config.checks import CHECKS, blamed_on
from sb3_ext.experiment.config.documents import Document
from sb3_ext.experiment.config.sources import SINGLE_ENTRY, read_entries
from sb3_ext.experiment.env_ids import UnknownEnvError, find_env
from sb3_ext.experiment.environments import env_misuse
from sb3_ext.experiment.models import BufferTooLargeError, check_fit, check_memory, training_env
from sb3_ext.experiment.registry import algorithm_class
from sb3_ext.storage.imports import ImportPathError

_FOR_ANY_ENV = (SINGLE_ENTRY, "default", "atari")
# True of this machine, and perhaps not of the one that will train.
_ONLY_HERE = (
    UnknownEnvError,
    ImportPathError,
    ImportError,
    gymnasium.error.DependencyNotInstalled,
    BufferTooLargeError,
)


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    message: str


def check_file(source: str | Path, algo: str) -> dict[str, list[Finding]]:
    """The findings for each entry. A fault in the file as a whole is raised."""
    algorithm_class(algo)
    document = read_entries(source)
    with warnings.catch_warnings(action="ignore"):  # each old env id would warn
        return {name: list(_check_entry(document, name, algo)) for name in document.data}


def _check_entry(document: Document, name: str, algo: str) -> Iterator[Finding]:
    has_env = name.lower() not in _FOR_ANY_ENV
    env = name if has_env else "CartPole-v1"  # a stand-in, never built
    try:
        config = RunConfig.from_entry(algo, env, document, name, RunSettings(seed=0, checkpoints=False))
        if "n_timesteps" not in config.hyperparams:
            yield Finding("warning", config.describe(OptionError("", "no n_timesteps, so training needs -n")))
            config = replace(config, hyperparams=config.hyperparams | {"n_timesteps": 1})
        with config.located():
            config = config.normalized()
    except InputError as error:
        yield Finding(_level(error), str(error))
        return
    findings = [finding for check in CHECKS if (finding := _attempt(check, config))]
    if not findings:  # these would only repeat them
        later = [_check_search, _check_with_env] if has_env else [_check_search]
        findings = [finding for check in later if (finding := _attempt(check, config))]
    yield from dict.fromkeys(findings)


def _check_search(config: RunConfig) -> None:
    if config.search is not None:
        from sb3_ext.experiment.tuning.space_fitting import fit_space

        fit_space(config)


def _check_with_env(config: RunConfig) -> None:
    if not config.recipe.tasks:
        with blamed_on(""):
            find_env(config.env)
    with closing(training_env(config, n_envs=1)) as env:
        check_fit(config, env)
        check_memory(config, env)
    if misuse := env_misuse(config.recipe):
        raise OptionError("", misuse)


def _attempt(check: Callable[[RunConfig], None], config: RunConfig) -> Finding | None:
    try:
        check(config)
    except InputError as error:
        return Finding(_level(error), config.describe(error) if isinstance(error, OptionError) else str(error))
    return None


def _level(error: BaseException | None) -> Literal["error", "warning"]:
    while error is not None and not isinstance(error, _ONLY_HERE):
        error = error.__cause__
    return "error" if error is None else "warning"
