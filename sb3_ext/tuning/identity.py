"""What makes a study the same study. Trials under another identity could not be compared with its own."""

import uuid
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.trial import TrialState

from sb3_ext.config.documents import plain
from sb3_ext.errors import InputError
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.space import Space

FORMAT = 1
ATTRIBUTE = "sb3_ext"
FITTED = "fitted_to_agent"  # in a study with -i, unless release 0.1.0 began it
_MOST_SHOWN = 4
_ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "not set"})()


def describe_study(space: Space, settings: StudySettings) -> dict[str, Any]:
    config = space.config
    scoring: dict[str, Any] = {
        "objective": settings.objective,
        "seeds-per-trial": settings.seeds_per_trial,
        "aggregate": settings.aggregate,
        "n-evaluations": settings.evaluations(config),
        "pruner wilcoxon": settings.pruner == "wilcoxon",  # which stores seeds where the others store evaluations
    }
    for name in ("eval_episodes", "n_eval_envs", "eval_env_kwargs", "trained_agent"):
        scoring[name.replace("_", "-")] = getattr(config.settings, name)
    if config.settings.preload_replay:
        scoring["preload-replay"] = config.settings.preload_replay
    identity: dict[str, Any] = {"algo": config.algo, "env": config.env}
    identity |= {"search": space.describe(), "entry": config.hyperparams}
    identity |= {FITTED: True} if config.settings.trained_agent else {}
    return plain(
        {"format": FORMAT, "id": uuid.uuid4().hex[:16], "seed": config.settings.seed, **identity, "flags": scoring}
    )


def stored_identity(study: optuna.Study) -> dict[str, Any]:
    stored = study.user_attrs.get(ATTRIBUTE)
    if not isinstance(stored, dict):
        raise InputError(f"the study {study.study_name!r} was not made by sb3-ext, so its trials cannot be read")
    if stored["format"] > FORMAT:
        newer = f"the study {study.study_name!r} has format {stored['format']}"
        raise InputError(f"{newer}; this sb3-ext reads up to {FORMAT}. Upgrade sb3-ext.")
    return stored


def adopt(study: optuna.Study, identity: dict[str, Any], migrated: dict[str, Any] | None = None) -> int:
    """Give a new study its identity, or refuse an old one that has another. Returns the study's seed.

    `migrated` is compared in place of the stored identity.
    """
    trials = study.get_trials(deepcopy=False)
    if ATTRIBUTE in study.user_attrs or any(trial.state != TrialState.WAITING for trial in trials):
        stored = migrated or stored_identity(study)
        has_scores = any(trial.state != TrialState.FAIL for trial in trials)
        parts = ["algo", "env", "search", *(["entry", "flags"] if has_scores else [])]
        _refuse_differences(study, {part: stored[part] for part in parts}, {part: identity[part] for part in parts})
        identity = identity | {"id": stored["id"], "seed": stored["seed"]}
    elif study.directions != [optuna.study.StudyDirection.MAXIMIZE]:
        raise InputError(f"the study {study.study_name!r} does not maximise. Give another --study-name.")
    study.set_user_attr(ATTRIBUTE, identity)
    return identity["seed"]


def _refuse_differences(study: optuna.Study, stored: dict[str, Any], given: dict[str, Any]) -> None:
    causes = [part for part in ("algo", "env") if stored[part] != given[part]] or list(stored)
    differences = [each for part in causes for each in _differences(part, stored[part], given[part])]
    if differences:
        more = f", and {len(differences) - _MOST_SHOWN} more" if len(differences) > _MOST_SHOWN else ""
        raise InputError(
            f"the study {study.study_name!r} differs from this command: {'; '.join(differences[:_MOST_SHOWN])}{more}. "
            "Give another --study-name to start a new one."
        )


def _differences(key: str, stored: Any, given: Any) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in stored | given:
            yield from _differences(f"{key}.{name}", stored.get(name, _ABSENT), given.get(name, _ABSENT))
    elif stored != given:
        yield f"{key.removeprefix('entry.').replace('flags.', '--', 1)} was {stored!r} and is now {given!r}"
