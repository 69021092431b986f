"""Small line charts drawn with Pillow, for where Matplotlib would take too much of a short run's time."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from sb3_ext.runs.plot_style import BLUE, ORANGE, short_number, shortened

Point = tuple[float, float]

_COLUMNS = 3
_HEADER = 34
_WIDTH, _HEIGHT = 330, 190  # of a panel's data, in pixels
_LEFT, _RIGHT, _ABOVE, _BELOW = 64, 22, 46, 30
_OVERSAMPLING = 2  # Pillow does not smooth lines
_PAD = 6  # around the data, for the dots at its edges
_INK, _FAINT, _GRID = "#222222", "#666666", "#e8e8e8"


class Panel(NamedTuple):
    title: str
    line: Sequence[Point]
    evaluations: Sequence[Point] = ()
    logarithmic: bool = False  # where the values allow it, and span more than a factor of ten
    line_label: str = ""


def sketch(title: str, panels: Sequence[Panel], last_step: int) -> Image.Image:
    width, height = _LEFT + _WIDTH + _RIGHT, _ABOVE + _HEIGHT + _BELOW
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    picture = Image.new("RGB", (columns * width, _HEADER + math.ceil(len(panels) / columns) * height), "white")
    _write(picture, (12, 10), shortened(title, 45 * columns), "la", _INK, 14)
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        _draw_panel(picture, panel, column * width + _LEFT, _HEADER + row * height + _ABOVE, last_step)
    return picture


def _draw_panel(picture: Image.Image, panel: Panel, left: int, top: int, last_step: int) -> None:
    _write(picture, (left, top - 27), shortened(panel.title, 42), "ls", _INK, 13)
    if not (points := [*panel.line, *panel.evaluations]):
        _write(picture, (left + _WIDTH / 2, top + _HEIGHT / 2), "none logged so far", "mm")
        return
    if panel.line_label:
        _write(picture, (left, top - 10), f"\N{EM DASH} {panel.line_label}", "ls", BLUE)
    if panel.evaluations:
        _write(picture, (left + _WIDTH, top - 10), "\N{BLACK CIRCLE} evaluation", "rs", ORANGE)
    steps, values = zip(*points, strict=True)
    across, up = _Axis(0, max(last_step, *steps), _WIDTH), _Axis.around(values, _HEIGHT, panel.logarithmic)
    picture.paste(_plot_area(panel, across, up), (left - _PAD, top - _PAD))
    for tick in across.ticks:
        _write(picture, (left + across.pixel(tick), top + _HEIGHT + _PAD), short_number(tick), "ma")
    for tick in up.ticks:
        _write(picture, (left - _PAD - 2, top + _HEIGHT - up.pixel(tick)), short_number(tick), "rm")


class _Axis:
    def __init__(self, low: float, high: float, length: int, logarithmic: bool = False) -> None:
        self._scaled = math.log10 if logarithmic else float
        self._low, self._high, self._length = self._scaled(low), self._scaled(high), length
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=logarithmic).tick_values(self._low, self._high)
        self.ticks = [10**tick if logarithmic else tick for tick in ticks if self._low <= tick <= self._high]

    @classmethod
    def around(cls, values: Sequence[float], length: int, logarithmic: bool) -> "_Axis":
        low, high = min(values), max(values)
        if logarithmic and 1e-100 < 10 * low < high:
            return cls(10.0 ** math.floor(math.log10(low)), 1.2 * high, length, logarithmic=True)
        margin = max(0.05 * (high - low), 1e-3 * abs(high), 1e-9) if low or high else 1
        return cls(low - margin, high + margin, length)

    def pixel(self, value: float) -> float:
        return (self._scaled(value) - self._low) / (self._high - self._low) * self._length


def _plot_area(panel: Panel, across: _Axis, up: _Axis) -> Image.Image:
    def place(x: float, y: float) -> Point:
        return _OVERSAMPLING * (_PAD + x), _OVERSAMPLING * (_PAD + _HEIGHT - y)

    area = Image.new("RGB", (_OVERSAMPLING * (_WIDTH + 2 * _PAD), _OVERSAMPLING * (_HEIGHT + 2 * _PAD)), "white")
    draw = ImageDraw.Draw(area)
    for height in map(up.pixel, up.ticks):
        draw.line([place(0, height), place(_WIDTH, height)], _GRID, _OVERSAMPLING)
    draw.line([place(0, _HEIGHT), place(0, 0), place(_WIDTH, 0)], _FAINT, _OVERSAMPLING)
    line, dots = (
        [place(across.pixel(x), up.pixel(y)) for x, y in points] for points in (panel.line, panel.evaluations)
    )
    draw.line(line, BLUE, 4)
    for (x, y), colour, radius in [*((end, BLUE, 5) for end in line[-1:]), *((dot, ORANGE, 7) for dot in dots)]:
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return area.reduce(_OVERSAMPLING)


def _write(picture: Image.Image, at: Point, text: str, anchor: str, colour: str = _FAINT, size: int = 11) -> None:
    ImageDraw.Draw(picture).text(at, text, colour, _font(size), anchor)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    if not path.is_file():  # some distributions take the fonts out of Matplotlib
        return ImageFont.load_default(size)  # type: ignore[return-value]
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
