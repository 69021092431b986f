"""The style, and the text, of the figures of runs, studies and reports."""

from typing import Any

STYLE: Any = {
    "text.parse_math": False,  # the user's names stay text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.92",
}
BLUE, ORANGE, RED = "#2a6fb0", "#e08214", "#c0392b"


def short_number(value: float) -> str:
    """For a tick: 25000 is 25k."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.6g}"  # without the sign of a negative zero


def printable(text: str) -> str:
    """On one line, and without the characters that steer a terminal or that XML forbids."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\N{REPLACEMENT CHARACTER}" for c in text)


def shortened(text: str, length: int) -> str:
    """A user's text, fit for a figure."""
    return printable(text if len(text) <= length else f"{text[: length - 1]}\N{HORIZONTAL ELLIPSIS}")
