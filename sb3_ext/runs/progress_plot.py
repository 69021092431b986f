"""`progress.png`: a run's return and loss, kept up to date while it trains."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from numbers import Real
from time import monotonic, thread_time
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from stable_baselines3.common.logger import KVWriter

from sb3_ext.runs.metric_rows import VALUE_LOSS_KEYS, is_drawable, metric_rows, training_return_key
from sb3_ext.runs.plot_style import BLUE, ORANGE, drawing, shortened, tick_label
from sb3_ext.storage.files import atomic_write
from sb3_ext.storage.run_folder import FolderGoneError, RunFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PROGRESS_PLOT = "progress.png"
_SECONDS_BETWEEN_DRAWINGS = 10.0
_SHARE_OF_TIME = 0.005  # half of the 1% allowed: the rest is for the drawing that falls due, and for the last
_BINS = 300
_COLUMNS = 3
_WIDTH, _HEIGHT, _HEADER = 4.2, 2.7, 0.35  # inches: of a panel with its labels, and of the title

Point = tuple[float, float]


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


class Panel(NamedTuple):
    """One chart of the figure: a line against steps, and evaluations as dots."""

    title: str
    line: Sequence[Point]
    evaluations: Sequence[Point] = ()
    logarithmic: bool = False  # where the values allow it, and span more than a factor of ten
    line_label: str = ""


class ProgressPlot(KVWriter):
    """Redraws `progress.png` from the rows that a run logs, as often as 1% of the run's time pays for.

    It goes after the writer of the metrics file, from which it learns what came before a resume.
    """

    def __init__(self, folder: RunFolder, title: str, tasks: Sequence[str], budget: int) -> None:
        self._folder, self._title, self._budget = folder, title, budget
        self._tasks: Sequence[str | None] = tasks or [None]
        keys = [*VALUE_LOSS_KEYS, *(key for task in self._tasks for key in _return_keys(task))]
        self._series = {key: BinnedSeries(budget) for key in keys}
        self._step: int | None = None
        self._is_drawn = True
        self._paid_until = monotonic()  # when the run will have lasted long enough for the CPU time spent here
        start = thread_time()
        import_module("matplotlib.figure")  # as dear as several drawings, so it is charged before the first
        self._charge(thread_time() - start)

    def write(self, key_values: Mapping[str, object], key_excluded: Mapping[str, object], step: int = 0) -> None:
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

    def _charge(self, cpu_seconds: float) -> None:
        self._paid_until += cpu_seconds / _SHARE_OF_TIME
        self._due = max(self._paid_until, monotonic() + _SECONDS_BETWEEN_DRAWINGS)

    def _catch_up(self) -> None:
        self._folder.follow()
        for row in filter(None, metric_rows(self._folder.metrics)):
            self._add(row, row["step"])
        if (self._folder.path / PROGRESS_PLOT).exists():  # and may show the rows that were cut off
            self._due = 0

    def _add(self, row: Mapping[str, object], step: int) -> None:
        for key, series in self._series.items():
            if isinstance(value := row.get(key), Real) and is_drawable(number := float(value)):
                series.add(step, number)

    def _draw(self) -> None:
        start, title = thread_time(), f"{self._title}: step {self._step:,} of {self._budget:,}"
        with suppress(OSError, FolderGoneError):  # not worth a run
            self._folder.follow()
            with atomic_write(self._folder.path / PROGRESS_PLOT) as file:
                draw_progress(file, title, self._panels(), self._budget)
        self._is_drawn = True
        self._charge(thread_time() - start)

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


def draw_progress(file: BinaryIO, title: str, panels: Sequence[Panel], last_step: int) -> None:
    """Write `panels` as a PNG. Everything has a fixed place, since Matplotlib's own layout would double the time."""
    from matplotlib.figure import Figure

    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    width, height = columns * _WIDTH, _HEADER + math.ceil(len(panels) / columns) * _HEIGHT
    with drawing({"font.size": 8, "axes.titlesize": 9.5}):
        figure = Figure(figsize=(width, height))
        figure.text(0.12 / width, 1 - 0.24 / height, shortened(title, 45 * columns), size=10)
        for index, panel in enumerate(panels):
            row, column = divmod(index, columns)
            left, bottom = column * _WIDTH + 0.65, height - _HEADER - (row + 1) * _HEIGHT + 0.3
            place = (left / width, bottom / height, (_WIDTH - 0.9) / width, (_HEIGHT - 0.8) / height)
            _draw_panel(figure.add_axes(place), panel, last_step)
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 1})


def _draw_panel(axes: "Axes", panel: Panel, last_step: int) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    axes.set_title(shortened(panel.title, 42), loc="left", y=1.09)
    if not (points := [*panel.line, *panel.evaluations]):
        axes.set_axis_off()
        axes.text(0.5, 0.5, "none logged so far", color="0.4", ha="center")
        return
    if panel.line:
        axes.plot(*zip(*panel.line, strict=True), "o-", color=BLUE, lw=1.5, ms=3, markevery=[-1], clip_on=False)
    if panel.line_label:
        axes.text(0, 1.04, f"\N{EM DASH} {panel.line_label}", color=BLUE, transform=axes.transAxes)
    if panel.evaluations:
        axes.plot(*zip(*panel.evaluations, strict=True), "o", color=ORANGE, ms=4.5, clip_on=False)
        axes.text(1, 1.04, "\N{BLACK CIRCLE} evaluation", color=ORANGE, ha="right", transform=axes.transAxes)
    steps, values = zip(*points, strict=True)
    axes.set_xlim(0, max(last_step, *steps))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if panel.logarithmic and 1e-100 < 10 * min(values) < max(values):
        axes.set(yscale="log", ylim=(10.0 ** math.floor(math.log10(min(values))), 1.2 * max(values)))
        axes.yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(tick_label)
        axis.set_label_coords(0, 0)  # or the empty label is fitted around the ticks
    axes.grid(axis="y")
