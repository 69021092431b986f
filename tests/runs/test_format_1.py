"""A run of format 1, interrupted at step 104 of 200. Every release must load it and resume it: never make it again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.runs.run import Run

FIXTURE = Path(__file__).parent / "format_1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


@pytest.fixture
def expected():
    """What the run had when it was interrupted, and what the same run gave unbroken."""
    return json.loads((FIXTURE / "expected.json").read_text())


def test_it_loads(run, expected):
    actions, _ = sb3_ext.load(run).predict(np.array(expected["observations"], np.float32), deterministic=True)
    assert actions.tolist() == expected["actions"]
    assert main(["evaluate", str(run), "--best", "--episodes", "1"]) == 0


def test_it_resumes(run, expected, caplog):
    resumed = Run.resume(run)
    result = resumed.train()
    assert (result.status, resumed.model._num_timesteps_at_start, result.timesteps) == ("finished", 104, 200)
    assert [steps for steps, _ in result.evaluations] == [80, 160] and not caplog.text
    episodes = np.loadtxt(run / "0.monitor.csv", delimiter=",", skiprows=2)
    assert episodes[:, 1].tolist() == expected["final_episode_lengths"]
    # Another CPU rounds differently.
    assert resumed.model.policy.parameters_to_vector() == pytest.approx(expected["final_weights"], abs=1e-4)
