"""A finished trial's config, for `train --trial-id`."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import optuna

from sb3_ext.config import RunConfig
from sb3_ext.config.documents import PYTHON_OBJECT, parse_document, plain
from sb3_ext.config.run_config import EntryValues
from sb3_ext.errors import InputError, did_you_mean
from sb3_ext.runs.fine_tuning import epsilon_starts_at_one, fitted_to_agent, overrides_to_repeat
from sb3_ext.storage.known import UntrustedError
from sb3_ext.tuning.identity import FITTED, stored_identity
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.storage import open_storage

logger = logging.getLogger("sb3_ext")

# Text that names no module, file or address: a word, a sentence, a linear schedule or one of torch's layers.
_HARMLESS = re.compile(r"[^.:/\\]*\.?|(lin|auto)_[\d.eE+-]+|(torch\.)?nn(\.modules\.activation)?\.[A-Z]\w*")


def trial_config(
    config: RunConfig, number: int, storage: str | None = None, study_name: str | None = None
) -> RunConfig:
    """Everything that the trial trained with, in place of the entry of `config`. What `config` pins still holds."""
    settings = StudySettings.parse({"storage": storage, "study_name": study_name})
    text, identity = _stored_trial(config, settings, number)
    agent, overridden = identity["flags"]["trained-agent"], config.pinned - {"search"}
    if agent and not config.settings.trained_agent:
        logger.warning(f"Trial {number} started from {agent}. Without -i, this run starts from new weights.")
    given, config = config, fitted_to_agent(config)
    entry = parse_document(text, f"trial {number}").data
    entry = _with_own_objects(entry, config.hyperparams, f"trial {number} has a Python object at ")
    if not config.settings.trust and (
        name := foreign_name(entry, own=[given.hyperparams, config.hyperparams, config.search])
    ):
        raise UntrustedError(f"trial {number} names {name!r}, which your config does not")
    values = EntryValues(config)
    pinned = {key: values.get(key) for key in overridden}
    trial = replace(config, hyperparams=entry, origins={}, pinned=frozenset())
    if agent and config.settings.trained_agent:
        trial = trial.with_overrides(_kept_from_the_agent(trial, bool(identity.get(FITTED))))
    return trial.with_overrides(pinned)


def _kept_from_the_agent(trial: RunConfig, is_fitted: bool) -> dict[str, Any]:
    """As overrides, the values of a fine-tuning trial that the agent's would replace."""
    keys = {"env_kwargs", "normalize"} if is_fitted else set()
    values = overrides_to_repeat(replace(trial, pinned=frozenset(keys & trial.hyperparams.keys())))
    starts_at_one = epsilon_starts_at_one(trial.algorithm, trial.hyperparams)
    return values | ({"exploration_initial_eps": 1.0} if starts_at_one else {})


def foreign_name(data: Any, own: Any) -> str | None:
    """A text in `data` that may name a module, a file or an address, and is not in `own`."""
    known = set(_texts(plain(own)))
    return next((text for text in _texts(plain(data)) if text not in known and not _HARMLESS.fullmatch(text)), None)


def _with_own_objects(stored: Any, own: Any, where: str) -> Any:
    """`stored` with each Python object taken from the same place in `own`. The values beside it stay the trial's."""
    if PYTHON_OBJECT not in str(stored):
        return stored
    if stored == PYTHON_OBJECT and own is not None:
        return own
    if isinstance(stored, dict) and isinstance(own, dict):
        if PYTHON_OBJECT in stored:  # a class as the key of its arguments
            objects = (key for key in own if plain(key) == PYTHON_OBJECT)
            stored = {next(objects, key) if key == PYTHON_OBJECT else key: value for key, value in stored.items()}
        if PYTHON_OBJECT not in stored:
            return {key: _with_own_objects(value, own.get(key), f"{where}{key}.") for key, value in stored.items()}
    elif isinstance(stored, list | tuple) and isinstance(own, list | tuple) and len(stored) == len(own):
        pairs = enumerate(zip(stored, own, strict=True))
        return type(stored)(_with_own_objects(*pair, f"{where}{index}.") for index, pair in pairs)
    raise InputError(f"{where[:-1]}, which your config lacks. Give the study's Python config with -conf.")


def _stored_trial(config: RunConfig, settings: StudySettings, number: int) -> tuple[str, dict[str, Any]]:
    """Its entry as YAML, and its study's identity."""
    name = settings.name(config)
    with open_storage(settings.storage, settings.folder(config), must_exist=True) as storage:
        if name not in (names := optuna.get_all_study_names(storage.backend)):
            hint = did_you_mean(name, names) or (f" It has {', '.join(names)}." if names else "")
            raise InputError(f"{storage.shown} has no study {name!r}.{hint}")
        study = optuna.load_study(study_name=name, storage=storage.backend)
        if (identity := stored_identity(study))["algo"] != config.algo:
            raise InputError(f"the study {name!r} is of {identity['algo']}, not {config.algo}")
        trials = study.get_trials(deepcopy=False)
    if not 0 <= number < len(trials):
        raise InputError(f"--trial-id: the study {name!r} has {len(trials)} trials, counted from 0, and no {number}")
    if "config" not in trials[number].user_attrs:
        raise InputError(f"--trial-id: trial {number} did not run to an end")
    return trials[number].user_attrs["config"], identity


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _texts(item)
