"""Processes that each hold one object and run functions on it, in the order in which they were asked.

The first worker that raises, dies or hangs ends them all, with a `WorkerError` that names it.
"""

import os
import pickle
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from time import monotonic
from typing import Any, NoReturn, Protocol, TypeVar

import cloudpickle
import torch

from sb3_ext.errors import InputError, NonFiniteError, WorkerError
from sb3_ext.processes.process import SECONDS_TO_END, AttachedProcess, Parent

Answer = TypeVar("Answer")

DEFAULT_TIMEOUT = 60.0
SECONDS_TO_START = 120.0  # beyond the timeout, for importing and compiling
_GRACE_SECONDS = 1.0  # for an answer that is late only because the whole job was suspended


class Closable(Protocol):
    """What a worker holds."""

    def close(self) -> None: ...


class _Worker(AttachedProcess):
    """A process, and how far it has got with its requests."""

    def __init__(self, name: str) -> None:
        super().__init__(name, _serve)
        self.unanswered = 0
        self.since = 0.0  # when it could begin on its oldest request
        self.answers: deque[Any] = deque()  # read from the line, and not yet asked for


class Workers:
    """Calls each of `makers` in a process of its own. What it returns is the first argument of every request.

    :param name: what messages call a worker, before its index
    :param timeout: the seconds that one request may take, or `math.inf`
    :param threads: torch's threads in each worker; None leaves torch's default
    """

    def __init__(
        self, makers: Sequence[Callable[[], Closable]], name: str, timeout: float, threads: int | None = 1
    ) -> None:
        self.is_closed = False
        self._workers: list[_Worker] = []
        try:
            self._workers += (_Worker(f"{name} {index}") for index in range(len(makers)))
            self.set_timeout(timeout + SECONDS_TO_START)
            self.call_all(begin, [(cloudpickle.dumps(make), threads) for make in makers])
            self.set_timeout(timeout)
        except BaseException:
            self.kill()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for worker in self._workers:
            worker.limit_transfers(seconds)

    def send(self, index: int, function: Callable[..., object], *arguments: object) -> None:
        """Ask a worker to call `function`, without waiting. Tensors among the arguments are moved to shared memory."""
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
        """Take a worker's oldest answer, waiting for it if need be."""
        while not self._workers[index].answers:
            self._read()
        return self._workers[index].answers.popleft()

    def ready(self, block: bool = True) -> list[int]:
        """List the workers that have an answer. With `block`, wait until there is one."""
        while True:
            self._read(block and not any(worker.answers for worker in self._workers))
            indices = [index for index, worker in enumerate(self._workers) if worker.answers]
            if indices or not block:
                return indices

    def call(self, index: int, function: Callable[..., Answer], *arguments: object) -> Answer:
        """Send a request and wait for its answer. Earlier answers are left to `receive`."""
        self.send(index, function, *arguments)
        return self._newest_answer(self._workers[index])

    def call_all(
        self, function: Callable[..., Answer], arguments: Sequence[Sequence[object]], longer: float = 0
    ) -> list[Answer]:
        """`call` every worker at once, each with its own arguments, and with `longer` seconds added to the timeout."""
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

    def close(self) -> None:
        """End the workers. Each closes its object, unless that takes more than a few seconds."""
        if self.is_closed:
            return
        self.set_timeout(SECONDS_TO_END)
        for worker in self._workers:
            with suppress(OSError):
                worker.line.send((_end, ()))
        deadline = monotonic() + SECONDS_TO_END
        for worker in self._workers:
            with suppress(EOFError, OSError):
                while worker.line.poll(max(deadline - monotonic(), 0)):
                    worker.line.recv_bytes()  # it may be stuck in sending
        self.kill()

    def kill(self) -> None:
        """End the workers at once."""
        self.is_closed = True
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.reap()

    def _newest_answer(self, worker: _Worker) -> Any:
        while worker.unanswered:
            self._read()
        return worker.answers.pop()

    def _read(self, block: bool = True) -> None:
        """Take at most one answer from each worker. All are watched, so waiting for one hides no other's failure."""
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
            self._fail(worker.cause_of_death())
        if isinstance(answer, _Raised):
            self.kill()
            raise answer.own_error or WorkerError(f"{worker.name} raised an error:\n{answer.traceback}")

    @contextmanager
    def _transferring(self, worker: _Worker) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            self._hung(worker)
        except KeyboardInterrupt:  # after half a message, no answer on this line could be trusted
            self.kill()
            raise

    def _hung(self, worker: _Worker) -> NoReturn:
        self._fail(f"{worker.name} did not answer within the timeout of {self._timeout:g} s.\n{worker.current_stack()}")

    def _fail(self, message: str) -> NoReturn:
        self.kill()
        raise WorkerError(message.strip())


# The rest runs in the worker.


@dataclass
class _Raised:
    """The answer to a request that raised. Our own errors explain themselves, so the parent raises them as they are."""

    traceback: str
    own_error: InputError | NonFiniteError | None


def _serve(parent: Parent) -> None:
    hosted = None
    while True:
        try:
            function, arguments = parent.receive()
            answer = function(hosted, *arguments)
            if function is begin:
                hosted, answer = answer, None
            parent.line.send(answer)
        except Exception as error:
            own_error = error if isinstance(error, InputError | NonFiniteError) else None
            with suppress(ConnectionError):
                parent.line.send(_Raised(traceback.format_exc().strip(), own_error))


def begin(_: None, make: bytes, threads: int | None) -> Closable:
    """The request that makes the object which a worker holds."""
    if threads is not None:
        torch.set_num_threads(threads)
    return pickle.loads(make)()


def _end(hosted: Closable) -> NoReturn:
    try:
        hosted.close()
        sys.stdout.flush()
    finally:
        os._exit(0)
