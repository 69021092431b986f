"""DDPG, TD3 and SAC on Pendulum-v1 with the shipped hyperparameters. The goal is a median return of -200.

python benchmarks/pendulum.py [--algos td3 sac] [--seeds 1 2 3]
"""

import argparse
from statistics import median
from typing import Any

import torch
from results import Results

from sb3_ext.config import load_config
from sb3_ext.config.environments import build_env
from sb3_ext.config.hyperparameters import constructor_arguments
from sb3_ext.runs.evaluation import evaluate

GOAL = -200
EPISODES = 100
EVALUATION_SEED = 10_000  # the same starting states for every run, and not those of any training seed


def train_and_score(algo: str, seed: int) -> dict[str, Any]:
    config = load_config(algo, "Pendulum-v1")
    env = build_env(config.recipe, seed=seed, training=True)
    model = config.algorithm(env=env, seed=seed, device="cpu", **constructor_arguments(config, env))
    model.learn(config.n_timesteps)
    score = evaluate(model, build_env(config.recipe, n_envs=10), episodes=EPISODES, seed=EVALUATION_SEED)
    return {"steps": model.num_timesteps, "mean_return": round(score.mean_return, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algos", nargs="+", default=["ddpg", "td3", "sac"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results, medians = Results("pendulum"), []
    for algo in arguments.algos:
        returns = [results.measure(train_and_score, algo=algo, seed=seed)["mean_return"] for seed in arguments.seeds]
        medians.append(median(returns))
        print(f"{algo:5} median {medians[-1]:7.1f}  by seed {returns}", flush=True)
    return int(min(medians) < GOAL)


if __name__ == "__main__":
    raise SystemExit(main())
