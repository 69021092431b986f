"""The flags that say where seeds and trials run."""

import argparse
import os
from typing import Any

from sb3_ext.cli._flag_kinds import WHOLE


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("--workers", "--n-jobs", default=1, help="seeds or trials at a time (default: 1)", **WHOLE)
    add("--executor", choices=["process", "ray"], default="process", help="what a worker is (default: process)")
    add("--ray-address", metavar="ADDRESS", help="a Ray cluster (default: RAY_ADDRESS, or else a local Ray)")


def workers_from_arguments(args: argparse.Namespace) -> dict[str, Any]:
    workers = (os.cpu_count() or 1) if args.workers == -1 else args.workers  # as Optuna reads --n-jobs -1
    return {"workers": workers, "executor": args.executor, "ray_address": args.ray_address}
