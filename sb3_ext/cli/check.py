"""Validate every entry of a hyperparameter file without training.

All of an entry's faults are listed. An env that is not installed, a path that cannot be imported or a size past this
machine's memory is a warning; anything else is an error.

example:
  sb3-ext check hyperparams/dqn.yml --algo dqn
"""

import argparse
import sys
from pathlib import Path

from sb3_ext.cli._flag_kinds import ENV_MODULES
from sb3_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="YAML, a .py file or a module")
    parser.add_argument("--algo", help="an algorithm's name or import path (default: the file's name)")
    parser.add_argument("--gym-packages", **ENV_MODULES)


def run(args: argparse.Namespace) -> int:
    from sb3_ext.config.registry import ALGORITHMS
    from sb3_ext.storage.imports import import_modules
    from sb3_ext.tuning.checking import check_file

    algo = args.algo or Path(args.file).stem
    if not args.algo and algo not in ALGORITHMS:
        raise InputError(f"say which algorithm {args.file} is for, with --algo")
    import_modules(args.gym_packages)
    entries = check_file(args.file, algo)
    for findings in entries.values():
        for level, message in findings:
            print(f"{level}: {message}", file=sys.stderr)
    wrong = sum(any(level == "error" for level, _ in findings) for findings in entries.values())
    print(f"{args.file}: {len(entries) - wrong} of {len(entries)} entries are valid for {algo}")
    return 2 if wrong else 0
