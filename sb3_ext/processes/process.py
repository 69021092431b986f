"""Starting, signalling and reaping one worker process, from both ends of its connection.

A worker runs `main(parent)`. It is of one of two kinds, and neither outlives its parent for long:

- An `AttachedProcess` is a part of its parent's run, such as an env or a learner. It ignores SIGINT and SIGTERM, so
  that the parent can still save its state after a signal to the whole process group. It dies with the parent.
- A `DetachedProcess` carries out runs of its own. When the parent hangs up or dies, it gets SIGTERM, and time to write
  a checkpoint.
"""

import _thread
import atexit
import faulthandler
import math
import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle

from sb3_ext.errors import WorkerError, process_ending

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

SECONDS_TO_END = 3.0  # for an attached worker to close its object, to write its stack, or to exit
SECONDS_TO_CHECKPOINT = 60.0  # for a detached worker to end once its parent has hung up
_HANG_UP = b""  # no pickle is empty
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Parent:
    """A worker's end of the connection. A thread reads it, so the parent never waits to send.

    That thread calls `on_hang_up` when the parent has hung up or died.
    """

    def __init__(self, line: Connection, on_hang_up: Callable[["Parent"], None]) -> None:
        self.line = line
        self._messages: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, args=[on_hang_up], daemon=True).start()

    def _listen(self, on_hang_up: Callable[["Parent"], None]) -> None:
        with suppress(EOFError, OSError):
            while (message := self.line.recv_bytes()) != _HANG_UP:
                self._messages.put(message)
        on_hang_up(self)

    def receive(self) -> Any:
        """Wait for the parent's next message."""
        while True:
            try:
                message = self._messages.get(timeout=1)  # a signal that another thread took is noticed between waits
            except Empty:
                continue
            if message == _HANG_UP:
                self.stop_receiving()
                raise KeyboardInterrupt
            return pickle.loads(message)

    def stop_receiving(self) -> None:
        """Make every `receive` raise `KeyboardInterrupt`, once the messages that have arrived are taken."""
        self._messages.put(_HANG_UP)

    def exchange(self, message: object) -> Any:
        """Answer the parent's `DetachedProcess.exchange`, and wait for its next one."""
        with suppress(ConnectionError):
            self.line.send_bytes(cloudpickle.dumps(message))
        return self.receive()


Main = Callable[[Parent], None]


