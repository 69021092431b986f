"""What default checkpointing costs, as a share of training time.

    python -m benchmarks.checkpoint_cost [--repeats 3]

Each run is trained with and without checkpoints, in turn. The two follow the same trajectory, so they differ only by
the saves and by the episode log. Both are also timed directly, which is far less noisy than that difference.
"""

import argparse
import tempfile
from statistics import median
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import gymnasium

from benchmarks.results import Results
from sb3_ext.callbacks.checkpoints import Checkpointer
from sb3_ext.config import load_config
from sb3_ext.envs.resumable import make_resumable
from sb3_ext.runs.run import Run

# Shipped entries, with the budget cut where the whole one would take minutes.
RUNS = {
    "dqn": ("CartPole-v1", {}),
    "multihead_dqn": ("classic-control", {"n_timesteps": 20_000}),
    "ppo": ("Acrobot-v1", {"n_timesteps": 40_000}),
    "sac": ("Pendulum-v1", {"n_timesteps": 1600}),
}


def train(algo: str, checkpoints: bool, repeat: int, **overrides: Any) -> dict[str, Any]:
    env, shorter = RUNS[algo]
    saves, save = list[float](), Checkpointer._save

    def timed_save(*args: Any, **kwargs: Any) -> None:
        start = perf_counter()
        save(*args, **kwargs)
        saves.append(perf_counter() - start)

    with tempfile.TemporaryDirectory() as logs, patch.object(Checkpointer, "_save", timed_save):
        settings = {"seed": repeat, "verbose": 0, "num_threads": 1, "log_folder": logs, "checkpoints": checkpoints}
        run = Run(load_config(algo, env, None, shorter | overrides, **settings))
        start = perf_counter()
        run.train()
        return {"seconds": round(perf_counter() - start, 3), "saves": len(saves), "saving": round(sum(saves), 4)}


def episode_log() -> dict[str, float]:
    """On CartPole, whose steps are the quickest, in alternating blocks."""
    pair = gymnasium.make("CartPole-v1"), make_resumable(gymnasium.make("CartPole-v1"))

    def seconds_per_step(env: gymnasium.Env) -> float:
        env.reset(seed=0)
        start = process_time()
        for step in range(500):
            if env.step(step % 2)[2]:
                env.reset()
        return (process_time() - start) / 500

    return {
        "microseconds": round(
            1e6 * median(seconds_per_step(pair[1]) - seconds_per_step(pair[0]) for _ in range(200)), 2
        )
    }


def report(repeats: int) -> None:
    results = Results("checkpoint_cost")
    print(f"The episode log adds {Results('episode_log').measure(episode_log)['microseconds']} us to a step")
    print("algorithm      without      with  difference  in saves")
    for algo in RUNS:
        train(algo, True, 0, n_timesteps=1200)  # imports and compiles
        pairs = [
            {flag: results.measure(train, algo=algo, checkpoints=flag, repeat=repeat) for flag in order}
            for repeat in range(repeats)
            for order in [(False, True) if repeat % 2 else (True, False)]
        ]
        without, with_ = (median(pair[flag]["seconds"] for pair in pairs) for flag in (False, True))
        difference = median(pair[True]["seconds"] / pair[False]["seconds"] - 1 for pair in pairs)
        in_saves = median(pair[True]["saving"] / pair[True]["seconds"] for pair in pairs)
        print(f"{algo:13} {without:7.1f}s {with_:8.1f}s {difference:+11.1%} {in_saves:9.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    report(parser.parse_args().repeats)
