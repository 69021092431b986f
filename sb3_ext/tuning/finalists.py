"""The best trials again, on seeds that the search never saw: the top score of a noisy study is partly luck."""

import math
import sys
import threading
from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from sb3_ext.runs.aggregates import AGGREGATES
from sb3_ext.runs.execution import Pool, Worker
from sb3_ext.tuning.ledger import Ledger
from sb3_ext.tuning.runs import StudyRuns
from sb3_ext.tuning.scores import run_score

_ATTRIBUTE = "fresh_scores"  # {trial: {seed: score}}, with None for a run that diverged


@dataclass(frozen=True)
class Finalist:
    """`fresh_score` is None if it was not run again, or if one of those runs gave no score."""

    trial: FrozenTrial
    fresh_scores: dict[int, float | None]
    fresh_score: float | None


def rank_finalists(ledger: Ledger, runs: StudyRuns, pool: Pool) -> list[Finalist]:
    """The winner first. Without finalists, the best trial alone. Each score is stored as it comes, and kept."""
    settings = runs.settings
    complete = [trial for trial in ledger.trials if trial.state == TrialState.COMPLETE]
    best = sorted(complete, key=lambda trial: -trial.values[0])[: settings.finalists or 1]
    if not settings.finalists:
        return [Finalist(trial, {}, None) for trial in best]
    seeds = settings.unseen_seeds(ledger.seed)
    with ledger.exclusively("finalists"):
        stored = _run_missing([(trial, seed) for trial in best for seed in seeds], ledger, runs, pool)
    finalists = []
    for trial in best:
        scores: dict[int, Any] = {seed: stored.get(str(trial.number), {}).get(str(seed)) for seed in seeds}
        score = None if None in scores.values() else AGGREGATES[settings.aggregate](list(scores.values()))
        finalists.append(Finalist(trial, scores, score))
    return sorted(finalists, key=lambda each: math.inf if each.fresh_score is None else -each.fresh_score)


def _run_missing(wanted: list[tuple[FrozenTrial, int]], ledger: Ledger, runs: StudyRuns, pool: Pool) -> dict[str, Any]:
    stored, in_turn = ledger.study.user_attrs.get(_ATTRIBUTE, {}), threading.Lock()
    missing = [(trial, seed) for trial, seed in wanted if str(seed) not in stored.get(str(trial.number), {})]
    if missing and runs.config.settings.verbose > 0:
        print(f"The best trials now run on fresh seeds: {len(missing)} runs.", flush=True)

    def run(worker: Worker, item: tuple[FrozenTrial, int]) -> None:
        trial, seed = item
        outcome = pool.run_with_retry(worker, runs.finalist(trial.number, trial.params, ledger.config_of(trial), seed))
        if outcome.full_disk:  # to go on would rank this finalist last
            raise outcome.full_disk
        if outcome.error:
            print(f"Trial {trial.number} {outcome.status} on seed {seed}: {outcome.error}", file=sys.stderr, flush=True)
        if outcome.status != "failed":  # a fault may be mended, and the run is then tried again
            has_score = outcome.final or outcome.evaluations
            score = run_score(runs.settings.objective, outcome.evaluations, outcome.final) if has_score else None
            with in_turn:
                stored.setdefault(str(trial.number), {})[str(seed)] = score
                ledger.study.set_user_attr(_ATTRIBUTE, stored)

    pool.for_each(missing, run)
    return stored
