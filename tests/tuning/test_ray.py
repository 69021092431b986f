import ipaddress
import sys

import psutil
import pytest
import sqlalchemy

from sb3_ext.cli import main
from sb3_ext.runs.execution.ray_cluster import ray_session
from sb3_ext.runs.seed_sets import train_seeds
from sb3_ext.storage.run_folder import RunFolder
from tests.tuning.studies import PAID, breaking, entry_file, outcomes, paid, stored_trials

pytest.importorskip("ray")


@pytest.fixture(scope="module")
def ray_processes():
    before = set(psutil.Process().children(recursive=True))
    with ray_session("local", n_cpus=1):
        yield lambda: set(psutil.Process().children(recursive=True)) - before


def test_a_local_ray_keeps_to_loopback_and_seeds_come_back_whole(tmp_path, ray_processes):
    runs = train_seeds(paid(tmp_path), [4, 2], workers=2, executor="ray")  # more workers than CPUs
    for run in runs:
        folder = RunFolder.open(run.folder)
        assert (folder.read_record()["seed"], run.outcome.final.score) == (run.seed, 0.5)
        assert folder.final_model.exists()
    addresses = set()
    for process in ray_processes():
        try:
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            addresses |= {each.laddr.ip for each in process.net_connections()}
        except psutil.NoSuchProcess:
            continue
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_a_study_on_ray_and_postgres_survives_a_kill_and_leaks_no_password(
    tmp_path, ray_processes, postgres, monkeypatch, capfd
):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    conf = entry_file(tmp_path, **breaking("die", tmp_path, times=1))
    flags = f"--n-trials 2 --finalists 0 --no-optim-plots --executor ray --storage {postgres} --track"
    monkeypatch.setattr(sys, "argv", f"sb3-ext tune --algo a2c --env {PAID} -conf {conf} -f {tmp_path} {flags}".split())
    assert main(sys.argv[1:]) == 0
    assert outcomes(stored_trials(tmp_path, postgres)) == ["killed", "complete", "complete"]
    assert len(list(tmp_path.glob("studies/*/trials/*/toy-Paid-v0.zip"))) == 2
    assert len(list(tmp_path.glob("studies/*/trials/*/wandb/*/*.wandb"))) == 2
    password = sqlalchemy.make_url(postgres).password
    assert password not in "".join(capfd.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and password.encode() in path.read_bytes()]
