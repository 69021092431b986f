"""Processes that each hold one object and run functions on it, in the order in which they were asked.

The first worker that raises, dies or hangs ends them all, and none outlives the parent.
"""

import math
import multiprocessing
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from time import monotonic
from typing import Any, NoReturn

import cloudpickle

from sb3_ext.envs.subprocess_env import Reaper
from sb3_ext.errors import WorkerError, process_ending
from sb3_ext.parallel.serving import DUMP_STACK, Raised, begin, end, serve, shielding_new_processes

DEFAULT_TIMEOUT = 60.0
SECONDS_TO_START = 120.0  # beyond the timeout, for importing and compiling
_GRACE_SECONDS = 1.0  # for an answer that is late only because the whole job was suspended
_SECONDS_TO_END = 3.0  # for a worker to close its object, to write its stack, or to exit


class _Worker:
    def __init__(self, name: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.line, their_line = context.Pipe()
        self.stacks, their_stacks = context.Pipe(duplex=False)
        self.process = context.Process(target=serve, args=(their_line, their_stacks), name=name)
        with shielding_new_processes():
            self.process.start()
        their_line.close()
        their_stacks.close()
        self.unanswered, self.since = 0, 0.0
        self.answers: deque[Any] = deque()  # read from the line, and not yet asked for

    def limit_transfers(self, seconds: float) -> None:
        """A frozen worker would otherwise hold the parent for ever, halfway through a long message."""
        if sys.platform == "win32" or self.line.closed:
            return
        # macOS refuses the options once the worker has gone, and nothing can block on its line then.
        with suppress(OSError), socket.socket(fileno=os.dup(self.line.fileno())) as line:
            line.setblocking(True)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                line.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(min(seconds, 1e9)), 0))

    def stack(self) -> str:
        """What faulthandler has written, which it can do even while a C extension holds the interpreter."""
        chunks, patience = [], _SECONDS_TO_END
        with suppress(OSError):
            while self.stacks.poll(patience) and (chunk := os.read(self.stacks.fileno(), 1 << 16)):
                chunks.append(chunk)
                patience = _GRACE_SECONDS
        return b"".join(chunks).decode(errors="replace")


class Workers:
    """Each of `makers` is called in a process of its own. What it returns is the first argument of every request."""

    def __init__(self, makers: Sequence[Callable[[], Any]], name: str, timeout: float, threads: int = 1) -> None:
        self.is_closed = False
        self._workers: list[_Worker] = []
        self._reaper = Reaper(lambda: [worker.process for worker in self._workers])
        try:
            self._workers += (_Worker(f"{name} {index}") for index in range(len(makers)))
            self.set_timeout(timeout + SECONDS_TO_START)
            self.call_all(begin, [(cloudpickle.dumps(make), threads) for make in makers])
            self.set_timeout(timeout)
        except BaseException:
            self._kill()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for worker in self._workers:
            worker.limit_transfers(seconds)

    def send(self, index: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Tensors among the arguments are moved to shared memory."""
        worker = self._workers[index]
        if self.is_closed:
            raise WorkerError(f"{worker.name} has ended")
        with self._transferring(worker):
            with suppress(ConnectionError):  # its death shows once the answers that it had sent are read
                worker.line.send((function, arguments))
            if not worker.unanswered:
                worker.since = monotonic()
            worker.unanswered += 1

    def receive(self, index: int) -> Any:
        """The worker's oldest answer."""
        while not self._workers[index].answers:
            self._read()
        return self._workers[index].answers.popleft()

    def ready(self, block: bool = True) -> list[int]:
        """The workers that have an answer."""
        while True:
            self._read(block and not any(worker.answers for worker in self._workers))
            indices = [index for index, worker in enumerate(self._workers) if worker.answers]
            if indices or not block:
                return indices

    def call(self, index: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Wait for this answer, and leave earlier ones to `receive`."""
        self.send(index, function, *arguments)
        return self._newest_answer(self._workers[index])

    def call_all(
        self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]], longer: float = 0
    ) -> list[Any]:
        """`call` on every worker at once, with `longer` seconds added to the timeout."""
        for index, own in enumerate(arguments):
            self.send(index, function, *own)
            self._workers[index].since += longer
        return [self._newest_answer(worker) for worker in self._workers]

    def discard(self) -> None:
        """Wait for every answer, and forget them."""
        while any(worker.unanswered for worker in self._workers):
            self._read()
        for worker in self._workers:
            worker.answers.clear()

    def _newest_answer(self, worker: _Worker) -> Any:
        while worker.unanswered:
            self._read()
        return worker.answers.pop()

    def _read(self, block: bool = True) -> None:
        """At most one answer from each. All are watched, so waiting for one hides no other's failure."""
        if self.is_closed:
            raise WorkerError("the worker processes have ended")
        readable = wait([worker.line for worker in self._workers], _GRACE_SECONDS if block else 0)
        now = monotonic()
        for worker in self._workers:
            if worker.line in readable:
                self._take_answer(worker, now)
            elif worker.unanswered and now - worker.since > self._timeout and not worker.line.poll(_GRACE_SECONDS):
                self._hung(worker)

    def _take_answer(self, worker: _Worker, now: float) -> None:
        try:
            with self._transferring(worker):
                worker.answers.append(answer := worker.line.recv())
                worker.unanswered, worker.since = worker.unanswered - 1, now
        except (EOFError, OSError):
            self._died(worker)
        if isinstance(answer, Raised):
            self._kill()
            raise answer.own_error or WorkerError(f"{worker.name} raised an error:\n{answer.traceback}")

    @contextmanager
    def _transferring(self, worker: _Worker) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            self._hung(worker)
        except KeyboardInterrupt:  # after half a message, no answer on this line could be trusted
            self._kill()
            raise

    def _died(self, worker: _Worker) -> NoReturn:
        worker.process.join(_SECONDS_TO_END)
        self._fail(f"{worker.name} {process_ending(worker.process.exitcode or 0)}.\n{worker.stack()}")

    def _hung(self, worker: _Worker) -> NoReturn:
        if DUMP_STACK and worker.process.pid:
            with suppress(OSError):  # it may have gone just now
                os.kill(worker.process.pid, DUMP_STACK)
        self._fail(f"{worker.name} did not answer within the timeout of {self._timeout:g} s.\n{worker.stack()}")

    def _fail(self, message: str) -> NoReturn:
        self._kill()
        raise WorkerError(message.strip())

    def close(self) -> None:
        """Each worker's object is closed, unless that takes more than a few seconds."""
        if self.is_closed:
            return
        self.set_timeout(_SECONDS_TO_END)
        for worker in self._workers:
            with suppress(OSError):
                worker.line.send((end, ()))
        deadline = monotonic() + _SECONDS_TO_END
        for worker in self._workers:
            with suppress(EOFError, OSError):
                while worker.line.poll(max(deadline - monotonic(), 0)):
                    worker.line.recv_bytes()  # it may be stuck in sending
        self._kill()

    def _kill(self) -> None:
        self.is_closed = True
        self._reaper.close()
        for worker in self._workers:
            worker.process.join()
            worker.line.close()
            worker.stacks.close()
