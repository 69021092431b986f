"""Real processes and real signals. benchmarks/kills.py does the same a hundred times."""

import os
import signal
import time

import psutil
import pytest

from benchmarks import kills
from sb3_ext.cli import main
from sb3_ext.storage.run_folder import RunFolder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.mark.parametrize(("kind", "trial"), [("dqn_fused", 0), ("ppo_normalized", 1), ("language", 3)])
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, kind, trial):
    outcome = kills.broken_run(kind, trial, tmp_path)
    assert outcome["kills"] and outcome["differences"] == []


def test_a_live_run_is_locked_and_a_signal_to_its_env_processes_too_loses_nothing(tmp_path, capsys):
    flags = "--algo a2c -n 1e9 -params n_envs:2 --vec-env subproc --eval-freq 0 --verbose 0"
    process = kills.start("train", *flags.split(), "-f", tmp_path)
    try:
        while process.is_alive() and not any(tmp_path.glob("*/*/checkpoints/*.ckpt")):
            time.sleep(0.01)
        run = next(tmp_path.glob("*/*"))
        assert main(["resume", str(run)]) == 2
        assert "another process is still training" in capsys.readouterr().err
        family = psutil.Process(process.pid).children(recursive=True)
        for member in [*family, psutil.Process(process.pid)]:
            member.send_signal(signal.SIGTERM)
        process.join(60)
    finally:
        process.kill()
    record = RunFolder.open(run).read_record()
    assert (process.exitcode, record["status"]) == (143, "interrupted")
    assert (run / "checkpoints" / f"step_{record['timesteps']:012d}.ckpt").exists()
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, timeout=5)[1])
