"""What a report and `progress.png` cost, and whether a longer run needs more memory.

    python -m benchmarks.report_cost

Times are CPU times, but for that of `progress.png`, which includes its waits for the disk. It leaves out
the import of Matplotlib, which a warm-up run has paid for.
"""

import json
import multiprocessing
import resource
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.results import Results
from sb3_ext.config import load_config
from sb3_ext.runs.progress_plot import ProgressPlot
from sb3_ext.runs.run import Run

# Shipped entries, at their whole budgets.
RUNS = {"dqn": "CartPole-v1", "multihead_dqn": "classic-control", "ppo": "CartPole-v1"}
# A buffer that the shortest run fills, and a policy that stays random: its many short episodes are the hard case.
SMALL_DQN = {
    "engine": "fused",
    "buffer_size": 10_000,
    "policy_kwargs.net_arch": [16],
    "gradient_steps": 1,
    "exploration_final_eps": 1.0,
}


def train(algo: str, seed: int, logs: Path, **overrides: Any) -> Path:
    config = load_config(algo, RUNS[algo], None, overrides, seed=seed, verbose=0, num_threads=1, log_folder=logs)
    return Run(config).train().folder.path


def plot_share(algo: str, seed: int, logs: Path) -> dict[str, float]:
    spent = list[float]()

    def timed(method: Any) -> Any:
        def call(*args: Any) -> None:
            start = perf_counter()
            method(*args)
            spent.append(perf_counter() - start)

        return call

    with patch.multiple(
        ProgressPlot, **{name: timed(vars(ProgressPlot)[name]) for name in ("__init__", "write", "close")}
    ):
        start = perf_counter()
        train(algo, seed, logs)
        return {"seconds": round(perf_counter() - start, 2), "in_plot": round(sum(spent), 4)}


def copy_runs(originals: list[Path], target: Path, n_envs: int) -> None:
    """100 runs in groups of five, each with the logs of a real one. The copies are spread over `n_envs` names."""
    for index in range(100):
        group, seed = divmod(index, 5)
        original = originals[group % n_envs % len(originals)]
        run = shutil.copytree(original, target / str(index), ignore=shutil.ignore_patterns("*.zip", "*.ckpt"))
        record = json.loads((run / "run.json").read_text())
        settings = (run / record["env"]).rename(run / (env := f"Env{group % n_envs}-v0"))
        (run / "run.json").write_text(json.dumps(record | {"env": env, "seed": seed}))
        with (settings / "config.yml").open("a") as file:
            file.write(f"variant: {group // n_envs}\n")


def command_seconds(*arguments: Any) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "sb3_ext", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report_time(originals: list[Path], envs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        copy_runs(originals, logs := Path(name, "logs"), envs)
        rows = sum(path.read_bytes().count(b"\n") for path in logs.glob("*/metrics.jsonl"))
        seconds = median(command_seconds("report", logs, "--out", Path(name, "out")) for _ in range(3))
    return {"metrics_rows": rows, "cpu_seconds": round(seconds, 1)}


def memory(steps: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_memory_of_this_process, steps).result()


def _memory_of_this_process(steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as logs:
        train("dqn", 0, Path(logs), n_timesteps=2000, **SMALL_DQN)  # imports and compiles
        tracemalloc.start()
        train("dqn", 0, Path(logs), n_timesteps=steps, **SMALL_DQN)
        allocated, resident = tracemalloc.get_traced_memory()[1], psutil.Process().memory_info().rss
    return {"peak_allocated_mb": round(allocated / 2**20, 2), "final_resident_mb": round(resident / 2**20)}


def main() -> None:
    results = Results("report_cost")
    with tempfile.TemporaryDirectory() as name:
        logs = Path(name)

        def original(algo: str) -> Path:
            return next(logs.glob(f"{algo}/*"), None) or train(algo, 0, logs)

        for algo in ("dqn", "ppo"):  # the shortest runs, of which a drawing is the largest share
            train(algo, 0, logs / "warm-up", n_timesteps=2100)
            for seed in range(3):
                print(results.measure(lambda algo, seed: plot_share(algo, seed, logs), algo=algo, seed=seed))
        for envs in (2, 20):
            print(results.measure(lambda envs: report_time([original(algo) for algo in RUNS], envs), envs=envs))
    for steps in (30_000, 300_000):
        print(results.measure(memory, steps=steps))
    print(results.measure(lambda help: {"cpu_seconds": round(command_seconds(help), 2)}, help="--help"))


if __name__ == "__main__":
    main()
