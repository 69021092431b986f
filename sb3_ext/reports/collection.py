"""Everything that a report is about, read and sorted into groups and studies."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sb3_ext.errors import InputError
from sb3_ext.reports.finding import find
from sb3_ext.reports.groups import Group, group_runs
from sb3_ext.reports.runs import ReportedRun, read_run
from sb3_ext.reports.studies import Study, read_study

Item = TypeVar("Item")


@dataclass(frozen=True)
class Collection:
    groups: list[Group]
    studies: list[Study]
    notes: list[str]  # what could not be read, and what makes a figure less sure than it looks

    @property
    def labelled_runs(self) -> list[tuple[str, ReportedRun]]:
        grouped = [(group.label, run) for group in self.groups for run in group.runs]
        return grouped + [(f"{study.name} trial {n}", run) for study in self.studies for n, run in study.trial_runs]


def collect(paths: Sequence[Path]) -> Collection:
    """A study's trials stay out of the groups: the best of them owe part of their scores to having been picked."""
    run_paths, study_paths, notes = find(paths)
    studies, runs = list(_readable(read_study, study_paths, notes)), list(_readable(read_run, run_paths, notes))
    if not runs and not any(study.trials for study in studies):
        raise InputError(notes[0] if notes else f"the study in {study_paths[0]} has no trial yet")
    compared, finalists = [], {}
    for run in runs:
        match next(((study, *place) for study in studies if (place := study.place_of(run.path))), None):
            case (study, "trials", number):
                study.trial_runs.append((number, run))
                continue
            case (study, _, number):
                finalists[run.path] = f"{study.name} trial {number}"
        compared.append(run)
    groups = group_runs(compared, finalists)
    return Collection(groups, studies, [*notes, *_repeated_seeds(groups)])


def _readable(read: Callable[[Path, list[str]], Item], paths: Sequence[Path], notes: list[str]) -> Iterator[Item]:
    for path in paths:
        try:
            yield read(path, notes)
        except InputError as error:
            notes.append(str(error))
        except OSError as error:
            notes.append(f"{path} cannot be read: {error.strerror}")


def _repeated_seeds(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        counts = Counter(run.seed for run in group.runs if isinstance(run.seed, int))
        if repeated := [str(seed) for seed, count in counts.items() if count > 1]:
            seeds = f"seed{'s' * (len(repeated) > 1)} {', '.join(repeated)}"
            yield f"{group.label} on {group.first.env} has {seeds} more than once, so its intervals are too narrow"
