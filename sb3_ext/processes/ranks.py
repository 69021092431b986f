"""Data-parallel training among the processes that `torchrun` starts: who they are, and how they talk and fail.

`join_ranks()` gives a model its `Ranks`, or None in a process on its own. The ranks talk over gloo.
"""

import atexit
import json
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from itertools import count
from time import monotonic
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext.errors import InputError, NonFiniteError, WorkerError
from sb3_ext.processes.rank_sync import RankSync

Value = TypeVar("Value")

TIMEOUT_VARIABLE = "SB3_EXT_RANK_TIMEOUT"
_SECONDS_TO_REPORT = 5.0  # the others wait this much longer than a hung rank's own watchdog, which knows more
_GRACE_SECONDS = 20.0  # torchrun follows its SIGTERM with SIGKILL after 30
_connections = count()


def n_ranks() -> int:
    """The number of ranks, which is 1 without `torchrun`."""
    # A cluster may set WORLD_SIZE for processes that have nothing to do with each other, and so no address.
    size, rank = os.environ.get("WORLD_SIZE", ""), os.environ.get("RANK", "")
    return max(int(size), 1) if size.isdecimal() and rank.isdecimal() and "MASTER_ADDR" in os.environ else 1


def own_rank() -> int:
    """This process's rank, which is 0 without `torchrun`."""
    return int(os.environ["RANK"]) if n_ranks() > 1 else 0


def is_first_rank() -> bool:
    """Whether this process is the one that logs, evaluates and saves. A process on its own is."""
    return own_rank() == 0


def refuse_ranks(what: str) -> None:
    """Raise an `InputError` that names `what` if this process is one of several ranks."""
    if n_ranks() > 1:
        raise InputError(
            f"{what} cannot be shared among the {n_ranks()} ranks of torchrun: only a single run of sb3-ext's PPO can. "
            "Start it without torchrun."
        )


def join_ranks() -> "Ranks | None":
    """Connect to the other ranks, if there are any. Every rank must call it.

    It gives the same object each time, until a failure; the next call then connects them anew. So a model asks when it
    needs its ranks, and neither keeps nor saves them.
    """
    return _connected_ranks() if n_ranks() > 1 else None


@cache
def _connected_ranks() -> "Ranks":
    return Ranks()


