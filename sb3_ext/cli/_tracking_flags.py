"""The flags of W&B, with the RL Zoo's names, and a run that is tracked by them."""

import argparse
from typing import TYPE_CHECKING

from sb3_ext.cli._reporting import warn_of_unused
from sb3_ext.cli._run_flags import train_and_report

if TYPE_CHECKING:
    from sb3_ext.runs.run import Run
    from sb3_ext.tracking import Tracking


def add_tracking_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Weights & Biases").add_argument
    add("--track", action="store_true", help="log to W&B; offline if there is no API key")
    add("--wandb-project-name", metavar="NAME", help="default: WANDB_PROJECT, or else sb3")
    add("--wandb-entity", metavar="NAME", help="a user or a team (default: WANDB_ENTITY, or else yours)")
    add("--wandb-group", metavar="NAME", help="default: WANDB_RUN_GROUP, or else the study or the seed set")
    add("-tags", "--wandb-tags", nargs="+", action="extend", metavar="TAG", help="added to WANDB_TAGS")
    add("--wandb-video", action="store_true", help="record an episode at each evaluation")
    add("--wandb-no-models", action="store_true", help="upload no models")


def tracking_from_arguments(args: argparse.Namespace) -> "Tracking | None":
    from sb3_ext.tracking import Tracking

    if args.track:
        place = {"project": args.wandb_project_name, "entity": args.wandb_entity, "group": args.wandb_group}
        return Tracking(
            **{name: value for name, value in place.items() if value},
            tags=args.wandb_tags or (),
            video=args.wandb_video,
            models=not args.wandb_no_models,
        )
    given = [name for name, value in vars(args).items() if name.startswith("wandb_") and value]
    warn_of_unused(given, "without --track")
    return None


def train_tracked(run: "Run", tracking: "Tracking | None") -> int:
    from sb3_ext.runs.tracker import track
    from sb3_ext.tracking import say_how_to_sync

    with track(run, tracking) as tracker:
        status = train_and_report(run, writers=[tracker])
    say_how_to_sync([(run.folder.path, "")])
    return status
