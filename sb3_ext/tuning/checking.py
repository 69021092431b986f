"""Checking every entry of a hyperparameter file without training."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import gymnasium

from sb3_ext.config import RunConfig, RunSettings
from sb3_ext.config.documents import Document
from sb3_ext.config.env_ids import UnknownEnvError, find_env, register_for_backend
from sb3_ext.config.environments import env_misuse
from sb3_ext.config.overrides import EXPRESSION_KEYS, parse_expression_keys
from sb3_ext.config.recipe import ENV_KEYS
from sb3_ext.config.registry import algorithm_class
from sb3_ext.config.run_config import CHECKS, name_checks
from sb3_ext.config.sizes import TooLargeError
from sb3_ext.config.sources import SINGLE_ENTRY, read_entries
from sb3_ext.errors import InputError, OptionError
from sb3_ext.rules.validation import blamed_on
from sb3_ext.runs.building import check_fit, check_memory, training_env
from sb3_ext.storage.imports import ImportPathError, is_import_path

MAX_FINDINGS = 50  # for one entry

_FOR_ANY_ENV = (SINGLE_ENTRY, "default", "atari")
# True of this machine, and perhaps not of the one that will train.
_ONLY_HERE = (
    UnknownEnvError,
    ImportPathError,
    ImportError,
    gymnasium.error.DependencyNotInstalled,
    TooLargeError,
)
# Settings that cannot be judged once another has been set aside.
_DEPENDENTS = {"noise_type": "noise_std", "noise_std": "noise_type", "replay_buffer_class": "replay_buffer_kwargs"}


class Finding(NamedTuple):
    """One thing that is wrong with an entry. A warning may hold only on this machine."""

    level: Literal["error", "warning"]
    message: str


def check_file(source: str | Path, algo: str) -> dict[str, list[Finding]]:
    """The findings for each entry. A fault in the file as a whole is raised."""
    algorithm_class(algo)
    document = read_entries(source)
    for fault in document.faults:
        if not fault.path:
            raise InputError(fault.message)
    with warnings.catch_warnings(action="ignore"):  # each old env id would warn
        return {name: _EntryCheck(document, name, algo).run() for name in document.data}


class _EntryCheck:
    """Lists all that is wrong with one entry. Validation stops at an error, so each wrong setting is set aside."""

    def __init__(self, document: Document, name: str, algo: str) -> None:
        self._has_env = name.lower() not in _FOR_ANY_ENV
        self._faults = document.faults_in(name)
        self._entry = document.data[name]
        self._findings = [Finding("error", fault.message) for fault in self._faults]
        self._set_aside: list[str] = []
        env = name if self._has_env else "CartPole-v1"  # a stand-in, never built
        parsed = {key: value for key, value in self._entry.items() if key not in EXPRESSION_KEYS}
        sound = replace(document, data={name: parsed}, faults=[])
        self._config = RunConfig.from_entry(algo, env, sound, name, RunSettings(seed=0, checkpoints=False))

    def run(self) -> list[Finding]:
        if self._faults and not self._entry:
            return self._findings
        self._parse_expressions()
        for fault in self._faults:
            self._drop(".".join(fault.path[1:]))
        if "n_timesteps" not in self._entry:
            missing = OptionError("", "no n_timesteps, so training needs -n")
            self._findings.append(Finding("warning", self._config.describe(missing)))
        self._replace({"search": self._config.search} | self._config.hyperparams)
        if self._passes(RunConfig.normalized):
            self._config = self._config.normalized()
            for check in name_checks(self._config):
                self._attempt(check)
            if all([self._passes(check) for check in CHECKS]):  # noqa: C419 (every check must run)
                self._passes(_check_search)
                if self._has_env and not any(key.split(".")[0] in ENV_KEYS for key in self._set_aside):
                    self._passes(_check_with_env)
        return list(dict.fromkeys(self._findings))

    def _parse_expressions(self) -> None:
        for key in filter(self._entry.__contains__, EXPRESSION_KEYS):
            expression = {key: self._entry[key]}
            if self._attempt(partial(parse_expression_keys, expression)) is None:
                self._config.hyperparams.update(parse_expression_keys(expression))

    def _passes(self, check: Callable[[RunConfig], object]) -> bool:
        """Whether `check` accepts what is left of the entry once the settings that it refuses are set aside."""
        while (key := self._attempt(partial(check, self._config))) is not None:
            if len(self._findings) >= MAX_FINDINGS or not self._drop(key):
                return False
        return True

    def _attempt(self, check: Callable[[], object]) -> str | None:
        """The key that `check` refuses, if it refuses. It is empty where no one setting is to blame."""
        try:
            check()
        except InputError as error:
            key = next((cause.key for cause in _causes(error) if isinstance(cause, OptionError)), "")
            if not self._follows_from_another(key):
                is_local = any(isinstance(cause, _ONLY_HERE) for cause in _causes(error))
                message = self._config.describe(error) if isinstance(error, OptionError) else str(error)
                self._findings.append(Finding("warning" if is_local else "error", message))
            return key
        return None

    def _follows_from_another(self, key: str) -> bool:
        written, _ = _without(self._config.hyperparams, key)
        key = written or key  # a typo explains a key that is missing beside it
        return any(_is_within(key, other) or _is_within(other, key) for other in self._set_aside)

    def _drop(self, key: str) -> bool:
        """Set `key` aside, or the nearest setting that holds it. False if there is none."""
        entry = {"search": self._config.search} | self._config.hyperparams
        dropped, rest = _without(entry, key)
        if not dropped or (dropped == "search" and entry["search"] is None):
            return False
        self._set_aside.append(dropped)
        has_own_policy = dropped == "policy" and is_import_path(str(entry["policy"]))
        rest.pop("policy_kwargs" if has_own_policy else _DEPENDENTS.get(dropped, ""), None)
        self._replace(rest)
        return True

    def _replace(self, entry: dict[str, object]) -> None:
        search = entry.pop("search", None)
        self._config = replace(self._config, hyperparams={"n_timesteps": 1} | entry, search=search)


def _is_within(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def _without(settings: Mapping[str, object], key: str) -> tuple[str, dict[str, object]]:
    """The deepest dotted key on the way to `key`, and a copy of `settings` without it. Names may hold dots."""
    for name in sorted(settings, key=lambda name: -len(str(name))):
        if _is_within(key, str(name)):
            if isinstance(inner := settings[name], dict):
                dropped, rest = _without(inner, key[len(str(name)) + 1 :])
                if dropped:
                    return f"{name}.{dropped}", {**settings, name: rest}
            return str(name), {other: value for other, value in settings.items() if other != name}
    return "", dict(settings)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _check_search(config: RunConfig) -> None:
    if config.search is not None:
        from sb3_ext.tuning.space_fitting import fit_space

        fit_space(config)


def _check_with_env(config: RunConfig) -> None:
    if not config.recipe.tasks:
        with blamed_on(""):
            register_for_backend(config.env, config.hyperparams)
            find_env(config.env)
    with config.located(), closing(training_env(config, n_envs=1)) as env:
        check_fit(config, env)
        check_memory(config, env)
    if misuse := env_misuse(config.recipe):
        raise OptionError("", misuse)
