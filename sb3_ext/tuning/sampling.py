"""The search strategy: which parameters the next trial gets, and which trials are pruned."""

import math
import warnings
from collections.abc import Sequence
from copy import copy
from statistics import median

import numpy as np
import optuna
from optuna import Study, pruners
from optuna.exceptions import ExperimentalWarning
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from sb3_ext.errors import InputError
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.space import Params, Space

_GUIDED_TRIES, _RANDOM_TRIES = 3, 500
_MOST_FOR_A_GAUSSIAN_PROCESS = 250


def propose(space: Space, settings: StudySettings, trials: Sequence[FrozenTrial]) -> Params | None:
    """Choose parameters that are new and valid, or None when the space has nothing left.

    They are drawn in a scratch study, so nothing is stored meanwhile. Each trial has a sampler seed of its own,
    whichever worker runs it.
    """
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


def _is_valid(space: Space, params: Params) -> bool:
    """Say whether the values go together. Each has only been tried alone."""
    try:
        space.configure(params)
    except InputError:
        return False
    return True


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
    """Say whether a trial ended without a score for good. Samplers ignore such a trial, and return there."""
    return trial.state == TrialState.FAIL and not trial.user_attrs.get("run_again")


def _as_evidence(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """Show the trials as TPE should see them.

    It fills its good set with complete trials and then with pruned ones, however bad they are. Only running trials
    are always in its bad set, so the broken ones are shown as running.
    """
    return [
        _shown_as(trial, TrialState.RUNNING if _has_broken(trial) else trial.state, trial.value) for trial in trials
    ]


def _as_scores(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """Show the trials as a Gaussian process should see them, which fits complete ones alone.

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
    """Copy a trial with another state and value, which is also its last report.

    TPE ranks a pruned trial by that report, which for Wilcoxon's pruner is one seed's score and not its own.
    """
    reports = {} if trial.last_step is None or value is None else {trial.last_step: value}
    return create_trial(
        state=state, value=value, params=trial.params, distributions=trial.distributions, intermediate_values=reports
    )


def make_pruner(settings: StudySettings, n_evaluations: int) -> pruners.BasePruner:
    """Build the pruner. Its step is an evaluation, counted on through a trial's seeds; Wilcoxon's is a seed."""
    match settings.pruner:
        case "median":
            return _LatestMedianPruner(settings.n_startup_trials, n_warmup_steps=n_evaluations // 3 + 1)
        case "halving":
            return pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4)
        case "hyperband":
            return pruners.HyperbandPruner(max_resource=n_evaluations * settings.seeds_per_trial)
        case "wilcoxon":
            with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
                return pruners.WilcoxonPruner(p_threshold=0.1)
    return pruners.NopPruner()


class _LatestMedianPruner(pruners.MedianPruner):
    """Prunes a trial whose latest report is below the median. Optuna's own spares one that ever reported as much."""

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if (step := trial.last_step) is None:
            return False
        latest = copy(trial)
        latest.intermediate_values = {step: trial.intermediate_values[step]}
        return super().prune(study, latest)
