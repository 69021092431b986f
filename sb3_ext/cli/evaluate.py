"""Measure an agent's returns.

examples:
  sb3-ext evaluate logs/dqn/CartPole-v1_1 --best --episodes 100
  sb3-ext evaluate model.zip --env CartPole-v1 --steps 1e4 --epsilon 0.05 --json
"""

import argparse
import json
import sys
from contextlib import closing, redirect_stdout

from sb3_ext.cli._agent_flags import SOURCE_HELP, add_model_arguments, add_play_arguments, playback
from sb3_ext.cli._flag_kinds import number

DEFAULT_EPISODES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=SOURCE_HELP)
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--episodes",
        type=number(int, 1),
        metavar="N",
        help=f"of each task (default: {DEFAULT_EPISODES}, unless the run's entry has evaluation.steps)",
    )
    length.add_argument(
        "--steps", type=number(int, 1), metavar="N", help="instead: the episodes that end within N steps, one at least"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_model_arguments(parser)
    add_play_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # envs and their packages print
        played = playback(args)
        steps = None if args.episodes else args.steps or played.plan.steps
        episodes = None if steps else args.episodes or DEFAULT_EPISODES
        with closing(played.env):
            result = played.evaluate(args.deterministic, args.epsilon, episodes=episodes, steps=steps, seed=args.seed)
    print(json.dumps(result.to_dict()) if args.json else result.table(played.recipe.env_id))
    return 0
