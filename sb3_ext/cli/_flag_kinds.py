"""Kinds of flag that several commands have, as argparse types and as keywords for `add_argument`."""

import argparse
import math
from collections.abc import Callable
from typing import Any


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    """A whole number may be written `5e4` or `50_000`."""
    bounds = f", from {low} to {high}" if high < math.inf else f", at least {low}" * (low > -math.inf)

    def parse(text: str) -> Any:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (low <= value <= high and math.isfinite(value) and (kind is float or value.is_integer())):
            raise argparse.ArgumentTypeError(f"expected a {'whole ' * (kind is int)}number{bounds}, not {text!r}")
        return kind(value)

    return parse


WHOLE: dict[str, Any] = {"type": number(int), "metavar": "N"}  # its range is checked where Python callers meet it too
PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY:VALUE"}
ENV_MODULES: dict[str, Any] = {
    "nargs": "+",
    "action": "extend",
    "default": [],
    "metavar": "MODULE",
    "help": "import these first, to register envs; they may be in the working folder",
}
