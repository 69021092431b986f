"""The flags that `evaluate`, `enjoy` and `export` share: which agent, and on which env."""

import argparse
import os
import sys
from typing import TYPE_CHECKING, Any

from sb3_ext.cli._flag_kinds import ENV_MODULES, PAIRS, number
from sb3_ext.errors import InputError

if TYPE_CHECKING:
    from sb3_ext.loading.agent import StoredAgent
    from sb3_ext.runs.playback import Playback

SOURCE_HELP = "a run folder (ours or the RL Zoo's), a model's .zip, or hf://owner/name"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model")
    which = group.add_mutually_exclusive_group()
    which.add_argument("--best", "--load-best", action="store_true", help="the run's best model, not its final one")
    which.add_argument(
        "--checkpoint", "--load-checkpoint", type=number(int, 0), metavar="STEPS", help="the model of that many steps"
    )
    which.add_argument(
        "--last-checkpoint",
        "--load-last-checkpoint",
        dest="checkpoint",
        action="store_const",
        const="last",
        help="the newest of those",
    )
    group.add_argument("--algo", help="the algorithm, where the inferred one is not wanted")
    group.add_argument(
        "--trust", action="store_true", help="allow classes from outside the known libraries, which runs their code"
    )


def add_play_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how it plays")
    group.add_argument("--env", help="the env's id (default: the run's)")
    group.add_argument("--env-kwargs", default=[], help="laid over the run's", **PAIRS)
    group.add_argument("--gym-packages", **ENV_MODULES)
    group.add_argument("--max-episode-steps", type=number(int, 1), metavar="N", help="cut episodes at this length")
    group.add_argument("--n-envs", type=number(int, 1), default=1, metavar="N", help="copies of the env (default: 1)")
    group.add_argument("--seed", type=number(int, 0, 2**32 - 1), default=0, help="(default: 0)")
    group.add_argument(
        "--epsilon",
        type=number(float, 0, 1),
        help="the chance of a random action in place of the greedy one (default: the entry's evaluation.epsilon)",
    )
    mode = group.add_mutually_exclusive_group()
    mode.add_argument(
        "--deterministic", action="store_true", default=None, help="the default, except on Atari and MiniGrid"
    )
    mode.add_argument("--stochastic", dest="deterministic", action="store_false", help="sample from the policy")
    group.add_argument("--device", default="auto", help="a torch device (default: auto)")
    group.add_argument("--num-threads", type=int, default=-1, metavar="N", help="torch's threads, if above 0")


def stored_agent(args: argparse.Namespace, to_play: bool) -> "StoredAgent":
    from sb3_ext.loading.agent import open_agent
    from sb3_ext.storage.model_zip import SCHEDULED_KEYS

    unused = dict.fromkeys(SCHEDULED_KEYS if to_play else ())  # so a missing one is not worth a notice
    return open_agent(args.run, args.best, args.checkpoint, args.algo, args.trust, unused)


def playback(args: argparse.Namespace, **env_kwargs: Any) -> "Playback":
    import torch

    from sb3_ext.config.overrides import parse_assignments
    from sb3_ext.runs.playback import Playback
    from sb3_ext.storage.imports import import_modules

    try:
        args.device == "auto" or torch.device(args.device)
    except RuntimeError as error:
        raise InputError(f"--device: unknown device {args.device!r}") from error
    if args.num_threads > 0:
        torch.set_num_threads(args.num_threads)
    import_modules(args.gym_packages)
    if args.max_episode_steps:
        env_kwargs["max_episode_steps"] = args.max_episode_steps
    env_kwargs |= parse_assignments(args.env_kwargs)
    return Playback.of(stored_agent(args, to_play=True), args.env, args.n_envs, env_kwargs, args.device)


def has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def video_rendering(args: argparse.Namespace) -> dict[str, str]:
    """The env's arguments for `--video`, if it is given."""
    from sb3_ext.runs.playback import SUFFIXES

    if not args.video:
        if args.fps:
            raise InputError("--fps needs --video")
        return {}
    if args.video.suffix.lower() not in SUFFIXES:
        raise InputError(f"--video {args.video}: the name must end in {' or '.join(SUFFIXES)}")
    if not has_screen():
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    return {"render_mode": "rgb_array"}
