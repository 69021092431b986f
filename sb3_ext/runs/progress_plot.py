"""`progress.png`: a run's return and loss, kept up to date while it trains."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from time import monotonic
from typing import Any

from stable_baselines3.common.logger import KVWriter

from sb3_ext.runs.metric_rows import VALUE_LOSS_KEYS, is_drawable, metric_rows, training_return_key
from sb3_ext.runs.sketch import Panel, Point, sketch
from sb3_ext.storage.atomic import atomic_write
from sb3_ext.storage.run_folder import FolderGoneError, RunFolder

PROGRESS_PLOT = "progress.png"
_SECONDS_BETWEEN_DRAWINGS = 10.0
_TRAINING_PER_DRAWING = 400  # drawings are at least this many times as far apart as they are long
_BINS = 300


class BinnedSeries:
    """The mean in each of `_BINS` equal stretches of the budget, so a longer run needs no more memory."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._sums: dict[int, list[float]] = {}  # of ones, steps and values

    def add(self, step: int, value: float) -> None:
        sums = self._sums.setdefault(min(step * _BINS // self._budget, _BINS), [0, 0, 0])
        sums[0] += 1
        sums[1] += step
        sums[2] += value

    def points(self) -> list[Point]:
        return [(steps / count, values / count) for count, steps, values in self._sums.values()]


class ProgressPlot(KVWriter):
    """Goes after the writer of the metrics file, from which it learns what came before a resume."""

    def __init__(self, folder: RunFolder, title: str, tasks: Sequence[str], budget: int) -> None:
        self._folder, self._title, self._budget = folder, title, budget
        self._tasks: Sequence[str | None] = tasks or [None]
        keys = [*VALUE_LOSS_KEYS, *(key for task in self._tasks for key in _return_keys(task))]
        self._series = {key: BinnedSeries(budget) for key in keys}
        self._step: int | None = None
        self._is_drawn = True
        self._due = monotonic() + _SECONDS_BETWEEN_DRAWINGS

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self._step is None:  # only now has a resumed run cut off the rows that came after its checkpoint
            self._catch_up()
        else:
            self._add(key_values, step)
        self._step, self._is_drawn = step, False
        if monotonic() >= self._due:
            self._draw()

    def close(self) -> None:
        if not self._is_drawn:
            self._draw()

    def _catch_up(self) -> None:
        self._folder.follow()
        for row in filter(None, metric_rows(self._folder.metrics)):
            self._add(row, row["step"])
        if (self._folder.path / PROGRESS_PLOT).exists():  # and may show those rows
            self._due = 0

    def _add(self, row: Mapping[str, Any], step: int) -> None:
        for key, series in self._series.items():
            if key in row and isinstance(value := row[key], Real) and is_drawable(number := float(value)):
                series.add(step, number)

    def _draw(self) -> None:
        start = monotonic()
        picture = sketch(f"{self._title}: step {self._step:,} of {self._budget:,}", self._panels(), self._budget)
        with suppress(OSError, FolderGoneError):  # not worth a run
            self._folder.follow()
            with atomic_write(self._folder.path / PROGRESS_PLOT) as file:
                picture.save(file, "png", compress_level=1)
        self._is_drawn, now = True, monotonic()
        self._due = now + max(_SECONDS_BETWEEN_DRAWINGS, _TRAINING_PER_DRAWING * (now - start))

    def _panels(self) -> list[Panel]:
        points = {key: series.points() for key, series in self._series.items()}
        panels = []
        for task in self._tasks:
            training, periodic, final = (points[key] for key in _return_keys(task))
            title = f"{task} return" if task else "return"
            panels.append(Panel(title, training, periodic + final, line_label="mean of recent training episodes"))
        loss = next((key for key in VALUE_LOSS_KEYS if points[key]), VALUE_LOSS_KEYS[-1])
        return [*panels, Panel(loss.removeprefix("train/").replace("_", " "), points[loss], logarithmic=True)]


def _return_keys(task: str | None) -> tuple[str, str, str]:
    of_task = "" if task is None else f"{task}/"
    return training_return_key(task), f"eval/{of_task}mean_reward", f"final/{of_task}mean_reward"
