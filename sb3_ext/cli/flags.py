"""What the commands share: how one is declared, the kinds of flag, and how an interruption ends one."""

import argparse
import inspect
import logging
import math
import signal
from collections.abc import Callable
from typing import Any, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def add_command(
    commands: Commands, name: str, function: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    """Add a command that calls `function`, whose docstring is its help and whose result is its exit status."""
    parser = add_described(commands, name, inspect.getdoc(function) or "")
    parser.set_defaults(command=function)
    return parser


def add_described(commands: Commands, name: str, text: str) -> argparse.ArgumentParser:
    """Add a parser with `text` as its help. The list of commands shows the first line."""
    formatter = argparse.RawDescriptionHelpFormatter
    return commands.add_parser(name, help=text.partition("\n")[0], description=text, formatter_class=formatter)


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number within bounds. A whole number may be written `5e4` or `50_000`."""
    bounds = f", from {low} to {high}" if high < math.inf else f", at least {low}" * (low > -math.inf)

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (low <= value <= high and math.isfinite(value) and (kind is float or value.is_integer())):
            raise argparse.ArgumentTypeError(f"expected a {'whole ' * (kind is int)}number{bounds}, not {text!r}")
        return kind(value)

    return parse


# Keywords for `add_argument`.
WHOLE: dict[str, Any] = {"type": number(int), "metavar": "N"}  # its range is checked where Python callers meet it too
PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY:VALUE"}
ENV_MODULES: dict[str, Any] = {
    "nargs": "+",
    "action": "extend",
    "default": [],
    "metavar": "MODULE",
    "help": "import these first, to register envs; they may be in the working folder",
}


def warn_of_unused(names: list[str], when: str) -> None:
    """Warn that these flags have no effect. It is no error, since scripts written for the zoo pass such flags."""
    if names:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        logging.getLogger("sb3_ext").warning(f"{flags}: no effect {when}.")


def exit_status(interruption: KeyboardInterrupt) -> int:
    """The status by which a shell reports the signal. A run turns SIGTERM into an interruption that names it."""
    return 128 + getattr(interruption, "signal", signal.SIGINT)
