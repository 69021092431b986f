"""The flags that describe a run, with the RL Zoo's names and defaults, and how a run's end is reported."""

import argparse
import shlex
import sys
from typing import TYPE_CHECKING, Any

from sb3_ext.cli._flag_kinds import ENV_MODULES, PAIRS, WHOLE
from sb3_ext.cli._reporting import exit_status
from sb3_ext.errors import WorkerError, lack_of_space

if TYPE_CHECKING:
    from sb3_ext.config import RunConfig
    from sb3_ext.runs.run import Run


def switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "yes", "1")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to train").add_argument
    add("--algo", default="ppo", help="an algorithm's name or import path (default: ppo)")
    add("--env", default="CartPole-v1", help="an env id, or the name of an entry with tasks (default: CartPole-v1)")
    add("-conf", "--conf-file", metavar="FILE", help="YAML, a .py file or a module (default: the shipped file)")
    add("-n", "--n-timesteps", default=-1, help="the budget in env steps (default: the entry's)", **WHOLE)
    add("-params", "--hyperparams", help="override hyperparameters; keys may be dotted", **PAIRS)
    add("--env-kwargs", help="arguments of the env, in place of the entry's", **PAIRS)
    add("--gym-packages", **ENV_MODULES)
    add("--seed", default=-1, help="default: drawn, and recorded", **WHOLE)
    add("-i", "--trained-agent", default="", metavar="MODEL", help="start a new run from this model's weights")
    add("--trust", action="store_true", help="let the model of -i name classes outside the known libraries")
    add("--truncate-last-trajectory", type=switch, default=True, metavar="BOOL", help="for a HER buffer loaded by -i")
    add("--preload-replay", default="", metavar="FILE", help="start with the transitions of this HDF5 replay file")

    add = parser.add_argument_group("evaluation").add_argument
    add("--eval-freq", default=25_000, help="env steps between evaluations; 0 for none (default: 25000)", **WHOLE)
    add("--eval-episodes", default=5, help="episodes in each, for each task (default: 5)", **WHOLE)
    add("--n-eval-envs", default=1, help="envs that share those episodes (default: 1)", **WHOLE)
    add("--eval-env-kwargs", help="arguments of the evaluation env (default: the training env's)", **PAIRS)

    add = parser.add_argument_group("output").add_argument
    add("-f", "--log-folder", default="logs", metavar="DIR", help="where run folders go (default: logs)")
    add("-uuid", "--uuid", action="store_true", help="end the run folder's name with a random id")
    add("-tb", "--tensorboard-log", default="", metavar="DIR", help="also log for TensorBoard")
    add("--log-interval", default=-1, help="episodes or iterations between log rows; -2 for none", **WHOLE)
    add("--verbose", default=1, help="0: quiet; 1: a bar or an occasional table (default); 2: every table", **WHOLE)
    add("-P", "--progress", action="store_true", help="show the progress bar even off a terminal")
    add("--save-freq", default=-1, help="also keep a model and write a checkpoint every N env steps", **WHOLE)
    add("--save-replay-buffer", action="store_true", help="write replay_buffer.pkl at the end")
    add("--dump-replay", action="store_true", help="write the transitions to replay.h5 at the end")
    add("--batch-sheet", action="store_true", help="draw a sampled batch as batch.png at the end")
    add("--checkpoint-seconds", type=float, default=60, metavar="S", help="time between checkpoints (default: 60)")
    add("--keep-checkpoints", default=3, help="how many to keep (default: 3)", **WHOLE)
    add("--no-checkpoints", dest="checkpoints", action="store_false", help="the run then cannot be resumed")

    add = parser.add_argument_group("hardware").add_argument
    add("--device", default="auto", help="a torch device (default: auto)")
    add("--num-threads", default=-1, help="torch's threads (default: its own choice)", **WHOLE)
    kinds = "subproc gives each env a process; ale is ale-py's own vector env, for Atari"
    add("--vec-env", choices=["dummy", "subproc", "ale"], default="dummy", help=kinds)


