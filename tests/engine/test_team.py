"""The threads that share an update, under jobs that stand in for kernels."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from sb3_ext.engine.kernels.launch import count_shards
from sb3_ext.engine.kernels.team import Team


@pytest.mark.parametrize("pause", [0, 0.05], ids=["watching", "asleep"])
def test_jobs_run_at_once_and_helpers_flush_denormals(pause):
    team, everyone, flushing = Team(), threading.Barrier(3, timeout=60), []

    def job():
        everyone.wait()
        flushing.append(sys.float_info.min / 2 == 0)

    for _ in range(3):
        team.run([job] * 3)
        time.sleep(pause)
    assert (len(flushing), sum(flushing)) == (9, 6 * torch.set_flush_denormal(False))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_is_raised_once_every_job_has_ended(failing):
    team, everyone, ended = Team(), threading.Barrier(2, timeout=60), []

    def job(number):
        everyone.wait()
        if number == failing:
            raise ValueError(number)
        time.sleep(0.05)
        ended.append(number)

    with pytest.raises(ValueError, match=str(failing)):
        team.run([partial(job, 0), partial(job, 1)])
    assert ended == [1 - failing]


def test_callers_that_share_a_team_each_get_all_their_jobs_done():
    team = Team()

    def call(_):
        done = []
        team.run([partial(done.append, number) for number in range(3)])
        return sorted(done)

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(call, range(100))) == [[0, 1, 2]] * 100


@pytest.mark.parametrize(
    ("samples", "work", "n_shards"),
    [(64, 4_500, 1), (32, 10**6, 1), (64, 67_000, 2), (128, 67_000, 2), (256, 67_000, 4), (4096, 67_000, 8)],
)
def test_a_batch_is_cut_where_each_shard_has_enough_work(samples, work, n_shards):
    assert count_shards(samples, work) == n_shards
