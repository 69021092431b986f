"""Whether the engines learn alike: five seeds of DQN and PPO on CartPole and Acrobot, and of SAC and TD3 on Pendulum.

python benchmarks/engine_curves.py [--engines fused torch] [--algorithms SAC TD3]

A curve is the mean return of the training episodes that ended in each quarter of a run. The engines agree where
Welch's t-test over seeds finds no difference at 5%, after Bonferroni's correction for the number of comparisons.
"""

import argparse
from typing import Any

import numpy as np
import torch
from results import Results
from scipy.stats import ttest_ind
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

import sb3_ext

SEEDS, QUARTERS = range(5), 4
ACTOR_CRITIC = {
    **{"learning_rate": 5e-3, "batch_size": 128, "learning_starts": 800, "n_steps": 3, "gamma": 0.96, "tau": 0.2},
    "policy_kwargs": {"net_arch": [64, 64]},
}
SETTINGS = {
    "DQN": {
        **{"learning_rate": 2e-3, "batch_size": 64, "train_freq": 2, "n_steps": 5, "double": True, "loss": "mse"},
        **{"target_update": {"type": "polyak", "tau": 0.05}, "exploration_fraction": 0.3},
    },
    "PPO": {"learning_rate": 1e-3, "n_steps": 256, "batch_size": 128, "n_epochs": 8},
    "SAC": ACTOR_CRITIC | {"ent_coef": "auto_0.2"},
    "TD3": ACTOR_CRITIC | {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.2))},
}
STEPS = {"CartPole-v1": 20_480, "Acrobot-v1": 20_480, "Pendulum-v1": 9_600}
CASES = [(algorithm, env) for algorithm in ("DQN", "PPO") for env in ("CartPole-v1", "Acrobot-v1")]
CASES += [("SAC", "Pendulum-v1"), ("TD3", "Pendulum-v1")]


def curve(algorithm: str, env: str, engine: str, seed: int) -> dict[str, Any]:
    venv = make_vec_env(env, n_envs=4, seed=seed)
    settings = SETTINGS[algorithm] | {"engine": engine, "seed": seed, "device": "cpu"}
    getattr(sb3_ext, algorithm)("MlpPolicy", venv, **settings).learn(STEPS[env])
    returns = np.concatenate(venv.env_method("get_episode_rewards"))
    ends = np.concatenate([np.cumsum(lengths) for lengths in venv.env_method("get_episode_lengths")])
    quarters = (ends - 1) * venv.num_envs * QUARTERS // STEPS[env]
    return {"curve": [round(returns[quarters == quarter].mean(), 1) for quarter in range(QUARTERS)]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", nargs="+", default=["fused", "torch"])
    parser.add_argument("--algorithms", nargs="+", choices=SETTINGS, default=SETTINGS)
    arguments, results, least = parser.parse_args(), Results("engine_curves"), 1.0
    cases = [(algorithm, env) for algorithm, env in CASES if algorithm in arguments.algorithms]
    torch.set_num_threads(1)
    for algorithm, env in cases:
        curves = []
        for engine in arguments.engines:
            rows = [results.measure(curve, algorithm=algorithm, env=env, engine=engine, seed=seed) for seed in SEEDS]
            curves.append(np.array([row["curve"] for row in rows]))
            print(
                algorithm,
                env,
                engine,
                "mean",
                curves[-1].mean(0).round(),
                "sd",
                curves[-1].std(0, ddof=1).round(),
                flush=True,
            )
        if len(curves) == 2:
            p_values = np.nan_to_num(ttest_ind(*curves, equal_var=False).pvalue, nan=1)  # NaN: all ten are the same
            least = min(least, p_values.min())
            print("p", p_values.round(2), flush=True)
    return int(least < 0.05 / (len(cases) * QUARTERS))


if __name__ == "__main__":
    raise SystemExit(main())
