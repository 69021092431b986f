"""Threads that share the shards of an update.

Waking a thread that sleeps takes about as long as a shard does. So a thread that waits first watches a counter for a
moment, without the GIL, as OpenMP's do. The counters are only hints: work and its outcome travel through queues.
"""

import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_ext.storage.compiled import kernel

Job: TypeAlias = Callable[[], object]
_Outcomes: TypeAlias = SimpleQueue[BaseException | None]

_POSTED, _FINISHED = 0, 16  # the counters, on cache lines of their own
_PATIENCE = 50_000  # in pauses: a millisecond or two, which covers the env step between two updates
_HEAD_START = 250  # in pauses: for the thread that posted a job to enter its own kernel, and so release the GIL


class Team:
    """Helper threads, which start as they are needed and always flush denormals."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Job, _Outcomes]] = SimpleQueue()
        self._counters, self._n_helpers = np.zeros(_FINISHED + 1, np.int64), 0
        _await_job(self._counters, -1)  # compile now, and not in the middle of a hand-over
        _await_outcome(self._counters, -1)

    def run(self, jobs: Sequence[Job]) -> None:
        """Run kernels that release the GIL, all at once. The caller takes the first, and any that no helper has."""
        own, *others = jobs
        while self._n_helpers < len(others):
            self._n_helpers += 1
            Thread(target=self._help, name=f"sb3-ext_{self._n_helpers}", daemon=True).start()
        outcomes: _Outcomes = SimpleQueue()
        for job in others:
            self._jobs.put((job, outcomes))
        self._counters[_POSTED] += 1
        try:
            own()
        finally:
            with suppress(Empty):
                while not self._jobs.empty():
                    _perform(*self._jobs.get_nowait())
            errors = [self._next(outcomes) for _ in others]
        if error := next(filter(None, errors), None):
            raise error

    def _next(self, outcomes: _Outcomes) -> BaseException | None:
        finished = self._counters.item(_FINISHED)
        if outcomes.empty():
            _await_outcome(self._counters, finished)
        return outcomes.get()

    def _help(self) -> None:
        torch.set_flush_denormal(True)
        while True:
            _perform(*self._jobs.get())
            posted = self._counters.item(_POSTED)
            _await_job(self._counters, posted if self._jobs.empty() else -1)


@cache
def team_of(process: int) -> Team:
    """Return the team of a process. Threads do not survive a fork."""
    return Team()


def _perform(job: Job, outcomes: _Outcomes) -> None:
    try:
        job()
    except BaseException as error:
        outcomes.put(error)
    else:
        outcomes.put(None)


@kernel(threaded=True)
def _await_job(counters: np.ndarray, posted: int) -> None:
    """Tell that a job is finished, now that the GIL is free, and wait for the next."""
    counters[_FINISHED] += 1
    _watch(counters, _POSTED, posted)
    for _ in range(_HEAD_START):
        _pause()


@kernel(threaded=True)
def _await_outcome(counters: np.ndarray, finished: int) -> None:
    _watch(counters, _FINISHED, finished)


@kernel(entry=False)
def _watch(counters: np.ndarray, index: int, seen: int) -> None:
    for _ in range(_PATIENCE):
        if counters[index] != seen:
            break
        _pause()


def _emit_pause(context: object, builder: ir.IRBuilder, *_: object) -> None:
    """Idle for some tens of cycles, after which memory is read afresh."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])
    builder.fence("seq_cst")


_pause: Callable[..., None] = intrinsic(lambda typing: (types.void(), _emit_pause))
