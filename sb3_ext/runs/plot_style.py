"""The style, and the text, of the figures of runs, studies and reports."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

BLUE, ORANGE, RED = "#2a6fb0", "#e08214", "#c0392b"
_STYLE: Any = {  # Matplotlib's stubs want every key as a literal
    "text.parse_math": False,  # the user's names stay text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


@contextmanager
def drawing(settings: Mapping[str, object]) -> Iterator[None]:
    """Apply our style and Matplotlib's `settings` to the figures that are made and saved in the block."""
    import matplotlib

    # A user's names may have characters that the font lacks, of which Matplotlib warns one by one.
    with matplotlib.rc_context(_STYLE | dict(settings)), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def tick_label(value: float, _position: float | None = None) -> str:
    """Format a tick: 25000 is 25k."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.6g}"  # without the sign of a negative zero


def printable(text: str) -> str:
    """Put `text` on one line, without the characters that steer a terminal or that XML forbids."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "\N{REPLACEMENT CHARACTER}" for c in text)


def shortened(text: str, length: int) -> str:
    """Make a user's text fit for a figure."""
    return printable(text if len(text) <= length else f"{text[: length - 1]}\N{HORIZONTAL ELLIPSIS}")
