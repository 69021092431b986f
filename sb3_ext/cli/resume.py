"""Continue a run in its own folder, exactly where its newest checkpoint left off.

examples:
  sb3-ext resume logs/dqn/CartPole-v1_1
  sb3-ext resume logs/dqn/CartPole-v1_1 -n 2e5    # extend it to 200,000 steps in all
"""

import argparse

from sb3_ext.cli._flag_kinds import ENV_MODULES, WHOLE
from sb3_ext.cli._tracking_flags import train_tracked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("-n", "--n-timesteps", help="a larger total budget", **WHOLE)
    parser.add_argument("--trust", action="store_true", help="let the run import your own envs, wrappers and classes")
    parser.add_argument("--gym-packages", **ENV_MODULES)
    parser.add_argument("--device", help="a torch device (default: the run's)")
    parser.add_argument("--no-track", action="store_true", help="do not go on with the run's W&B log")


def run(args: argparse.Namespace) -> int:
    from sb3_ext.processes.ranks import is_first_rank
    from sb3_ext.runs.resuming import open_to_resume
    from sb3_ext.runs.run import Run
    from sb3_ext.runs.tracker import recorded_tracking

    folder = open_to_resume(args.run)
    record = folder.read_record()
    if record["status"] == "finished" and args.n_timesteps in (None, record["n_timesteps"]):
        print(f"{args.run} has finished its {record['n_timesteps']:,} steps. Give a larger -n to extend it.")
        return 0
    settings = {name: value for name in ("device", "gym_packages") if (value := getattr(args, name))}
    tracking = None if args.no_track or not is_first_rank() else recorded_tracking(folder)
    return train_tracked(Run.resume(args.run, args.n_timesteps, args.trust, **settings), tracking)
