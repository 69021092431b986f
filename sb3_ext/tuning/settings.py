"""How a study is carried out: the flags of `tune`."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from sb3_ext.config import RunConfig
from sb3_ext.config.settings import PathText
from sb3_ext.errors import InputError
from sb3_ext.rules.validation import Count, Positive, Whole, validate_flags
from sb3_ext.storage.run_folder import env_folder_name

_LEAST_EVALUATIONS = 4
_LEAST_FOR_WILCOXON = 5  # four seeds are the fewest that can reach p < 0.1, and pruning after the last saves nothing
_MOST_SEEDS = 10_000  # and so the distance from the trials' seeds to the fresh ones

SeedCount = Annotated[Count, Field(le=_MOST_SEEDS)]


class StudyError(RuntimeError):
    """The study could not go on, or has no result. What it had finished is kept."""


class StudySettings(BaseModel):
    """The flags of `tune` that are not those of a run."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    n_trials: Count = 500
    timeout: Positive | None = None
    sampler: Literal["tpe", "random", "auto"] = "tpe"
    pruner: Literal["median", "halving", "hyperband", "wilcoxon", "none"] = "median"
    n_startup_trials: Annotated[Whole, Field(ge=0)] = 10
    n_evaluations: Count | None = None

    objective: Literal["last", "best", "average", "success"] = "last"
    seeds_per_trial: SeedCount = 1
    aggregate: Literal["mean", "median", "iqm"] = "mean"
    finalists: Annotated[Whole, Field(ge=0)] = 3
    fresh_seeds: SeedCount = 3

    storage: PathText | None = Field(default=None, repr=False)
    study_name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    optimization_log_path: PathText | None = None
    plots: bool = True

    @classmethod
    def parse(cls, settings: dict[str, object]) -> "StudySettings":
        parsed = validate_flags(cls, settings)
        if parsed.pruner == "wilcoxon" and parsed.seeds_per_trial < _LEAST_FOR_WILCOXON:
            raise InputError(f"--pruner wilcoxon compares seeds: give --seeds-per-trial {_LEAST_FOR_WILCOXON} or more")
        return parsed

    def name(self, config: RunConfig) -> str:
        return self.study_name or f"{config.algo_name}-{env_folder_name(config.env)}"

    def folder(self, config: RunConfig) -> Path:
        return Path(config.settings.log_folder, "studies", re.sub(r"[^\w.+=-]|^\.", "-", self.name(config)))

    def evaluations(self, config: RunConfig) -> int:
        """Count the periodic evaluations of one run of the study."""
        every = config.settings.eval_freq
        return self.n_evaluations or max(config.n_timesteps // every if every > 0 else 0, _LEAST_EVALUATIONS)

    def seeds(self, study_seed: int) -> list[int]:
        """Give the seeds of every trial. They are the same, so that trials differ in their settings alone."""
        return [(study_seed + index) % 2**32 for index in range(self.seeds_per_trial)]

    def unseen_seeds(self, study_seed: int) -> list[int]:
        """Give the finalists' seeds, which no trial can have had."""
        return [(study_seed + _MOST_SEEDS + index) % 2**32 for index in range(self.fresh_seeds)]
