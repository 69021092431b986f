"""Train an agent from a hyperparameter file, as the RL Zoo's train.py does.

examples:
  sb3-ext train --algo multihead_dqn --env classic-control --seed 0
  sb3-ext train --algo dqn --env CartPole-v1 -n 5e4 -params double:true target_update:polyak
  sb3-ext train --algo ppo --env MyEnv-v0 --gym-packages my_envs -conf my_ppo.yml
  sb3-ext train --algo ppo --env CartPole-v1 --seeds 0 1 2 --workers 2 --track
  torchrun --standalone --nproc-per-node 4 -m sb3_ext train --algo ppo --env CartPole-v1
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli._flag_kinds import WHOLE
from sb3_ext.cli._reporting import exit_status, warn_of_unused
from sb3_ext.cli._run_flags import add_run_arguments, config_from_arguments
from sb3_ext.cli._study_flags import add_study_arguments, given_study_settings, tune_and_report
from sb3_ext.cli._tracking_flags import add_tracking_arguments, tracking_from_arguments, train_tracked
from sb3_ext.cli._worker_flags import add_worker_arguments, workers_from_arguments
from sb3_ext.errors import InputError

if TYPE_CHECKING:
    from sb3_ext.config import RunConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument_group("more than one run").add_argument
    add("--seeds", nargs="+", action="extend", help="one run for each seed", **WHOLE)
    add("-optimize", "--optimize-hyperparameters", action="store_true", help="run a study, as `sb3-ext tune` does")
    add("--trial-id", help="train with the values of this trial of the study", **WHOLE)
    add_worker_arguments(parser)
    add_tracking_arguments(parser)
    add_study_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_ext.processes.ranks import is_first_rank
    from sb3_ext.runs.run import Run

    _refuse_contradictions(args)
    if args.optimize_hyperparameters:
        return tune_and_report(args)
    config = _config(args)
    if args.seeds or args.executor == "ray" or args.ray_address:
        return _train_seeds(config, args)
    warn_of_unused(["workers"] if args.workers != 1 else [], "without --seeds or -optimize")
    tracking = tracking_from_arguments(args) if is_first_rank() else None
    return train_tracked(Run(config), tracking)


def _refuse_contradictions(args: argparse.Namespace) -> None:
    if args.seeds and args.seed >= 0:
        raise InputError("give --seed or --seeds, not both")
    if args.optimize_hyperparameters and args.seeds:
        raise InputError("a study takes --seed and --seeds-per-trial, not --seeds")
    if args.optimize_hyperparameters and args.trial_id is not None:
        raise InputError("--trial-id trains one trial again, and does not go with -optimize")


def _config(args: argparse.Namespace) -> "RunConfig":
    config, study = config_from_arguments(args, for_study=False), given_study_settings(args)
    if args.trial_id is not None:
        from sb3_ext.tuning import trial_config

        config = trial_config(config, args.trial_id, study.pop("storage", None), study.pop("study_name", None))
    warn_of_unused(
        [name for name in ("storage", "study_name") if study.pop(name, None)],
        "here. Add --trial-id N to train with a trial's values, or search with `sb3-ext tune` (-optimize)",
    )
    warn_of_unused([name.replace("plots", "no-optim-plots") for name in study], "without -optimize")
    _point_to_resume(config.settings.trained_agent)
    return config


def _point_to_resume(trained_agent: str) -> None:
    """Who starts from a model in the middle of a run may have meant to continue that run."""
    from sb3_ext.errors import notice
    from sb3_ext.runs.resuming import resumable_run_around, resume_command

    source = Path(trained_agent)
    run = resumable_run_around(source / "checkpoints" if source.is_dir() else source) if trained_agent else None
    if run is None:
        return
    record = run.read_record()
    is_finished = record["status"] == "finished"
    if not is_finished or source.suffix == ".ckpt" or source.stem.endswith("_steps"):
        command = resume_command(run, record.get("ranks", 1)) + " -n STEPS" * is_finished
        notice(f"-i starts a new run, whose steps and schedules begin again. To continue {run.path} instead: {command}")


def _train_seeds(config: "RunConfig", args: argparse.Namespace) -> int:
    from sb3_ext.runs.seed_sets import seed_table, train_seeds

    seeds, tracking = args.seeds or [config.settings.seed], tracking_from_arguments(args)
    try:
        runs = train_seeds(config, seeds, tracking=tracking, **workers_from_arguments(args))
    except KeyboardInterrupt as interruption:
        can_resume = config.settings.checkpoints and args.executor != "ray"
        print(f"Interrupted.{' Continue each begun run with: sb3-ext resume RUN' * can_resume}", file=sys.stderr)
        return exit_status(interruption)
    print(seed_table(runs))
    return int(any(each.outcome.error for each in runs))