class AttachedProcess:
    """A spawned `multiprocessing` process, so tensors sent over `line` are shared and not copied."""

    def __init__(self, name: str, main: Main) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.line, their_line = context.Pipe()
        self._stacks, their_stacks = context.Pipe(duplex=False)
        self.process = context.Process(target=_attached_main, args=(main, their_line, their_stacks), name=name)
        with _stop_signals_blocked():
            self.process.start()
            atexit.register(self.kill)  # multiprocessing would wait for it for ever
        their_line.close()
        their_stacks.close()

    def limit_transfers(self, seconds: float) -> None:
        """Have `line` raise `BlockingIOError` if the worker freezes for `seconds` halfway through a long message."""
        if sys.platform == "win32" or self.line.closed:
            return
        # macOS refuses the options once the worker has gone, and nothing can block on its line then.
        with suppress(OSError), socket.socket(fileno=os.dup(self.line.fileno())) as line:
            line.setblocking(True)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                line.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(min(seconds, 1e9)), 0))

    def cause_of_death(self) -> str:
        """Say how the worker ended and, if it crashed, where."""
        self.process.join(SECONDS_TO_END)
        return f"{self.name} {process_ending(self.process.exitcode or 0)}.\n{self._read_stack()}"

    def current_stack(self) -> str:
        """Ask the worker where it is. It can tell even while a C extension holds its interpreter."""
        if sys.platform != "win32" and self.process.pid:
            with suppress(OSError):  # it may have gone just now
                os.kill(self.process.pid, signal.SIGUSR1)
        return self._read_stack()

    def _read_stack(self) -> str:
        chunks, patience = [], SECONDS_TO_END
        with suppress(OSError):
            while self._stacks.poll(patience) and (chunk := os.read(self._stacks.fileno(), 1 << 16)):
                chunks.append(chunk)
                patience = 1.0
        return b"".join(chunks).decode("latin-1")  # faulthandler writes ASCII

    def kill(self) -> None:
        """End the worker at once, without waiting for that."""
        atexit.unregister(self.kill)
        self.process.kill()

    def reap(self) -> None:
        """Wait for the worker's end, and close its connection."""
        self.process.join()
        self.line.close()
        self._stacks.close()


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A new process inherits the mask, and so outlasts a signal to the group in the seconds before it ignores them."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting it would unblock them
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _attached_main(main: Main, line: Connection, stacks: Connection) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    parent = Parent(line, on_hang_up=lambda _: os._exit(1))
    if sys.platform == "linux" and (parent_process := multiprocessing.parent_process()):
        import fcntl

        # No thread runs while a hung C extension holds the interpreter. SIGIO, sent when this pipe closes, still kills.
        fcntl.fcntl(parent_process.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_process.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        faulthandler.enable(stacks.fileno(), all_threads=False)
        faulthandler.register(signal.SIGUSR1, stacks.fileno(), all_threads=False)
    main(parent)


class DetachedProcess:
    """A new interpreter in a session of its own, with `threads` threads for OpenMP and BLAS.

    Unlike a `multiprocessing` process, it does not import the user's script again, and does not hear the terminal's
    Ctrl-C. What it prints goes to standard error. `hang_up` and `kill` may be called from any thread.
    """

    def __init__(self, main: Main, threads: int) -> None:
        self._line, their_line = multiprocessing.Pipe()
        self._sending, self._has_hung_up = threading.Lock(), False
        variables = {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        program = f"from {__name__} import detached_main; detached_main()"
        with their_line:
            handle = their_line.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, f"{main.__module__}:{main.__qualname__}", str(handle)],
                stdin=subprocess.DEVNULL,
                env=os.environ | variables,
                start_new_session=True,
                **_inheriting(handle),
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, message: object) -> Any:
        """Send `message`, which may hold lambdas, and wait for the worker's next one.

        If the worker ends first, the `WorkerError` completes "the process ...".
        """
        try:
            self._send(cloudpickle.dumps(message))
            reply = self._line.recv_bytes()
        except (EOFError, OSError):
            self.reap()
            raise WorkerError(process_ending(self._process.returncode)) from None
        return pickle.loads(reply)

    def _send(self, message: bytes) -> None:
        with self._sending:
            if not self._has_hung_up:
                self._has_hung_up = message == _HANG_UP
                self._line.send_bytes(message)

    def hang_up(self) -> None:
        """Have the worker write its checkpoint and end, without waiting for that."""
        with suppress(OSError):
            self._send(_HANG_UP)

    def kill(self) -> None:
        """End the worker at once, without waiting for that."""
        self._process.kill()

    def reap(self) -> None:
        """Hang up, wait for the worker's end, and close its connection."""
        self.hang_up()
        self._process.wait()
        self._line.close()


def _inheriting(handle: int) -> dict[str, Any]:
    """The arguments of `Popen` with which the new process gets `handle`, under the same number."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}


def detached_main() -> None:
    """The program of a `DetachedProcess`. Its command line names the function to run, and the connection."""
    name, handle = sys.argv[1], int(sys.argv[2])
    del sys.argv[1:]  # an env may parse the command line
    os.dup2(2, 1)
    if sys.platform != "win32":
        os.set_inheritable(handle, False)  # a program that an env starts would hide this one's death
    main: Main = pkgutil.resolve_name(name)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main(Parent(Connection(handle), on_hang_up=_wind_down))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + signal.SIGTERM)


def _wind_down(parent: Parent) -> None:
    _thread.interrupt_main(signal.SIGTERM)
    parent.stop_receiving()
    time.sleep(SECONDS_TO_CHECKPOINT)
    os._exit(1)
