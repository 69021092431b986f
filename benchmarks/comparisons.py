"""One multi-head agent against three single-task agents, and the target rules against each other.

    python benchmarks/comparisons.py [tasks] [rules]

No arm is tuned on its own. Those of a table share their settings, which were tried on seed 200.
"""

import argparse
from statistics import fmean
from typing import Any

from results import Results
from scoring import final_returns

SEEDS = range(5)
COMMON = {
    "learning_rate": "lin_2e-3",
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "train_freq": 1,
    "n_steps": 5,
    "double": True,
    "dueling": True,
}

TASKS, STEPS_PER_TASK = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"], 100_000
FOR_TASKS = COMMON | {
    "n_envs": 4,
    "gradient_steps": 2,
    "normalize": {"norm_obs": True, "norm_reward": False},
    "target_update": {"type": "polyak", "tau": 0.01},
    "exploration": "thompson",  # epsilon seldom finds MountainCar's goal
    "n_heads": 5,
    "prior_scale": 10,
}

# Each target is on average 100 updates old, so that the rules are compared and not their speeds.
RULES = {
    "hard": {"every": 200},
    "polyak": {"tau": 0.01},
    "bias_corrected": {"tau": 0.01},
    "t_soft": {"tau": 0.01},
    "averaged": {"k": 5, "every": 40},
    "none": {},
}
RULE_ENVS = ("CartPole-v1", "Acrobot-v1")
FOR_RULES = COMMON | {"n_timesteps": 50_000, "n_envs": 4, "gradient_steps": 2, "exploration_fraction": 0.2}


def tasks_arm(arm: str, seed: int) -> dict[str, Any]:
    """A task has the same steps, updates, batch share and depth of network in both arms."""
    if arm == "multi-head":
        totals = {key: COMMON[key] * len(TASKS) for key in ("batch_size", "buffer_size", "learning_starts")}
        entry = FOR_TASKS | totals | {"tasks": TASKS, "n_timesteps": STEPS_PER_TASK * len(TASKS)}
        entry["policy_kwargs"] = {"encoder_arch": [64], "net_arch": [64, 64]}
        return {"returns": final_returns("multihead_dqn", "three-tasks", seed, entry)}
    entry = FOR_TASKS | {"n_timesteps": STEPS_PER_TASK, "policy_kwargs": {"net_arch": [64, 64, 64]}}
    return {"returns": {env: final_returns("dqn", env, seed, entry)[env] for env in TASKS}}


def rule_arm(rule: str, env: str, seed: int) -> dict[str, Any]:
    entry = FOR_RULES | {"target_update": {"type": rule, **RULES[rule]}}
    return {"mean_return": final_returns("dqn", env, seed, entry, eval_envs=50)[env]}


def cell(returns: list[float]) -> str:
    return f"**{fmean(returns):.0f}** ({', '.join(f'{value:.0f}' for value in returns)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["tasks", "rules"])
    parts = parser.parse_args().parts
    for arm in ("multi-head", "single-task") if "tasks" in parts else ():
        rows = [Results("tasks").measure(tasks_arm, arm=arm, seed=seed)["returns"] for seed in SEEDS]
        print(f"| {arm} | {' | '.join(cell([row[env] for row in rows]) for env in TASKS)} |", flush=True)
    for rule in RULES if "rules" in parts else ():
        rows = [[Results("rules").measure(rule_arm, rule=rule, env=env, seed=s) for s in SEEDS] for env in RULE_ENVS]
        print(f"| `{rule}` | {' | '.join(cell([row['mean_return'] for row in own]) for own in rows)} |", flush=True)


if __name__ == "__main__":
    main()
