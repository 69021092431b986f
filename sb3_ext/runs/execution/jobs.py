"""One run as a piece of work that can be sent to another process, and what comes of it."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from sb3_ext.callbacks.checkpoints import checkpoints_in
from sb3_ext.config import RunConfig
from sb3_ext.errors import BrokenEnvError, InputError, NonFiniteError, lack_of_space
from sb3_ext.runs.evaluation import Evaluation
from sb3_ext.runs.run import Run
from sb3_ext.runs.tracker import track
from sb3_ext.storage.run_folder import RunFolder
from sb3_ext.tracking import Tracking


@dataclass(frozen=True)
class Job:
    config: RunConfig
    folder: Path
    tracking: Tracking | None = None


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "stopped", "diverged", "failed"]
    evaluations: list[Evaluation] = field(default_factory=list)  # the periodic ones
    final: Evaluation | None = None
    error: str = ""  # a message, or for a fault in someone's code its traceback
    has_broken_env: bool = False
    full_disk: OSError | None = None  # the cause, if the run failed for want of space and through no fault of its own


class Supervisor:
    """The driver's side of a job. Its methods run in the driver, wherever the job does."""

    def goes_on(self, evaluation: Evaluation) -> bool:
        return True

    def judge(self, outcome: Outcome) -> dict[str, Any]:
        """What the run's W&B summary should say besides."""
        return {}


def carry_out(job: Job, supervisor: Supervisor) -> Outcome:
    """Only an interruption is raised: whatever goes wrong in the run is its outcome."""
    threads = torch.get_num_threads()
    try:
        return _build_and_train(job, supervisor)
    finally:
        torch.set_num_threads(threads)


def _build_and_train(job: Job, supervisor: Supervisor) -> Outcome:
    try:
        # A job that writes checkpoints has a new folder, so any there are its own. A study's folders may be anyone's.
        if job.config.settings.checkpoints and checkpoints_in(RunFolder(job.folder, job.config.env).checkpoints):
            run = Run.resume(job.folder, trust=True)
        else:
            run = Run(job.config, job.folder)
    except Exception as error:
        supervisor.judge(outcome := failure(error, job))
        return outcome
    with track(run, job.tracking) as tracker:
        try:
            result = run.train(writers=[tracker], on_evaluation=lambda _, evaluation: supervisor.goes_on(evaluation))
        except Exception as error:
            outcome = failure(error, job)
        else:
            evaluations = [evaluation for _, evaluation in result.evaluations]
            outcome = Outcome("finished" if result.status == "finished" else "stopped", evaluations, result.final)
        tracker.summarize(supervisor.judge(outcome))
    return outcome


def failure(error: Exception, job: Job) -> Outcome:
    if cause := lack_of_space(error):
        full_disk = OSError(cause.errno, cause.strerror, str(job.folder))
        return Outcome("failed", error=no_space_message(full_disk, job.folder), full_disk=full_disk)
    if isinstance(error, NonFiniteError):
        return Outcome("diverged", error=str(error))
    if isinstance(error, InputError):
        return Outcome("failed", error=str(error), has_broken_env=isinstance(error, BrokenEnvError))
    return Outcome("failed", error=traceback.format_exc())


def no_space_message(error: OSError, folder: Path) -> str:
    return f"no space left to write in {error.filename or folder} ({error.strerror})."
