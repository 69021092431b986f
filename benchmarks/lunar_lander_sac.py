"""The shipped SAC entry on LunarLanderContinuous-v3, against the 260 that RL Baselines3 Zoo publishes for its own.

python benchmarks/lunar_lander_sac.py [--seeds 4 5 6] [--set '{"n_steps": 3}']

CPU-seconds cover a whole run and its final evaluation on 100 episodes. The zoo's entry is timed in SB3 over a few
hundred steps, and its total is extrapolated from those. Runs with `--set`, which tune the entry, are kept apart.
"""

import argparse
import json
from statistics import mean
from time import process_time
from typing import Any

import stable_baselines3 as sb3
import torch
from results import Results
from scoring import final_returns

ENV, GOAL = "LunarLanderContinuous-v3", 260
ZOO_STEPS, ZOO_WARM_UP, TIMED_STEPS = 500_000, 10_000, 300
ZOO_ENTRY = {"batch_size": 256, "learning_rate": 7.3e-4, "tau": 0.01, "policy_kwargs": {"net_arch": [400, 300]}}


def train_and_score(seed: int, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    start = process_time()
    mean_return = final_returns("sac", ENV, seed, overrides=overrides)[ENV]
    return {"mean_return": mean_return, "cpu_seconds": round(process_time() - start)}


def time_the_zoos_entry(library: str) -> dict[str, Any]:
    model = sb3.SAC("MlpPolicy", ENV, learning_starts=500, seed=0, device="cpu", **ZOO_ENTRY).learn(510)
    start = process_time()
    model.learn(TIMED_STEPS, reset_num_timesteps=False)
    rate = TIMED_STEPS / (process_time() - start)
    return {"steps_per_cpu_second": round(rate, 1), "extrapolated_cpu_seconds": round((ZOO_STEPS - ZOO_WARM_UP) / rate)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[4, 5, 6])
    parser.add_argument("--set", type=json.loads, help="keys that replace the entry's, as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = Results("lunar_lander_sac_tuning" if arguments.set else "lunar_lander_sac")
    changes, returns = {"overrides": arguments.set} if arguments.set else {}, []
    for seed in arguments.seeds:
        print(row := results.measure(train_and_score, seed=seed, **changes), flush=True)
        returns.append(row["mean_return"])
    if not arguments.set:
        print(results.measure(time_the_zoos_entry, library="sb3"))
    print(f"mean {mean(returns):.1f}")
    return int(mean(returns) < GOAL)


if __name__ == "__main__":
    raise SystemExit(main())
