"""The runs of a study, as jobs. A trial's and a finalist's differ in their seeds and folders alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sb3_ext.config import RunConfig
from sb3_ext.runs.execution import Job
from sb3_ext.tracking import Tracking, as_group
from sb3_ext.tuning.settings import StudySettings


@dataclass(frozen=True)
class StudyRuns:
    config: RunConfig
    settings: StudySettings
    tracking: Tracking | None

    @property
    def folder(self) -> Path:
        return self.settings.folder(self.config)

    def as_run(self, config: RunConfig, seed: int) -> RunConfig:
        """A lost trial starts again, so none needs checkpoints."""
        return config.with_settings(
            seed=seed,
            eval_freq=max(config.n_timesteps // self.settings.evaluations(self.config), 1),
            checkpoints=False,
            verbose=max(config.settings.verbose - 1, 0),
        )

    @property
    def _trials_folder(self) -> Path:
        return Path(self.settings.optimization_log_path or self.folder / "trials")

    def run_patterns(self) -> list[tuple[Path, str]]:
        """Roots, and the pattern of the run folders under each."""
        of_trials = "*/*/" if self.settings.seeds_per_trial > 1 else "*/"
        return [(self._trials_folder, of_trials), (self.folder / "finalists", "*/*/")]

    def trial(self, number: int, params: dict[str, Any], config: RunConfig, seed: int) -> Job:
        folder = self._trials_folder / f"trial_{number}"
        folder = folder / f"seed_{seed}" if self.settings.seeds_per_trial > 1 else folder
        return Job(self.as_run(config, seed), folder, self._tracking("trial", number, params, seed))

    def finalist(self, number: int, params: dict[str, Any], config: RunConfig, seed: int) -> Job:
        folder = self.folder / "finalists" / f"trial_{number}" / f"seed_{seed}"
        return Job(self.as_run(config, seed), folder, self._tracking("finalist", number, params, seed))

    def _tracking(self, kind: str, number: int, params: dict[str, Any], seed: int) -> Tracking | None:
        """Only the finalists' models are uploaded: a study has hundreds of others."""
        tracking = self.summary_tracking()
        return tracking and replace(
            tracking,
            name=f"{kind}-{number}-seed-{seed}",
            job_type=kind,
            id=None,
            models=tracking.models and kind == "finalist",
            config=tracking.config | {"trial": number, "params": params},
        )

    def summary_tracking(self) -> Tracking | None:
        name, tracking = self.settings.name(self.config), self.tracking
        return tracking and replace(
            tracking,
            group=tracking.group or as_group(name),
            tags=tracking.all_tags(),  # a Ray node has another environment
            name=tracking.name or f"{name}-summary",
            job_type="summary",
            config=tracking.config | {"study": name},
        )
