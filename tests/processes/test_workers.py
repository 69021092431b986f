"""The pool itself. Its processes are forked here, which takes no time; the tests of failing runs spawn them."""

import errno
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ext.errors import WorkerError
from sb3_ext.processes import process, worker_env, workers
from tests.toys import Noise

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
LONG = bytes(10_000_000)  # more than a line holds


@pytest.fixture
def start(monkeypatch):
    fork, pools = multiprocessing.get_context("fork"), []
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: fork)

    def start(count):
        pools.append(workers.Workers([dict] * count, "worker", timeout=600))
        return pools[-1]

    yield start
    for pool in pools:
        pool.kill()


def echo(_, value=None):
    return value


def sleep(_):
    time.sleep(60)


def die(_):
    os._exit(7)


def fail(_):
    raise KeyError("lost")


WAITS_FOR_THE_FIRST = {
    "receive": lambda pool: pool.receive(0),
    "call": lambda pool: pool.call(0, echo),
    "call_all": lambda pool: pool.call_all(echo, [(), ()]),
    "discard": lambda pool: pool.discard(),
    "ready": lambda pool: pool.ready(),
}


@pytest.mark.parametrize("wait", WAITS_FOR_THE_FIRST)
@pytest.mark.parametrize(("failure", "message"), [(die, "exited with status 7"), (fail, "raised an error")])
def test_waiting_for_a_slow_worker_hides_no_failure_of_another(wait, failure, message, start):
    pool = start(2)
    pool.send(0, sleep)
    pool.send(1, failure)
    began = time.monotonic()
    with pytest.raises(WorkerError, match=f"worker 1 {message}"):
        WAITS_FOR_THE_FIRST[wait](pool)
    assert time.monotonic() - began < 59


@pytest.mark.parametrize("direction", ["request", "answer"])
def test_a_worker_that_freezes_halfway_through_a_message_counts_as_hung(direction, start, monkeypatch):
    monkeypatch.setattr(process, "SECONDS_TO_END", 0)
    pool = start(1)
    [worker] = pool._workers
    if direction == "answer":
        pool.send(0, echo, LONG)
        assert worker.line.poll(60)
    os.kill(worker.process.pid, signal.SIGSTOP)
    os.waitpid(worker.process.pid, os.WUNTRACED)
    pool.set_timeout(0.1)
    with pytest.raises(WorkerError, match="worker 0 did not answer"):
        pool.call(0, echo, LONG if direction == "request" else None)


def test_what_a_worker_sent_before_it_died_is_received(start):
    pool = start(1)
    pool.send(0, echo, "sent")
    pool.send(0, die)
    pool._workers[0].process.join()
    pool.send(0, echo)
    assert pool.receive(0) == "sent"
    with pytest.raises(WorkerError, match="exited with status 7"):
        pool.receive(0)


@pytest.mark.parametrize("transfer", ["send", "recv"])
def test_an_interrupted_transfer_ends_the_workers_and_leaves_no_answer_out_of_turn(transfer, start, monkeypatch):
    def then_interrupt(function, *arguments):
        function(*arguments)
        raise KeyboardInterrupt

    pool = start(1)
    line = pool._workers[0].line
    monkeypatch.setattr(line, transfer, partial(then_interrupt, getattr(line, transfer)))
    with pytest.raises(KeyboardInterrupt):
        pool.call(0, echo)
    assert pool.is_closed and not pool._workers[0].process.is_alive()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_outlasts_a_signal_while_it_starts(number, start, monkeypatch):
    main = process._attached_main
    monkeypatch.setattr(process, "_attached_main", lambda *given: (signal.raise_signal(number), main(*given)))
    pool = start(1)
    assert pool.call(0, blocked_signals) == blocked_signals(None) == set()


def blocked_signals(_):
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_closing_ends_every_worker_where_a_lines_options_are_refused(start, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")  # as macOS does once the peer has gone

    pool = start(2)
    processes = [worker.process for worker in pool._workers]
    processes[0].kill()
    processes[0].join()
    monkeypatch.setattr(socket.socket, "setsockopt", refuse)
    pool.close()
    assert pool.is_closed
    assert not any(each.is_alive() for each in processes)


def test_subprocess_envs_step_as_sb3s_do_and_a_dead_one_is_named(start):
    histories = []
    with closing(SubprocVecEnv([Noise] * 2)) as stock, closing(worker_env.SubprocessVecEnv([Noise] * 2)) as ours:
        for venv in (stock, ours):
            venv.seed(0)
            histories.append([venv.reset(), *(venv.step(np.array([step % 3, 0])) for step in range(20))])
        np.testing.assert_equal(*histories)
        ours.workers._workers[1].process.kill()
        with pytest.raises(WorkerError, match="env worker 1 was killed by signal 9"):
            ours.step(np.array([0, 0]))
