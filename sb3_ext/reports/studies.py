"""A study, from the files in its folder. Its storage is not opened."""

import csv
import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from sb3_ext.errors import InputError
from sb3_ext.reports.runs import ReportedRun
from sb3_ext.runs.metric_rows import is_drawable
from sb3_ext.storage.records import decode_text
from sb3_ext.storage.run_folder import STUDY_RECORD

NEWEST_FORMAT = 1


@dataclass(frozen=True)
class Trial:
    number: int
    outcome: str
    score: float | None
    fresh_score: float | None
    values: dict[str, str]


@dataclass
class Study:
    path: Path
    name: str
    winner: int | None  # None until the study has come to an end
    trials: list[Trial]
    trial_runs: list[tuple[int, ReportedRun]] = field(default_factory=list)

    def place_of(self, run: Path) -> tuple[str, int] | None:
        """Whether `run` is one of its `trials` or `finalists`, and the trial's number."""
        own, other = self.path.resolve(), run.resolve()
        inside = other.relative_to(own).as_posix() if other.is_relative_to(own) else ""
        match = re.fullmatch(r"(trials|finalists)/trial_(\d+)(/seed_\d+)?", inside)
        return (match[1], int(match[2])) if match else None


def read_study(path: Path, notes: list[str]) -> Study:
    file = path / STUDY_RECORD
    try:
        record = json.loads(file.read_bytes()) if file.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}") from error
    match record:
        case {"format": int(newer)} if newer > NEWEST_FORMAT:
            raise InputError(f"{file} has format {newer}; this sb3-ext reads up to {NEWEST_FORMAT}. Upgrade sb3-ext.")
        case {"format": int(), "name": str(name), "best": {"trial": int(winner)}}:
            return Study(path, name, winner, _read_trials(path / "trials.csv", notes))
        case {"format": int(), "name": str(name)}:
            return Study(path, name, None, _read_trials(path / "trials.csv", notes))
    raise InputError(f"{file} is damaged: it does not describe a study")


def _read_trials(path: Path, notes: list[str]) -> list[Trial]:
    """The file is written when a `tune` command ends, in whatever way but a kill."""
    if not path.is_file():
        return []
    try:
        file = io.StringIO(decode_text(path.read_bytes(), path), newline="")
        return [_trial(row) for row in csv.DictReader(file, restkey="", restval="")]
    except (OSError, csv.Error, KeyError, ValueError) as error:
        notes.append(f"{path} is damaged: {error}")
        return []


def _trial(row: dict[str, str]) -> Trial:
    numbers = (float(row[key] or "nan") for key in ("value", "fresh_value"))
    score, fresh_score = (number if is_drawable(number) else None for number in numbers)
    values = {key.removeprefix("params_"): cell for key, cell in row.items() if key.startswith("params_")}
    return Trial(int(row["number"]), row["outcome"], score, fresh_score, values)
