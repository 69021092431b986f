"""From a run's evaluations to its score, and from the scores so far to pruning."""

import warnings
from collections.abc import Sequence
from copy import copy
from statistics import fmean

from optuna import Study, pruners
from optuna.exceptions import ExperimentalWarning
from optuna.trial import FrozenTrial

from sb3_ext.errors import InputError
from sb3_ext.runs.evaluation import Evaluation
from sb3_ext.tuning.settings import StudySettings


def run_score(objective: str, evaluations: Sequence[Evaluation], final: Evaluation | None = None) -> float:
    """`final` is of the final model, on episodes of its own. Without it, the score of the run so far."""
    last = final or evaluations[-1]
    if objective == "success":
        if last.success_rate is None:
            raise InputError("--objective success needs an env that reports info['is_success'] as an episode ends")
        return last.success_rate
    scores = [evaluation.score for evaluation in evaluations or [last]]
    return {"last": last.score, "best": max(scores), "average": fmean(scores)}[objective]


class _LatestMedianPruner(pruners.MedianPruner):
    """Prunes a trial whose latest report is below the median. Optuna's own spares one that ever reported as much."""

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if (step := trial.last_step) is None:
            return False
        latest = copy(trial)
        latest.intermediate_values = {step: trial.intermediate_values[step]}
        return super().prune(study, latest)


def make_pruner(settings: StudySettings, n_evaluations: int) -> pruners.BasePruner:
    """A step is an evaluation, counted on through a trial's seeds. For Wilcoxon it is a seed."""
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
