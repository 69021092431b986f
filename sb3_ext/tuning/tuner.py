"""A study from start to end: trials, finalists, and the files that report them."""

import json
import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from sb3_ext.config import RunConfig
from sb3_ext.errors import InputError, lack_of_space
from sb3_ext.runs.execution import Pool, check_config
from sb3_ext.runs.execution.jobs import no_space_message
from sb3_ext.runs.fine_tuning import with_agents_settings_pinned
from sb3_ext.storage.files import atomic_write
from sb3_ext.storage.run_folder import STUDY_RECORD
from sb3_ext.tracking import Tracking, say_how_to_sync
from sb3_ext.tuning.best import finalist_table, write_best
from sb3_ext.tuning.finalists import Finalist, rank_finalists
from sb3_ext.tuning.identity import FORMAT, stored_identity
from sb3_ext.tuning.ledger import Ledger, counts, outcome_of
from sb3_ext.tuning.runs import StudyRuns
from sb3_ext.tuning.settings import StudyError, StudySettings
from sb3_ext.tuning.space import Space
from sb3_ext.tuning.space_fitting import fit_space
from sb3_ext.tuning.storage import open_storage
from sb3_ext.tuning.summary import log_summary
from sb3_ext.tuning.table import trial_table, write_csv
from sb3_ext.tuning.trials import TrialLoop

logger = logging.getLogger("sb3_ext")


@dataclass(frozen=True)
class StudyResult:
    folder: Path
    trials: list[FrozenTrial]
    finalists: list[Finalist]  # the winner first
    best_config: RunConfig

    @property
    def best_file(self) -> Path:
        return self.folder / "best.yml"


def tune(
    config: RunConfig,
    *,
    workers: int = 1,
    executor: str = "process",
    ray_address: str | None = None,
    tracking: Tracking | None = None,
    **settings: Any,
) -> StudyResult:
    """Start or continue a study of `config`. `settings` are the flags of `sb3-ext tune`, such as `n_trials`."""
    study_settings = StudySettings.parse(settings)
    given, config = config, with_agents_settings_pinned(config)
    pool = Pool(config, workers, executor, ray_address)
    space = fit_space(pool.config)
    check_config(config)
    runs = StudyRuns(pool.config, study_settings, tracking)
    with _reporting_the_end(runs), open_storage(study_settings.storage, runs.folder) as storage:
        ledger = Ledger(storage, space, study_settings, given)
        _introduce(ledger, runs, space, storage.shown)
        try:
            with pool:
                TrialLoop(ledger, runs, pool).run()
                finalists = rank_finalists(ledger, runs, pool)
        finally:
            write_csv(trial_table(ledger.trials, list(space.dimensions)), runs.folder / "trials.csv")
        if ledger.is_exhausted:
            logger.warning("The study ends early: it found no point of the space that it had not tried.")
        if not finalists:
            raise StudyError(f"no trial is complete, so there is no best one. See {runs.folder / 'trials.csv'}")
        result = StudyResult(runs.folder, ledger.study.trials, finalists, ledger.config_of(finalists[0].trial))
        _report(result, ledger, runs, space)
    return result


@contextmanager
def _reporting_the_end(runs: StudyRuns) -> Iterator[None]:
    """A full disk becomes one message. However the study ends, what W&B has recorded offline is named."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if not (cause := lack_of_space(error)):
            raise
        advice = "No trial is used up: free some space, and the same command continues."
        raise StudyError(f"{no_space_message(cause, runs.folder)} {advice}") from error
    finally:
        if runs.tracking:
            say_how_to_sync([(runs.folder, ""), *runs.run_patterns()])


def _introduce(ledger: Ledger, runs: StudyRuns, space: Space, storage: str) -> None:
    try:
        _claim_folder(ledger, runs)
    except OSError as error:
        raise InputError(f"cannot write in {runs.folder}: {error.strerror}") from error
    if runs.config.settings.verbose > 0:
        n_done = sum(counts(trial) and trial.state.is_finished() for trial in ledger.trials)
        print(
            f"Study {ledger.study.study_name}: {n_done} of {runs.settings.n_trials} trials done, "
            f"{runs.config.n_timesteps:,} steps a run, seed {ledger.seed}, in {runs.folder}\n"
            f"Searching {', '.join(space.dimensions)}\nWatch it with: optuna-dashboard {shlex.quote(storage)}",
            flush=True,
        )


def _claim_folder(ledger: Ledger, runs: StudyRuns) -> None:
    """A study of the same name in another storage has trials of the same numbers, whose runs would be overwritten."""
    try:
        held = json.loads((runs.folder / STUDY_RECORD).read_bytes())["id"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return _write_record(ledger, runs, {})
    if held != stored_identity(ledger.study)["id"]:
        raise InputError(
            f"{runs.folder} holds a study from another storage. Give its --storage, or a new --study-name."
        )
    return None


def _write_record(ledger: Ledger, runs: StudyRuns, facts: dict[str, Any]) -> None:
    record = {"format": FORMAT, "name": ledger.study.study_name, **stored_identity(ledger.study), **facts}
    with atomic_write(runs.folder / STUDY_RECORD) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def _report(result: StudyResult, ledger: Ledger, runs: StudyRuns, space: Space) -> None:
    winner, folder = result.finalists[0], result.folder
    outcomes = dict(Counter(outcome_of(trial) for trial in result.trials if counts(trial)))
    best = {"trial": winner.trial.number, "score": winner.trial.value, "fresh_score": winner.fresh_score}
    facts = {"trials": outcomes, "best": best | {"params": winner.trial.params}}
    table = trial_table(result.trials, list(space.dimensions), result.finalists)
    write_best(winner, result.best_config, runs, result.best_file)
    write_csv(table, folder / "trials.csv")
    _write_record(ledger, runs, facts)
    plots = []
    if runs.settings.plots:
        from sb3_ext.tuning.plots import write_plots

        plots = write_plots(result.trials, space, result.finalists, folder)
    if runs.config.settings.verbose > 0:
        print(", ".join(f"{n} {outcome}" for outcome, n in outcomes.items()))
        print(finalist_table(result.finalists, result.trials))
    if tracking := runs.summary_tracking():
        log_summary(tracking, folder, stored_identity(ledger.study), table, facts, plots)
