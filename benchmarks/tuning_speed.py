"""What a trial costs beyond its training, and how much sooner two workers finish a fixed set of trials than one.

python benchmarks/tuning_speed.py [--trials 8] [--steps 30000]

It needs an idle machine, and takes about a minute and a half. Nothing is stored.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import optuna

from sb3_ext.config import load_config
from sb3_ext.config.documents import dump_yaml
from sb3_ext.config.environments import build_env
from sb3_ext.config.hyperparameters import constructor_arguments
from sb3_ext.tuning import tune

ENV = "Acrobot-v1"
OVERHEAD_TRIALS = 20


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def overhead(folder: Path) -> None:
    """Trials of DQN's whole default space that train for 8 steps: all else that they do counts as overhead."""
    config = load_config("dqn", "CartPole-v1", None, {"n_timesteps": 8}, seed=0, verbose=0, log_folder=folder)
    config = config.with_settings(eval_episodes=1, num_threads=1)
    trials = tune(config, n_trials=OVERHEAD_TRIALS + 2, pruner="none", finalists=0, plots=False).trials
    starts = [trial.datetime_start.timestamp() for trial in trials[1:]]
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    print(f"overhead, from one trial's start to the next: median {median(gaps):.2f} s, most {max(gaps):.2f} s")


def speed_up(folder: Path, n_trials: int, steps: int) -> None:
    """Only the learning rate is searched, so every trial costs the same. The random sampler draws the same ones."""
    search = {"learning_rate": {"low": 1e-4, "high": 1e-3, "log": True}}
    (conf := folder / "entry.yml").write_text(dump_yaml({ENV: {"n_timesteps": steps, "search": search}}))
    config = load_config("dqn", ENV, conf, {"n_timesteps": 200})
    env = build_env(config.recipe, training=True)
    config.algorithm(env=env, **constructor_arguments(config, env)).learn(200)  # compile before anything is timed

    def studies(names: list[str], trials: int, workers: int) -> None:
        flags = f"--algo dqn --env {ENV} --n-trials {trials} --workers {workers} --seed 0 --num-threads 1 --verbose 0"
        flags += " --sampler random --pruner none --finalists 0 --no-optim-plots --eval-episodes 1"
        command = [sys.executable, "-m", "sb3_ext", "tune", *flags.split(), "-conf", str(conf), "-f", str(folder)]
        running = [subprocess.Popen([*command, "--study-name", name], stdout=subprocess.DEVNULL) for name in names]
        if any([process.wait() for process in running]):  # noqa: C419
            sys.exit("a study failed")

    one = seconds(lambda: studies(["one"], n_trials, 1))
    two = seconds(lambda: studies(["two"], n_trials, 2))
    apart = seconds(lambda: studies(["left", "right"], n_trials // 2, 1))
    print(f"{n_trials} trials of {steps:,} steps, whole commands:")
    print(f"  one worker               {one:6.1f} s")
    print(f"  two workers              {two:6.1f} s  {one / two:.2f} times as fast")
    print(f"  two independent halves   {apart:6.1f} s  {one / apart:.2f} times as fast")
    ratio = steady_rate(folder, "two", 2) / steady_rate(folder, "one", 1)
    print(f"  two workers, without the start-up and each worker's first trial: {ratio:.2f} times as fast")


def steady_rate(folder: Path, name: str, workers: int) -> float:
    """Trials a second, from the end of each worker's first trial to the end of its last."""
    study = optuna.load_study(study_name=name, storage=f"sqlite:///{folder}/studies/{name}/study.db")
    ends = sorted(trial.datetime_complete.timestamp() for trial in study.trials)
    return (len(ends) - workers) / (fmean(ends[-workers:]) - fmean(ends[:workers]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30_000)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        overhead(Path(folder))
        speed_up(Path(folder), args.trials, args.steps)


if __name__ == "__main__":
    main()
