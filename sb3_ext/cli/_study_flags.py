"""The flags of a study, with the RL Zoo's names, and how a study's end is reported."""

import argparse
import re
import shlex
import sys
from typing import Any

from sb3_ext.cli._flag_kinds import WHOLE
from sb3_ext.cli._reporting import exit_status, warn_of_unused
from sb3_ext.cli._run_flags import config_from_arguments
from sb3_ext.cli._tracking_flags import tracking_from_arguments
from sb3_ext.cli._worker_flags import workers_from_arguments

_PREFIX = "study."  # of each flag's `dest`. One that is not given is absent, and `StudySettings` has its default.
_NOT_FOR_TRIALS = ("uuid", "checkpoint_seconds", "keep_checkpoints")


def duration(text: str) -> float:
    """Seconds, or a number with s, m, h or d."""
    if not (match := re.fullmatch(r"\s*([\d.e]+)\s*(s|m|min|h|d)?\s*", text.lower())):
        raise ValueError(text)
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[(match[2] or "s")[0]]


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("study")

    def add(flag: str, help: str, *aliases: str, dest: str = "", **options: Any) -> None:
        dest = _PREFIX + (dest or flag[2:].replace("-", "_"))
        group.add_argument(flag, *aliases, dest=dest, default=argparse.SUPPRESS, help=help, **options)

    add("--n-trials", "the study's total, over all workers and restarts (default: 500)", **WHOLE)
    add("--max-total-trials", "the same, and wins over --n-trials", **WHOLE)
    add("--timeout", "start no trial after this long: 900, 15m or 8h", "--time-budget", type=duration, metavar="TIME")
    add("--sampler", "default: tpe", choices=["tpe", "random", "auto"])
    add("--pruner", "default: median", choices=["median", "halving", "hyperband", "wilcoxon", "none"])
    add("--n-startup-trials", "random trials before the sampler and the median pruner start (default: 10)", **WHOLE)
    add("--n-evaluations", "in each run (default: one every --eval-freq steps, and at least 4)", **WHOLE)
    add("--objective", "which evaluation scores a run (default: last)", choices=["last", "best", "average", "success"])
    add("--seeds-per-trial", "default: 1", **WHOLE)
    add("--aggregate", "of the seeds' scores (default: mean)", choices=["mean", "median", "iqm"])
    add("--finalists", "best trials to run again on fresh seeds; 0 for none (default: 3)", **WHOLE)
    add("--fresh-seeds", "seeds for each finalist (default: 3)", **WHOLE)
    add("--storage", "a SQLite or PostgreSQL URL, or a .log file (default: in the study's folder)", metavar="URL")
    add("--study-name", "an existing study is continued (default: ALGO-ENV)", metavar="NAME")
    add("--optimization-log-path", "where the trials' run folders go (default: in the study's folder)", metavar="DIR")
    add("--no-optim-plots", "draw no plots", dest="plots", action="store_false")


def given_study_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name.removeprefix(_PREFIX): value for name, value in vars(args).items() if name.startswith(_PREFIX)}
    if "max_total_trials" in given:
        given["n_trials"] = given.pop("max_total_trials")
    return given


def tune_and_report(args: argparse.Namespace) -> int:
    from sb3_ext.tuning import StudyError, tune
    from sb3_ext.tuning.best import train_command
    from sb3_ext.tuning.settings import StudySettings

    config, tracking = config_from_arguments(args), tracking_from_arguments(args)
    fields = type(config.settings).model_fields
    unused = [name for name in _NOT_FOR_TRIALS if getattr(config.settings, name) != fields[name].default]
    warn_of_unused(unused, "in a study")
    try:
        result = tune(config, tracking=tracking, **workers_from_arguments(args), **given_study_settings(args))
    except KeyboardInterrupt as interruption:
        print("Interrupted. The same command continues the study.", file=sys.stderr)
        return exit_status(interruption)
    except StudyError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    number, settings = result.finalists[0].trial.number, StudySettings.parse(given_study_settings(args))
    print(f"Saved trial {number} as {result.best_file}")
    print(f"Train it with: {shlex.join(train_command(result.best_config, number, settings))}")
    return 0
