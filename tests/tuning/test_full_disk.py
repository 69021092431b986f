"""A full disk is nobody's trial: it gets one message, and the work goes on once there is space."""

import errno
import os
import shlex
import sqlite3
from contextlib import contextmanager

import pytest
import sqlalchemy
from optuna.storages import RDBStorage
from optuna.storages.journal import JournalFileBackend

from sb3_ext.cli import main
from sb3_ext.storage.run_folder import RunFolder
from sb3_ext.tuning import StudyError, tune
from tests.tuning.studies import PAID, QUICK, breaking, entry_file, outcomes, paid, stored_trials


@contextmanager
def disk_that_fills_at(place, number=errno.ENOSPC):
    """No file can be put in place from the first one whose path holds `place`."""
    replace, refused = os.replace, []

    def replace_while_there_is_space(source, target):
        if refused or place in str(target):
            refused.append(target)
            raise OSError(number, os.strerror(number))
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace_while_there_is_space)
        yield
    assert refused


@pytest.mark.parametrize(
    ("place", "number"),
    [
        ("trials/trial_1/run.json", errno.ENOSPC),
        ("trials/trial_1/toy-Paid-v0.zip", errno.EDQUOT),
        ("finalists/trial_0", errno.ENOSPC),
        ("trials.csv", errno.EFBIG),
        ("best.yml", errno.ENOSPC),
    ],
)
def test_a_study_stops_with_one_message_and_loses_no_trial(tmp_path, capsys, place, number):
    conf = entry_file(tmp_path, env_kwargs={"pay": 1.0})
    flags = "--n-trials 2 --n-evaluations 1 --eval-episodes 1 --finalists 2 --fresh-seeds 1 --no-optim-plots"
    command = f"tune --algo a2c --env {PAID} -conf {conf} -f {tmp_path} {flags}".split()
    with disk_that_fills_at(place, number):
        assert main(command) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert f"({os.strerror(number)})" in message and "the same command continues" in message
    assert main(command) == 0
    assert [each for each in outcomes(stored_trials(tmp_path)) if each != "interrupted"] == ["complete"] * 2
    assert "Fresh-seed score: 1.0" in next(tmp_path.glob("studies/*/best.yml")).read_text()


def test_a_full_disk_is_recognised_under_another_error(tmp_path):
    with pytest.raises(StudyError, match="no space left"):
        tune(paid(tmp_path, entry=breaking("fill_the_disk")), n_trials=1, **QUICK)
    assert outcomes(stored_trials(tmp_path)) == ["interrupted"]


@pytest.mark.parametrize("storage_file", ["study.db", "study.log"])
def test_a_storage_that_fills_during_a_trial_costs_no_trial_however_often(tmp_path, storage_file):
    def full_database(*args, **kwargs):
        raise sqlalchemy.exc.OperationalError("INSERT", None, sqlite3.OperationalError("database or disk is full"))

    def append_while_there_is_space(backend, logs):
        if refused or any("intermediate_value" in log for log in logs):
            refused.append(logs)
            raise OSError(errno.ENOSPC, "the disk is full")
        append(backend, logs)

    append, storage = JournalFileBackend.append_logs, str(tmp_path / storage_file)
    for _ in range(3):
        refused = []
        with pytest.MonkeyPatch.context() as patch, pytest.raises(StudyError, match="disk is full"):
            patch.setattr(JournalFileBackend, "append_logs", append_while_there_is_space)
            patch.setattr(
                RDBStorage,
                "set_trial_intermediate_value",
                lambda *_: patch.setattr(RDBStorage, "set_trial_user_attr", full_database) or full_database(),
            )
            tune(paid(tmp_path), n_trials=1, storage=storage, **QUICK)
    assert outcomes(tune(paid(tmp_path), n_trials=1, storage=storage, **QUICK).trials) == [
        *["interrupted"] * 3,
        "complete",
    ]
    assert not list(tmp_path.glob("studies/*/.stopped*"))


def test_each_seed_says_so_in_a_line_and_one_with_a_checkpoint_continues(tmp_path, capsys):
    conf = entry_file(tmp_path, n_timesteps=8)
    with disk_that_fills_at("toy-Paid-v0.zip"):
        assert main(f"train --algo a2c --env {PAID} -conf {conf} -f {tmp_path} --seeds 0 1".split()) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("seed 0 failed: no space left") and second.startswith("seed 1 failed: no space left")
    assert "Continue" not in second
    assert main(shlex.split(first.partition("Continue with: sb3-ext")[2])) == 0
    assert RunFolder.open(tmp_path / "a2c" / "toy-Paid-v0_1").read_record()["status"] == "finished"
