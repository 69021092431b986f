"""A worker in a process of its own, spoken to through its standard input and output.

It is no `multiprocessing` process, which would import the user's script again and hear the terminal's Ctrl-C.
"""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from sb3_ext.errors import process_ending
from sb3_ext.runs.execution.jobs import Job, Outcome, Supervisor
from sb3_ext.runs.execution.workers import Worker, WorkerLostError, supervise


def send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(cloudpickle.dumps(message), pipe)  # a Python config may hold lambdas
    pipe.flush()


class ProcessWorker(Worker):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._process: Any = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def run(self, job: Job, supervisor: Supervisor) -> Outcome:
        with self._lock:
            if self._is_stopped:
                raise WorkerLostError("the worker was stopped")
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
        return supervise(job, supervisor, self._exchange)

    def _start(self) -> subprocess.Popen[bytes]:
        variables = {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self._threads))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "sb3_ext.runs.execution.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,
        )

    def _exchange(self, message: Any) -> Any:
        try:
            with self._lock:
                if not self._is_stopped:
                    send(self._process.stdin, message)
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise WorkerLostError(f"its worker {process_ending(self._process.returncode)}") from None
        return pickle.loads(reply)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._hang_up()

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def close(self) -> None:
        if self._process is not None:
            self._hang_up()
            self._process.wait()
            self._process.stdout.close()

    def _hang_up(self) -> None:
        if self._process is not None:
            with suppress(OSError):
                self._process.stdin.close()