class Ranks:
    """The part of a model that shares its training with the other ranks.

    Every rank must make the same calls in the same order. Each raises `WorkerError` if another rank has failed.
    """

    def __init__(self) -> None:
        self.rank, self.size = own_rank(), n_ranks()
        self.watchdog, self.grace = _Watchdog(), _GRACE
        self._patience = _rank_timeout() + _SECONDS_TO_REPORT
        self._store: dist.Store | None = None
        self._group: dist.ProcessGroup | None = None
        self.grace.install()
        if os.environ.get("LOCAL_WORLD_SIZE") == str(self.size):
            _keep_gloo_on_loopback()
        with self._waiting():
            self._connect(timedelta(seconds=self._patience))
        atexit.register(self._leave)

    def _connect(self, timeout: timedelta) -> None:
        # The store is torchrun's, so it outlasts a rank that dies, and still has the keys of earlier connections.
        prefix = f"sb3_ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_connections)}"
        self._store = dist.PrefixStore(prefix, next(dist.rendezvous("env://", timeout=timeout))[0])
        if dist.is_initialized():  # the user's, which may have another backend
            self._group = dist.new_group(backend="gloo", timeout=timeout)
        else:
            dist.init_process_group("gloo", store=self._store, rank=self.rank, world_size=self.size, timeout=timeout)
            self._group = dist.group.WORLD

    @contextmanager
    def learning(self, model: OnPolicyAlgorithm, callback: MaybeCallback, progress_bar: bool) -> Iterator[BaseCallback]:
        """Keep `model` the same on every rank while it learns in the block.

        Yields the one callback to give to SB3's `learn`, in place of `callback` and `progress_bar`.
        """
        if self.rank > 0:
            model.set_logger(Logger(None, []))
        with self.failing_together():
            sync = RankSync(model, self, callback, progress_bar)
            try:
                yield sync
            except WorkerError:
                sync.end_early()
                raise
            finally:
                sync.signals.restore()

    def average(self, values: np.ndarray) -> np.ndarray:
        """The mean of the ranks' `values`."""
        total = values.copy()
        with self._waiting():
            dist.all_reduce(torch.from_numpy(total), group=self._group)
        return total / self.size

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, by rank."""
        values: list[Any] = [None] * self.size
        with self._waiting():
            dist.all_gather_object(values, value, group=self._group)
        return values

    def from_first(self, value: Value) -> Value:
        """The first rank's `value`."""
        box = [value]
        with self._waiting():
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def copy_from_first(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite `tensors` with the first rank's."""
        if tensors:
            for tensor, first in zip(tensors, self.from_first([tensor.cpu() for tensor in tensors]), strict=True):
                tensor.copy_(first)

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise an `InputError` on every rank if any of the named `facts` differs between them."""
        first, *others = self.gather(dict(facts))
        for rank, theirs in enumerate(others, start=1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    values = f"rank 0 has {first.get(name)} and rank {rank} has {theirs.get(name)}"
                    raise InputError(f"the ranks must agree on {name}, but {values}")

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises or hangs, the other ranks' next operation raises a `WorkerError` that says how."""
        seconds = _rank_timeout()
        try:
            with self.watchdog.watching(seconds, lambda stack: self._end_hung_process(seconds, stack)):
                yield
        except BaseException as error:
            self.grace.begin()
            if isinstance(error, InputError | NonFiniteError):
                self._report(f"rank {self.rank} failed: {error}")
            elif not isinstance(error, WorkerError):
                self._report(f"rank {self.rank} failed:\n{traceback.format_exc()}")
            self._leave()
            raise

    def _end_hung_process(self, seconds: float, stack: str) -> None:
        message = f"rank {self.rank} hung: it made no progress for {seconds:g} s ({TIMEOUT_VARIABLE}) in\n{stack}"
        self._report(message)
        if self.rank == 0:  # otherwise that rank tells the user
            print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)  # the stuck thread cannot be made to raise

    def _report(self, message: str) -> None:
        assert self._store is not None
        with suppress(RuntimeError):
            self._store.set(f"failure/{self.rank}", json.dumps(message.rstrip()))  # a path may not be valid UTF-8

    def _leave(self) -> None:
        """Close the connections, which wakes the ranks that wait for this one."""
        if self._group is not None:
            _connected_ranks.cache_clear()
            group, self._group = self._group, None
            if dist.is_initialized():
                dist.destroy_process_group(group)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wait for the others in the block, and turn gloo's error into one that says what became of them."""
        start = monotonic()
        try:
            with self.watchdog.paused():
                yield
        except RuntimeError as error:
            self.grace.begin()
            traceback.clear_frames(error.__traceback__)  # they would keep the connections open
            raise WorkerError(self._explain(error, waited=monotonic() - start)) from None

    def _explain(self, error: RuntimeError, waited: float) -> str:
        if self._store is None:
            return f"rank {self.rank} could not reach torchrun's store: {error}"
        with suppress(RuntimeError):
            for key in (f"failure/{rank}" for rank in range(self.size)):
                if self._store.check([key]):
                    return json.loads(self._store.get(key))
        other = f"rank {1 - self.rank}" if self.size == 2 else "another rank"
        if waited >= self._patience:
            return f"{other} hung: rank {self.rank} waited {waited:.0f} s for it ({TIMEOUT_VARIABLE})."
        if self._group is None:
            return f"rank {self.rank} could not connect to the others: {error}"
        return f"{other} has died, or its connection has broken."


def _rank_timeout() -> float:
    """The seconds without an env step or an update after which a rank counts as hung."""
    text = os.environ.get(TIMEOUT_VARIABLE, "600")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise InputError(f"{TIMEOUT_VARIABLE} should be a number of seconds above 0 and at most 1e6, not {text!r}")
    return seconds


def _keep_gloo_on_loopback() -> None:
    """Left to itself, gloo listens on the address of the host's name."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class _Watchdog:
    """Notices that this process is the one that hangs, since only it can say where."""

    def __init__(self) -> None:
        self._last_progress = math.inf

    def note_progress(self) -> None:
        self._last_progress = monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._last_progress = math.inf
        try:
            yield
        finally:
            self.note_progress()

    @contextmanager
    def watching(self, seconds: float, on_hang: Callable[[str], None]) -> Iterator[None]:
        """After `seconds` without progress in the block, another thread calls `on_hang` with this one's stack."""
        watched, done = threading.get_ident(), threading.Event()

        def watch() -> None:
            while not done.wait(min(seconds / 4, 1)):
                if monotonic() - self._last_progress > seconds:
                    return on_hang("".join(traceback.format_stack(sys._current_frames()[watched])))
            return None

        self.note_progress()
        threading.Thread(target=watch, name="sb3-ext watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()


class _Grace:
    """Lets a rank that is about to end outlast a SIGTERM, so that it can save and say why it ends.

    `torchrun` sends SIGTERM to every rank as soon as one has gone.
    """

    def __init__(self) -> None:
        self._until = 0.0

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)

    def begin(self) -> None:
        self._until = monotonic() + _GRACE_SECONDS

    def _terminate(self, number: int, frame: FrameType | None) -> None:
        if monotonic() > self._until:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


_GRACE = _Grace()  # one for the process, like the handler
