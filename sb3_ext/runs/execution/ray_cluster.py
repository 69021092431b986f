"""Workers as Ray actors. A run trains in a scratch folder on its node, and its files come back with its outcome."""

import io
import logging
import os
import pkgutil
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from sb3_ext.errors import InputError
from sb3_ext.runs.execution.jobs import (
    DONE,
    Job,
    Outcome,
    Supervisor,
    Worker,
    WorkerLostError,
    failure,
    serve,
    supervise,
)

# Despite its name, this switch works on Linux too. Off, Ray takes 127.0.0.1 for its address and looks for no route out.
_LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_PRIVATE_CHANGES: dict[str, object] = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    "ray._private.node.Node.start_api_server": lambda *args, **kwargs: None,
}


@contextmanager
def ray_session(address: str | None, n_cpus: int) -> Iterator[None]:
    """Use the caller's own session if there is one, else the cluster at `address` or RAY_ADDRESS, else a local Ray."""
    try:
        import ray
    except ImportError as error:
        raise InputError("--executor ray needs an extra: pip install 'sb3-ext[ray]'") from error
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS", "local")
    try:
        if address == "local":
            with _confined_to_this_machine():
                _start_local_ray(n_cpus)
                yield
        else:
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"cannot reach the Ray cluster at {address}: {error}") from error
            yield
    finally:
        ray.shutdown()


@contextmanager
def _confined_to_this_machine() -> Iterator[None]:
    """Keep a Ray that is started in the block on loopback, and leave out its API server.

    That server asks the clouds' metadata services where it runs, even with dashboard and reporting off, and no option
    leaves it out. If Ray renames what is replaced here, starting fails rather than goes ahead.
    """
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        os.environ.update(_LOCAL_ONLY)
        for name, value in _PRIVATE_CHANGES.items():
            path, _, attribute = name.rpartition(".")
            try:
                owner = pkgutil.resolve_name(path)
                undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            except (AttributeError, ImportError) as error:
                raise _cannot_start(f"it has no {name}") from error
            setattr(owner, attribute, value)
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _start_local_ray(n_cpus: int) -> None:
    import ray

    try:
        ray.init(
            "local",
            num_cpus=n_cpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
            _node_ip_address="127.0.0.1",
        )
    except (TypeError, RuntimeError) as error:  # as for a keyword that it does not know
        raise _cannot_start(str(error)) from error


def _cannot_start(reason: str) -> InputError:
    import ray

    return InputError(
        f"cannot start Ray {ray.__version__} on loopback alone: {reason}. "
        "Start a Ray yourself and give --ray-address, or use --executor process."
    )


class RayWorker(Worker):
    """An actor, which is started for the first job and again after it has rested or was lost."""

    def __init__(self, threads: int, gpus: int) -> None:
        self._resources = {"num_cpus": threads, "num_gpus": gpus}
        self._actor: Any = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def run(self, job: Job, supervisor: Supervisor) -> Outcome:
        import ray

        with self._lock:
            if self._is_stopped:
                raise WorkerLostError("the worker was stopped")
            actor = self._actor = self._actor or ray.remote(**self._resources)(_Actor).remote()  # type: ignore[call-overload]
        outcome, files = supervise(job, supervisor, partial(self._exchange, actor))
        try:
            with zipfile.ZipFile(io.BytesIO(files)) as archive:
                archive.extractall(job.folder)
        except OSError as error:
            if not (outcome := failure(error, job)).full_disk:
                raise
        return outcome

    def _exchange(self, actor: Any, message: object) -> object:
        import ray

        try:
            return ray.get(actor.exchange.remote(cloudpickle.dumps(message)))
        except ray.exceptions.RayError as error:
            self.rest()
            raise WorkerLostError(f"its Ray worker was lost: {error}") from None

    def rest(self) -> None:
        """End the actor. An idle one keeps its CPUs, and on a full cluster another would wait for them for ever."""
        import ray

        with self._lock:
            if self._actor is not None:
                ray.kill(self._actor)
            self._actor = None

    def stop(self) -> None:
        self._is_stopped = True
        self.rest()


class _Actor:
    """Carries out jobs on a thread of its own, so that each of a run's questions can be the result of a call."""

    def __init__(self) -> None:
        self._incoming: SimpleQueue[bytes] = SimpleQueue()
        self._outgoing: SimpleQueue[object] = SimpleQueue()
        threading.Thread(target=self._serve_forever, daemon=True).start()

    def exchange(self, message: bytes) -> object:
        self._incoming.put(message)
        if isinstance(reply := self._outgoing.get(), BaseException):
            raise reply
        return reply

    def _ask(self, message: object) -> Any:
        self._outgoing.put(message)
        return cloudpickle.loads(self._incoming.get())

    def _serve_forever(self) -> None:
        try:
            message = cloudpickle.loads(self._incoming.get())
            while True:
                message = self._ask((DONE, self._run(*message)))
        except BaseException as error:
            self._outgoing.put(RuntimeError(f"{type(error).__name__}: {error}"))

    def _run(self, job: Job, specs: list[EnvSpec]) -> tuple[Outcome, bytes]:
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch, "run")).mkdir()
            outcome = serve((replace(job, folder=folder), specs), self._ask)
            # In memory, since the node's disk may be full.
            with zipfile.ZipFile(files := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                for path in filter(Path.exists, folder.rglob("*")):
                    archive.write(path, path.relative_to(folder))
            return outcome, files.getvalue()