def config_from_arguments(args: argparse.Namespace, for_study: bool = True) -> "RunConfig":
    from sb3_ext.config import RunSettings, load_config
    from sb3_ext.config.env_ids import UnknownEnvError
    from sb3_ext.config.overrides import parse_assignments
    from sb3_ext.processes.ranks import refuse_ranks

    if for_study:
        refuse_ranks("a study")
    overrides = parse_assignments(args.hyperparams or ())
    if args.env_kwargs:
        overrides["env_kwargs"] = parse_assignments(args.env_kwargs)
    if args.n_timesteps >= 0:
        overrides["n_timesteps"] = args.n_timesteps
    settings = {name: getattr(args, name) for name in RunSettings.model_fields}
    settings["eval_env_kwargs"] = parse_assignments(args.eval_env_kwargs) if args.eval_env_kwargs else None
    try:
        return load_config(args.algo, args.env, args.conf_file, overrides, **settings)
    except UnknownEnvError:
        if missing := _agents_missing_modules(args):
            advice = f"{args.trained_agent} needs its own modules: give --gym-packages {shlex.join(missing)}"
            raise UnknownEnvError(f"unknown env {args.env!r}. {advice}") from None
        raise


def _agents_missing_modules(args: argparse.Namespace) -> list[str]:
    """Those that the agent of `-i` got its env from, and that this command does not name."""
    from sb3_ext.loading.files import locate, read_run
    from sb3_ext.loading.trust import env_modules

    modules = env_modules(read_run(locate(args.trained_agent))) if args.trained_agent else []
    return [module for module in modules if module not in args.gym_packages]


def train_and_report(run: "Run", **train_arguments: Any) -> int:
    """Train, say how it ended, and return the exit status."""
    from sb3_ext.config.recipe import InstructionConfig
    from sb3_ext.processes.ranks import is_first_rank, n_ranks

    if not is_first_rank():
        run.train()
        return 0
    config = run.config
    if config.settings.verbose > 0:
        steps = f"{run.budget:,} steps" + f" over {n_ranks()} ranks" * (n_ranks() > 1)
        print(f"{config.algo} on {config.env}: {steps}, seed {config.settings.seed}, in {run.folder.path}", flush=True)
        if isinstance(language := config.recipe.language, InstructionConfig) and language.plan:
            print(f"The plan:\n{language.plan}", flush=True)
    try:
        result = run.train(**train_arguments)
    except KeyboardInterrupt as interruption:
        print(f"Interrupted at step {run.model.num_timesteps:,}.{_resume_hint(run)}", file=sys.stderr)
        return exit_status(interruption)
    except WorkerError as error:
        raise WorkerError(f"{str(error).rstrip()}\n{_resume_hint(run).lstrip()}".rstrip()) from error
    except Exception as error:
        if (full := lack_of_space(error)) is None:
            raise
        whole = " The last checkpoint is whole." if any(run.folder.checkpoints.glob("*.ckpt")) else ""
        cause = f"no space left to write in {run.folder.path} ({full.strerror})"
        print(f"error: {cause}.{whole}{_resume_hint(run)}", file=sys.stderr)
        return 1
    if result.final is not None:
        print(f"Final evaluation, after {result.timesteps:,} steps:\n{result.final.table(config.env)}")
    print(f"Saved {run.folder.final_model}")
    if (plot := run.folder.path / "progress.png").exists():
        print(f"Learning curves: {plot}")
    return 0


def _resume_hint(run: "Run") -> str:
    from sb3_ext.processes.ranks import n_ranks
    from sb3_ext.runs.resuming import needs_trust, resume_command

    if not run.config.settings.checkpoints:
        return ""
    return f" Continue with: {resume_command(run.folder, n_ranks())}{' --trust' * needs_trust(run.folder)}"
