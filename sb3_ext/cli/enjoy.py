"""Watch an agent, or record it.

examples:
  sb3-ext enjoy logs/dqn/CartPole-v1_1 --best
  sb3-ext enjoy logs/dqn/CartPole-v1_1 --episodes 2 --video cartpole.mp4
  sb3-ext enjoy --algo dqn --env CartPole-v1 -f logs -n 5000 --no-render     (as the RL Zoo's enjoy)
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sb3_ext.cli._agent_flags import (
    SOURCE_HELP,
    add_model_arguments,
    add_play_arguments,
    has_screen,
    playback,
    video_rendering,
)
from sb3_ext.cli._flag_kinds import number
from sb3_ext.errors import InputError

DEFAULT_STEPS = 1000
_ZOO_FOLDER = "rl-trained-agents"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help=SOURCE_HELP)
    parser.add_argument("--episodes", type=number(int, 1), metavar="N", help="stop after N episodes of each task")
    parser.add_argument(
        "-n",
        "--n-timesteps",
        "--steps",
        type=number(int, 1),
        metavar="N",
        help=f"stop after N steps (default: {DEFAULT_STEPS}, unless --episodes is given)",
    )
    parser.add_argument("--video", type=Path, metavar="FILE", help="record an .mp4 or a .gif; needs no screen")
    parser.add_argument("--fps", type=number(float, 0.1), help="of the video (default: the env's)")
    parser.add_argument("--no-render", action="store_true", help="open no window")
    parser.add_argument("--reward-log", metavar="DIR", help="write monitor files here")
    parser.add_argument("--verbose", type=int, default=1, help="0 prints nothing")
    parser.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    add_model_arguments(parser)
    add_play_arguments(parser)
    zoo = parser.add_argument_group("the RL Zoo's way to name a run, with --algo and --env in place of RUN")
    zoo.add_argument("-f", "--folder", type=Path, help=f"(default: {_ZOO_FOLDER} if it exists, else logs)")
    zoo.add_argument("--exp-id", type=int, metavar="N", help="the run's number (default: 0, the latest; -1: none)")
    zoo.add_argument("--norm-reward", action="store_true", help="accepted; true returns are always shown")
    zoo.add_argument("--custom-objects", action="store_true", help="accepted; stored functions are always replaced")


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from sb3_ext.runs.playback import recorded

    _find_run(args)
    if args.reward_log and any(Path(args.reward_log).glob("*/args.yml")):
        raise InputError(f"--reward-log {args.reward_log} is a run folder, whose monitor files would be overwritten")
    steps = args.n_timesteps or (None if args.episodes else DEFAULT_STEPS)
    played = playback(args, **_rendering(args))
    with ExitStack() as stack:
        env = stack.enter_context(closing(played.env))
        try:
            if args.video:
                env = stack.enter_context(recorded(env, args.video, args.fps))
            log = stack.enter_context(closing(_EpisodeLog(list(played.recipe.tasks) or [played.recipe.env_id], args)))
        except OSError as error:
            raise InputError(f"cannot write to {error.filename}: {error.strerror}") from error
        bar = stack.enter_context(tqdm(total=steps, unit="step", disable=not args.progress))

        def on_step(infos: list[dict[str, Any]]) -> None:
            bar.update()
            log.add(infos)

        played.watch(
            env, args.episodes, steps, on_step, deterministic=args.deterministic, epsilon=args.epsilon, seed=args.seed
        )
    if args.video and args.verbose:
        print(f"Wrote {args.video}")
    return 0


def _find_run(args: argparse.Namespace) -> None:
    from sb3_ext.errors import notice
    from sb3_ext.loading.files import find_run

    for flag in ("norm_reward", "custom_objects"):
        if getattr(args, flag):
            notice(f"--{flag.replace('_', '-')} changes nothing, as in the RL Zoo")
    if args.run is not None:
        if args.folder or args.exp_id is not None:
            raise InputError("-f and --exp-id find a run, so they cannot be given beside RUN")
        return
    folder = args.folder or Path(_ZOO_FOLDER if Path(_ZOO_FOLDER).is_dir() else "logs")
    args.run = find_run(folder, (args.algo or "ppo").lower(), args.env or "CartPole-v1", args.exp_id or 0)
    args.algo = None  # it named the folder, which may be `her`
    if args.env and ":" not in args.env:
        args.env = None


def _rendering(args: argparse.Namespace) -> dict[str, str]:
    """The env's arguments."""
    from sb3_ext.errors import notice

    if for_video := video_rendering(args):
        return for_video
    if not has_screen() and not args.no_render:
        notice("there is no screen, so nothing is shown; --video FILE records instead")
    return {"render_mode": "human"} if has_screen() and not args.no_render else {}


class _EpisodeLog:
    """Prints each episode as it ends and a summary when closed, which Ctrl-C does too."""

    def __init__(self, names: list[str], args: argparse.Namespace) -> None:
        from stable_baselines3.common.monitor import ResultsWriter

        self._names, self._verbose = names, args.verbose
        self._returns: dict[str, list[float]] = defaultdict(list)
        slots = range(args.n_envs * len(names)) if args.reward_log else ()
        self._writers = [
            ResultsWriter(f"{args.reward_log}/{slot}", {"t_start": time.time(), "env_id": names[slot % len(names)]})
            for slot in slots
        ]

    def add(self, infos: list[dict[str, Any]]) -> None:
        for slot, episode in ((slot, info["episode"]) for slot, info in enumerate(infos) if "episode" in info):
            name = self._names[slot % len(self._names)]
            self._returns[name].append(float(episode["r"]))
            if self._writers:
                self._writers[slot].write_row({key: episode[key] for key in "rlt"})
            if self._verbose:
                print(f"{name}: return {episode['r']:.2f} in {episode['l']} steps")

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
        for name in self._names if self._verbose else ():
            if returns := self._returns[name]:
                mean, deviation = statistics.fmean(returns), statistics.pstdev(returns)
                print(f"{name}: mean return {mean:.2f} +/- {deviation:.2f} over {len(returns)} episodes")
            else:
                print(f"{name}: no episode ended")
