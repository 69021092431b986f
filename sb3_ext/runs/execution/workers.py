"""A worker takes one job at a time. One that is elsewhere asks its supervisor by message, and waits for the reply."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from sb3_ext.config.env_ids import find_env
from sb3_ext.runs.evaluation import Evaluation
from sb3_ext.runs.execution.jobs import Job, Outcome, Supervisor, carry_out
from sb3_ext.storage.imports import import_object

Exchange = Callable[[Any], Any]
DONE = "done"


class WorkerLostError(Exception):
    """The worker's process ended in the middle of a job. Its next job starts a new one."""


class Worker:
    """The driver's own process."""

    def run(self, job: Job, supervisor: Supervisor) -> Outcome:
        return carry_out(job, supervisor)

    def rest(self) -> None:
        """There is no job for now: give back what another worker may be waiting for."""

    def stop(self) -> None:
        """End for good, in good order. It may be called from another thread, and does not wait."""

    def kill(self) -> None:
        """After `stop`, end at once."""

    def close(self) -> None:
        """Wait for that end."""


def supervise(job: Job, supervisor: Supervisor, exchange: Exchange) -> Any:
    """The driver's half of the conversation. `exchange` sends a message and returns the worker's next one."""
    question, content = exchange((job, [find_env(env_id) for env_id in job.config.recipe.env_ids]))
    while question != DONE:
        question, content = exchange(getattr(supervisor, question)(content))
    return content


def serve(first_message: tuple[Job, list[EnvSpec]], exchange: Exchange) -> Outcome:
    """The worker's half, up to the outcome. The specs make known the envs that the driver's script registered."""
    job, specs = first_message
    for package in job.config.settings.gym_packages:
        with suppress(Exception):  # building the run reports what is then missing
            import_object(package)
    for spec in specs:
        gymnasium.registry.setdefault(spec.id, spec)
    return carry_out(job, _DistantSupervisor(exchange))


class _DistantSupervisor(Supervisor):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def goes_on(self, evaluation: Evaluation) -> bool:
        return self._exchange(("goes_on", evaluation))

    def judge(self, outcome: Outcome) -> dict[str, Any]:
        return self._exchange(("judge", outcome))
