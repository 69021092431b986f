"""The `sb3-ext` command.

Each module here whose name has no leading underscore is one command. Its docstring is the help text, and it defines
`add_arguments(parser)` and `run(args) -> int`. It imports torch and the like only inside `run`, to keep `--help` quick.
"""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from sb3_ext import __version__
from sb3_ext.cli._reporting import exit_status
from sb3_ext.errors import InputError, NonFiniteError, WorkerError, lack_of_space

_DESCRIPTION = """Train, tune and evaluate Stable-Baselines3 agents.

examples:
  sb3-ext train --algo dqn --env CartPole-v1
  sb3-ext evaluate logs/dqn/CartPole-v1_1
  sb3-ext report logs
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see '{self.prog} --help')\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sb3-ext", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")):
        command = import_module(f"{__name__}.{name}")
        description = command.__doc__ or ""
        subparser = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(_run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    run = vars(args).pop("_run")
    try:
        return run(args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (NonFiniteError, WorkerError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        return exit_status(interruption)
    except Exception as error:
        if (full := lack_of_space(error)) is None:
            raise
        place = f" in {Path(full.filename).parent}" if isinstance(full.filename, str) else ""
        print(f"error: no space left to write{place} ({full.strerror})", file=sys.stderr)
        return 1
