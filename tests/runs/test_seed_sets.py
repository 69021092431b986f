import psutil
import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext.cli import main
from sb3_ext.runs.seed_sets import train_seeds
from sb3_ext.storage.run_folder import RunFolder
from tests.tuning.studies import PAID, breaking, entry_file, paid


def weights(folder):
    policy = load_from_zip_file(RunFolder.open(folder).final_model, load_data=False)[1]["policy"]
    return [tensor.tolist() for tensor in policy.values()]


def command(tmp_path, flags, **entry):
    return f"train --algo a2c --env {PAID} -conf {entry_file(tmp_path, **entry)} -f {tmp_path} {flags}".split()


def workers():
    return [child for child in psutil.Process().children() if "worker_main" in " ".join(child.cmdline())]


def test_workers_train_what_single_runs_would_even_if_one_is_killed(tmp_path, capsys):
    assert main(command(tmp_path, "--seeds 7 8 9 --workers 2", **breaking("die", tmp_path, times=1))) == 0
    assert "3 of 3 seeds: mean 0.5" in capsys.readouterr().out
    assert not workers()
    assert main(command(tmp_path, "--seed 8")) == 0
    *folders, alone = sorted((tmp_path / "a2c").iterdir())
    by_seed = {RunFolder.open(folder).read_record()["seed"]: weights(folder) for folder in folders}
    assert by_seed[7] != by_seed[8] == weights(alone) != by_seed[9]


def test_a_signal_to_the_driver_stops_its_workers_at_a_checkpoint(tmp_path):
    entry = breaking("terminate_the_driver", tmp_path, times=1) | {"n_timesteps": 10**7}
    assert main(command(tmp_path, "--seeds 1 2 3 --workers 2", **entry)) == 143
    assert not workers()
    stopped = [RunFolder.open(path.parent) for path in tmp_path.glob("a2c/*/run.json")]
    assert {folder.read_record()["status"] for folder in stopped} == {"interrupted"}
    assert any(list(folder.checkpoints.glob("*")) for folder in stopped)


def test_a_failing_seed_does_not_stop_the_others(tmp_path, capsys):
    runs = train_seeds(paid(tmp_path, entry=breaking("raise", tmp_path, times=1)), [0, 1])
    assert [run.outcome.status for run in runs] == ["failed", "finished"]
    assert "in _raise" in capsys.readouterr().err
    assert main(command(tmp_path, "--seeds 0", **breaking("diverge"))) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 1 1", "twice"),
        ("--seeds -1", "from 0"),
        ("--seeds 1 --seed 2", "not both"),
        ("--seeds 1 --algo sac", "Box"),
    ],
)
def test_bad_seed_sets_are_refused(tmp_path, capsys, flags, message):
    assert main(command(tmp_path, flags)) == 2
    assert message in capsys.readouterr().err


def test_flags_that_do_nothing_say_so(tmp_path, caplog):
    assert main(command(tmp_path, "--workers 2 --n-trials 3 --wandb-group g")) == 0
    assert all(f"{flag}: no effect" in caplog.text for flag in ("--workers", "--n-trials", "--wandb-group"))
