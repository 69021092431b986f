"""Running trials until the study has its number, its time is up or it keeps failing."""

import sys
import threading
import time
from typing import Any

import optuna

from sb3_ext.config.documents import dump_yaml
from sb3_ext.errors import InputError
from sb3_ext.runs.aggregates import AGGREGATES
from sb3_ext.runs.evaluation import Evaluation
from sb3_ext.runs.execution import Outcome, Pool, Supervisor, Worker, WorkerLostError
from sb3_ext.tuning.ledger import Ledger, counts
from sb3_ext.tuning.runs import StudyRuns
from sb3_ext.tuning.scores import run_score
from sb3_ext.tuning.settings import StudyError

MOST_FAILURES_IN_A_ROW = 3
_SECONDS_BETWEEN_LOOKS = 0.2


class _Trial(Supervisor):
    """Its seeds run in turn. It may be pruned at each evaluation of the first, and after each of the others."""

    def __init__(self, trial: optuna.Trial, runs: StudyRuns) -> None:
        self._trial, self._settings = trial, runs.settings
        self._per_run = runs.settings.evaluations(runs.config)
        self._evaluations: list[Evaluation] = []
        self.scores: list[float] = []
        self.outcome, self.error = "running", ""
        self.value: float | None = None
        self.refusal: Exception | None = None  # stops the study, and is not held against this trial

    def goes_on(self, evaluation: Evaluation) -> bool:
        self._evaluations.append(evaluation)
        try:
            return self._survives(step=len(self._evaluations))
        except Exception as error:  # the objective's or the storage's, which the run must not take for its own
            self.refusal = error
            return False

    def _survives(self, step: int) -> bool:
        score = run_score(self._settings.objective, self._evaluations)
        if self.scores or self._settings.pruner == "wilcoxon" or step > self._per_run:
            return True
        self.value = score
        return not self._is_pruned(step, score, may_prune=step < self._per_run)

    def judge(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.has_broken_env:
            self.refusal = InputError(outcome.error)
        if outcome.error:
            self.outcome = "interrupted" if outcome.full_disk else outcome.status
            self.error, self.value = outcome.error, None
        elif self.outcome == "running" and not self.refusal:  # a callback of the user's may have stopped the run
            self._count(outcome)
        return {"trial/state": self.outcome, "trial/value": self.value}

    def _count(self, outcome: Outcome) -> None:
        if not (outcome.final or outcome.evaluations):
            self.outcome, self.error = "failed", "a callback stopped the run before its first evaluation"
            return
        self.scores.append(run_score(self._settings.objective, outcome.evaluations, outcome.final))
        self.value, n_done = AGGREGATES[self._settings.aggregate](self.scores), len(self.scores)
        if n_done == self._settings.seeds_per_trial:
            self.outcome = "complete"
        if self._settings.pruner == "wilcoxon":
            self._is_pruned(n_done, self.scores[-1], may_prune=self.outcome == "running")
        elif self._settings.seeds_per_trial > 1:
            self._is_pruned(n_done * self._per_run + 1, self.value, may_prune=self.outcome == "running")

    def _is_pruned(self, step: int, value: float, may_prune: bool) -> bool:
        """The entry's own values are what the others are measured against, so they run to the end."""
        self._trial.report(value, step)
        if may_prune and self._trial.should_prune() and not self._trial.user_attrs.get("is_entry"):
            self.outcome = "pruned"
        return self.outcome == "pruned"


class TrialLoop:
    def __init__(self, ledger: Ledger, runs: StudyRuns, pool: Pool) -> None:
        self._ledger, self._runs, self._pool = ledger, runs, pool
        self._deadline = time.monotonic() + (runs.settings.timeout or float("inf"))
        self._failures_in_a_row = 0
        self._in_turn = threading.Lock()

    def run(self) -> None:
        try:
            self._pool.on_each_worker(self._work)
        finally:
            self._ledger.release_own_trials()

    def _work(self, worker: Worker) -> None:
        """With nothing to claim it waits for the running trials, of other commands too: one may need a retry."""
        while not self._pool.stopping.is_set() and time.monotonic() < self._deadline:
            was_busy = self._ledger.has_running_trials()
            if trial := self._ledger.claim():
                self._run(trial, worker)
            elif was_busy or self._ledger.has_running_trials():
                worker.rest()
                self._pool.stopping.wait(_SECONDS_BETWEEN_LOOKS)
            else:
                return

    def _run(self, trial: optuna.Trial, worker: Worker) -> None:
        started, watched = time.monotonic(), _Trial(trial, self._runs)
        config, seeds = self._ledger.config_of(trial), self._runs.settings.seeds(self._ledger.seed)
        try:
            for seed in seeds:
                if watched.outcome != "running":
                    break
                outcome = worker.run(self._runs.trial(trial.number, trial.params, config, seed), watched)
                if error := watched.refusal or outcome.full_disk:
                    raise error
        except WorkerLostError as error:
            if self._pool.stopping.is_set():
                return
            watched.outcome, watched.error, watched.value = "killed", str(error), None
        facts = {"seeds": seeds, "scores": watched.scores, "threads": config.settings.num_threads}
        with self._in_turn:
            self._record(trial, watched, facts | {"config": dump_yaml(config.hyperparams)}, time.monotonic() - started)

    def _record(self, trial: optuna.Trial, watched: _Trial, facts: dict[str, Any], seconds: float) -> None:
        if watched.outcome == "killed" and not trial.user_attrs.get("last_chance"):
            facts["run_again"] = True
        else:
            has_failed = watched.outcome in ("failed", "killed")
            self._failures_in_a_row = self._failures_in_a_row + 1 if has_failed else 0
        if watched.error:
            facts["error"] = watched.error
        self._ledger.finish(trial.number, watched.outcome, watched.value, **facts)
        self._say(trial, watched, seconds)
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            cause = watched.error.strip().rpartition("\n")[2]
            raise StudyError(f"{self._failures_in_a_row} trials in a row failed, so the study stops. The last: {cause}")

    def _say(self, trial: optuna.Trial, watched: _Trial, seconds: float) -> None:
        if watched.error:
            print(f"Trial {trial.number} {watched.outcome}: {watched.error.strip()}", file=sys.stderr, flush=True)
        elif self._runs.config.settings.verbose > 0:
            trials = self._ledger.trials
            n_done = sum(counts(each) and each.state.is_finished() for each in trials)
            values = ", ".join(f"{k}={f'{x:.3g}' if isinstance(x, float) else x}" for k, x in trial.params.items())
            print(
                f"[{n_done}/{self._runs.settings.n_trials}] Trial {trial.number} {watched.outcome} in {seconds:.1f} s: "
                f"{watched.value:.5g}, {'the entry as it is' if trial.user_attrs.get('is_entry') else values}",
                flush=True,
            )
