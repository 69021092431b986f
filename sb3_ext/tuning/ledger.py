"""The study's trials, shared by any number of commands: who runs which, how each ended, and what is owed.

A trial is created whole, already RUNNING and owned, under a lock. There is no queue to race for: a trial that is to
be run again says so, and is owed until a later one names it as `retry_of`.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState, create_trial

from sb3_ext.config import RunConfig
from sb3_ext.errors import InputError
from sb3_ext.tuning.identity import adopt, describe_study
from sb3_ext.tuning.migration import adopt_unfitted, is_unfitted
from sb3_ext.tuning.sampling import propose
from sb3_ext.tuning.scores import make_pruner
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.space import Space
from sb3_ext.tuning.storage import Storage

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}  # any other outcome is FAIL
_STOPPED = ".stopped-"  # and an owner: a file in the study's folder


def counts(trial: FrozenTrial) -> bool:
    """Toward `--n-trials`."""
    return trial.state != TrialState.WAITING and not trial.user_attrs.get("run_again")


def outcome_of(trial: FrozenTrial) -> str:
    return trial.user_attrs.get("outcome", trial.state.name.lower())


class Ledger:
    def __init__(self, storage: Storage, space: Space, settings: StudySettings, given: RunConfig | None = None) -> None:
        """`given` is the config of `space` before it was fitted to the agent of `-i`."""
        self._backend, self._locks, self._space, self._settings = storage.backend, storage.locks, space, settings
        self._name, self._owner = settings.name(space.config), uuid.uuid4().hex
        self._locks.try_acquire(self._owner)  # held for as long as this command lives
        self._folder = settings.folder(space.config)
        self.is_exhausted = False
        with self.exclusively("trials"):
            self.study = optuna.create_study(
                storage=self._backend,
                study_name=self._name,
                direction="maximize",
                pruner=make_pruner(settings, settings.evaluations(space.config)),
                load_if_exists=True,
            )
            if given and is_unfitted(self.study):
                self._space, self.seed = adopt_unfitted(self.study, space, settings, given)
            else:
                self.seed = adopt(self.study, describe_study(space, settings))
        self._id = self._backend.get_study_id_from_name(self._name)

    @contextmanager
    def exclusively(self, part: str) -> Iterator[None]:
        with self._locks.holding(f"{self._name}/{part}"):
            yield

    @property
    def trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False)

    def config_of(self, trial: FrozenTrial | optuna.Trial) -> RunConfig:
        """From the user's own entry and space: nothing that the storage holds is imported."""
        return self._space.config if trial.user_attrs.get("is_entry") else self._space.configure(trial.params)

    def claim(self) -> optuna.Trial | None:
        """The next trial to run, or None if there is none just now."""
        with self.exclusively("trials"):
            self._bury_the_abandoned()
            trials = self.trials
            if sum(map(counts, trials)) >= self._settings.n_trials:
                return None
            if all(trial.state == TrialState.WAITING for trial in trials):
                return self._create(*self._space.entry_point(), is_entry=True)
            if owed := _first_owed(trials):
                inherited = {key: owed.user_attrs[key] for key in ("is_entry", "last_chance") if key in owed.user_attrs}
                inherited |= {"last_chance": True} if outcome_of(owed) != "interrupted" else {}
                return self._create(owed.params, owed.distributions, retry_of=owed.number, **inherited)
            if any(trial.state == TrialState.WAITING for trial in trials):
                return self._take_enqueued()
            params = None if self.is_exhausted else propose(self._space, self._settings, trials)
            self.is_exhausted = params is None
            return None if params is None else self._create(params, self._space.distributions(params))

    def _create(self, params: dict[str, Any], distributions: dict[str, Any], **attributes: Any) -> optuna.Trial:
        attributes["owner"] = self._owner
        trial = create_trial(
            state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs=attributes
        )
        return optuna.Trial(self.study, self._backend.create_new_trial(self._id, trial))

    def _take_enqueued(self) -> optuna.Trial:
        """One that the user added with Optuna's `enqueue_trial`."""
        trial = self.study.ask()
        trial.set_user_attr("owner", self._owner)
        try:
            self._space.suggest(trial)
        except ValueError as error:
            self._end(trial.number, "failed", error=str(error))
            raise InputError(f"the enqueued trial {trial.number} does not fit the space: {error}") from error
        return trial

    def _bury_the_abandoned(self) -> None:
        stopped = {path.name.removeprefix(_STOPPED): path for path in self._folder.glob(f"{_STOPPED}*")}
        for trial in self.trials:
            if trial.state != TrialState.RUNNING:
                continue
            if (owner := trial.user_attrs.get("owner", "nobody")) in stopped:
                self._end(trial.number, "interrupted", run_again=True)
            elif self._locks.is_free(owner):
                again = "owner" in trial.user_attrs and not trial.user_attrs.get("last_chance")
                self._end(trial.number, "killed", error="the command that ran it was killed", run_again=again)
        for path in stopped.values():
            path.unlink(missing_ok=True)

    def has_running_trials(self) -> bool:
        return any(trial.state == TrialState.RUNNING for trial in self.trials)

    def finish(self, number: int, outcome: str, value: float | None = None, **attributes: Any) -> None:
        with self.exclusively("trials"):
            self._end(number, outcome, value, **attributes)

    def _end(self, number: int, outcome: str, value: float | None = None, **attributes: Any) -> None:
        trial_id = self._backend.get_trial_id_from_study_id_trial_number(self._id, number)
        with suppress(UpdateFinishedTrialError):  # an interruption may come just as a trial ends
            for key, item in (attributes | {"outcome": outcome}).items():
                self._backend.set_trial_user_attr(trial_id, key, item)
            state = _STATES.get(outcome, TrialState.FAIL)
            self._backend.set_trial_state_values(trial_id, state, None if value is None else [value])

    def release_own_trials(self) -> None:
        """After an interruption. They are run again when the study continues, and that is no second chance.

        If the storage cannot take that, an empty file, which fits on a full disk, tells the next command.
        """
        try:
            for trial in self.trials:
                if trial.state == TrialState.RUNNING and trial.user_attrs.get("owner") == self._owner:
                    self.finish(trial.number, "interrupted", run_again=True)
        except Exception:
            with suppress(OSError):
                (self._folder / f"{_STOPPED}{self._owner}").touch()
            raise


def _first_owed(trials: Sequence[FrozenTrial]) -> FrozenTrial | None:
    repaid = {trial.user_attrs.get("retry_of") for trial in trials}
    return next((trial for trial in trials if trial.user_attrs.get("run_again") and trial.number not in repaid), None)
