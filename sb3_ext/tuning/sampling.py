"""Choosing the next trial's parameters. Nothing is stored until they are known to be new and valid."""

import math
import warnings
from collections.abc import Sequence
from statistics import median

import numpy as np
import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from sb3_ext.errors import InputError
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.space import Params, Space

_GUIDED_TRIES, _RANDOM_TRIES = 3, 500
_MOST_FOR_A_GAUSSIAN_PROCESS = 250


def propose(space: Space, settings: StudySettings, trials: Sequence[FrozenTrial]) -> Params | None:
    """None when the space has nothing left. Each trial has a sampler seed of its own, whichever worker runs it."""
    seed = int(np.random.SeedSequence([space.config.settings.seed, len(trials)]).generate_state(1)[0])
    comparable = space.points(trials)
    sampler = _sampler(space, settings, comparable, seed)
    scratch = optuna.create_study(direction="maximize", sampler=sampler)
    scratch.add_trials(_as_scores(comparable) if isinstance(sampler, GPSampler) else _as_evidence(comparable))
    tried = [trial.params for trial in comparable]
    for attempt in range(_GUIDED_TRIES + _RANDOM_TRIES):
        if attempt == _GUIDED_TRIES:
            scratch.sampler = RandomSampler(seed)
        params = space.suggest(candidate := scratch.ask())
        if params not in tried and _is_valid(space, params):
            return params
        tried.append(params)
        scratch.tell(candidate, state=TrialState.FAIL)
    return None


def _sampler(space: Space, settings: StudySettings, trials: Sequence[FrozenTrial], seed: int) -> BaseSampler:
    if settings.sampler == "random":
        return RandomSampler(seed)
    if settings.sampler == "auto" and space.is_plain and len(trials) < _MOST_FOR_A_GAUSSIAN_PROCESS:
        return GPSampler(seed=seed, n_startup_trials=settings.n_startup_trials)
    # TPE counts only the trials that have a score.
    n_startup_trials = max(settings.n_startup_trials - sum(map(_has_broken, trials)), 1)
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        # With `group`, settings that apply together are modelled together, though others come and go with a `when`.
        return TPESampler(seed=seed, n_startup_trials=n_startup_trials, group=True, constant_liar=True)


def _has_broken(trial: FrozenTrial) -> bool:
    """Whether it ended without a score and will not be run again. Samplers ignore such a trial, and return there."""
    return trial.state == TrialState.FAIL and not trial.user_attrs.get("run_again")


def _as_evidence(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The trials as TPE should see them.

    It fills its good set with complete trials and then with pruned ones, however bad they are. Only running trials
    are always in its bad set, so the broken ones are shown as running.
    """
    return [
        _shown_as(trial, TrialState.RUNNING if _has_broken(trial) else trial.state, trial.value) for trial in trials
    ]


def _as_scores(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The trials as a Gaussian process should see them, which fits complete ones alone.

    A pruned trial has the score that it had reached, but at most the median of the complete ones, since it was behind
    them. A broken one has the worst score.
    """
    scores = [trial.value for trial in trials if trial.value is not None]
    if not scores:
        return []
    ceiling = median([trial.values[0] for trial in trials if trial.state == TrialState.COMPLETE] or scores)
    worst = math.nextafter(min(scores), -math.inf)

    def shown(trial: FrozenTrial) -> FrozenTrial:
        if trial.state == TrialState.PRUNED:
            return _shown_as(trial, TrialState.COMPLETE, worst if trial.value is None else min(trial.value, ceiling))
        if _has_broken(trial):
            return _shown_as(trial, TrialState.COMPLETE, worst)
        return _shown_as(trial, trial.state, trial.value)

    return [shown(trial) for trial in trials]


def _shown_as(trial: FrozenTrial, state: TrialState, value: float | None) -> FrozenTrial:
    """TPE ranks a pruned trial by its last report, which for Wilcoxon's pruner is one seed's score and not its own."""
    reports = {} if trial.last_step is None or value is None else {trial.last_step: value}
    return create_trial(
        state=state, value=value, params=trial.params, distributions=trial.distributions, intermediate_values=reports
    )


def _is_valid(space: Space, params: Params) -> bool:
    """Each value has been tried alone; some may still not go together."""
    try:
        space.configure(params)
    except InputError:
        return False
    return True
