"""Continuing a study that release 0.1.0 began with `-i`.

That release did not fit the entry to the agent, so the same command describes another entry and a wider space. The
study continues where that made no difference to a score.
"""

import logging
from dataclasses import replace
from typing import Any

import optuna
from optuna.trial import TrialState
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ext.config import RunConfig
from sb3_ext.config.documents import plain
from sb3_ext.errors import InputError
from sb3_ext.loading.models import PLAIN_NETWORK
from sb3_ext.runs.fine_tuning import epsilon_starts_at_one
from sb3_ext.tuning.identity import ATTRIBUTE, FITTED, adopt, describe_study, stored_identity
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.space import Space

logger = logging.getLogger("sb3_ext")

# A trial with a score had the agent's value of these: another was either ignored, or did not fit the weights.
_ALWAYS_THE_AGENTS = {"policy", "policy_kwargs", *PLAIN_NETWORK} - {"distribution", "prior_scale"}


def is_unfitted(study: optuna.Study) -> bool:
    stored = stored_identity(study) if ATTRIBUTE in study.user_attrs else None
    return stored is not None and bool(stored["flags"]["trained-agent"]) and not stored.get(FITTED)


def adopt_unfitted(study: optuna.Study, space: Space, settings: StudySettings, given: RunConfig) -> tuple[Space, int]:
    """As `adopt`, with the space in which the study goes on. `given` is the command's config before it was fitted."""
    stored = stored_identity(study)
    has_scores = any(trial.state != TrialState.FAIL for trial in study.get_trials(deepcopy=False))
    if has_scores and epsilon_starts_at_one(given.algorithm, given.hyperparams):  # as it did in the scored trials
        space = replace(space, config=space.config.with_overrides({"exploration_initial_eps": 1.0}))
    identity: dict[str, Any] = describe_study(space, settings) | {FITTED: not has_scores}
    if any(stored[part] != identity[part] for part in ("algo", "env", "flags")) and has_scores:
        return space, adopt(study, identity)

    old, typed, fitted = stored["entry"], plain(given.hyperparams), identity["entry"]
    changed = [key for key in typed | fitted if old.get(key) == typed.get(key) != fitted.get(key)]
    left_out = [key for key in stored["search"] if key not in identity["search"] and _is_the_agents(key, space, given)]
    causes = [key for key in changed if not _was_in_effect(key, old, fitted)] if has_scores else []
    if causes := causes + [key for key in left_out if key.partition(".")[0] not in _ALWAYS_THE_AGENTS]:
        raise InputError(
            f"the study {study.study_name!r} was begun by an sb3-ext whose -i did not take {', '.join(causes)} from "
            "the agent, so new scores could not be compared with its own. Give another --study-name to start a new "
            "one. `report` and `train --trial-id` still read this one."
        )
    search = {key: each for key, each in stored["search"].items() if key not in left_out}
    entry = {key: value for key, value in old.items() if key not in changed}
    entry |= {key: fitted[key] for key in changed if key in fitted}
    seed = adopt(study, identity, stored | {"search": search, "entry": entry})
    if has_scores and issubclass(given.algorithm, OffPolicyAlgorithm):
        logger.warning("This study's first trials warmed up at random. New ones warm up with the agent's policy.")
    return space, seed


def _is_the_agents(key: str, space: Space, given: RunConfig) -> bool:
    """Whether the fitting has pinned `key`, as opposed to the user."""
    pins = space.config.pinned - given.pinned
    return any(f"{key}.".startswith(f"{pin}.") or pin.startswith(f"{key}.") for pin in pins)


def _was_in_effect(key: str, old: dict[str, Any], fitted: dict[str, Any]) -> bool:
    """Whether the trials ran with the fitted value of `key`, though their entry does not say so."""
    if key == "normalize":  # an agent's own normaliser was used, whatever the entry said
        return key in fitted or not old[key]
    was_inherited = key in PLAIN_NETWORK and key not in old
    return was_inherited or key in _ALWAYS_THE_AGENTS or key == "exploration_initial_eps"
