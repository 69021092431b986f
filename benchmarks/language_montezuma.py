"""Three arms on the 15 Montezuma tasks of LEARN: no shaping, the task's sentence, and one naming other directions.

    sb3-ext language train DATA/clips.jsonl --out MODEL
    python benchmarks/language_montezuma.py DATA/tasks.jsonl MODEL [--tune-only]

Stop it at any time: it continues where it was.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from language_arms import SEEDS, TUNING_SEEDS, best_setting, count_successes, gain
from results import Results

from sb3_ext.envs.montezuma import MontezumaTask, TaskSpec, find_task

STEPS = 50_000
TUNING_TASKS = (4, 6, 14)
TEST_TASKS = tuple(task for task in range(1, 16) if task not in TUNING_TASKS)
PPO = {"n_steps": 256, "batch_size": 128, "n_epochs": 4, "learning_rate": 7e-4, "ent_coef": 0.01}
# The same number of candidates for each arm. The wrong sentence takes the true one's choice.
SETTINGS: dict[str, dict[str, dict[str, float]]] = {
    "unshaped": {"base": {}, "rate 2e-3": {"learning_rate": 2e-3}, "entropy 0.03": {"ent_coef": 0.03}},
    "true": {"coef 0.1": {"coef": 0.1}, "coef 0.3": {"coef": 0.3}, "coef 1": {"coef": 1.0}},
}
# Tried on the tuning tasks after the result was known, so they take no part in the choice above.
REMEDIES: dict[str, dict[str, Any]] = {
    "history": {"coef": 0.3, "append_history": True},
    "fading": {"coef": {"type": "linear", "start": 0.3, "duration": STEPS // 4}},
}


def wrong_sentence(task: TaskSpec, wording: int) -> str:
    """Names the directions opposite to the way from the start to the goal."""
    right, up = task.goal.x - task.start.x, task.goal.y - task.start.y
    across = ["go to the {}", "walk {}", "move towards the {}"][wording].format("left" if right > 0 else "right")
    climb = ["climb {} the ladder", "go {} the ladder", "climb {}"][wording].format("down" if up > 0 else "up")
    return " and ".join(
        part for part, distance in [(across, right), (climb, up)] if abs(distance) > task.goal.tolerance
    )


def run(task_file: Path, model: Path, task: int, arm: str, setting: str, seed: int) -> dict[str, Any]:
    ppo, language = PPO, None
    if arm == "unshaped":
        ppo = PPO | SETTINGS[arm][setting]
    else:
        spec, wording = find_task(task_file, task), (SEEDS + TUNING_SEEDS).index(seed) % 3
        sentence = spec.descriptions[wording] if arm == "true" else wrong_sentence(spec, wording)
        language = {"model": model, "instruction": sentence} | (SETTINGS["true"] | REMEDIES)[setting]
    return count_successes(partial(MontezumaTask, task, task_file), 1, STEPS, seed, ppo, language)


def tune(train: Callable) -> dict[str, str]:
    results = Results("language_montezuma_tuning")
    for seed in TUNING_SEEDS:
        for task in TUNING_TASKS:
            for arm, settings in SETTINGS.items():
                for setting in settings:
                    print(results.measure(train, task=task, arm=arm, setting=setting, seed=seed), flush=True)
    return {arm: best_setting(results.rows(arm=arm), settings) for arm, settings in SETTINGS.items()}


def try_remedies(train: Callable) -> None:
    for setting, task in product(REMEDIES, TUNING_TASKS):
        key = {"task": task, "arm": "true", "setting": setting}
        rows = [Results("language_montezuma_tuning").measure(train, **key, seed=seed) for seed in TUNING_SEEDS]
        print(f"{setting}, task {task}: {[row['successes'] for row in rows]}", flush=True)


def compare(train: Callable, tasks: tuple[int, ...], chosen: dict[str, str]) -> None:
    results = Results("language_montezuma")
    arms = chosen | {"wrong": chosen["true"]}
    counts = {arm: np.zeros((len(tasks), len(SEEDS)), int) for arm in arms}
    print(f"\n| Task | {' | '.join(arms)} |\n|---|---|---|---|")
    for index, task in enumerate(tasks):
        for arm, setting in arms.items():
            rows = [results.measure(train, task=task, arm=arm, setting=setting, seed=s) for s in SEEDS]
            counts[arm][index] = [row["successes"] for row in rows]
        print(f"| {task} | {' | '.join(', '.join(map(str, counts[arm][index])) for arm in arms)} |", flush=True)
    for arm, baseline in [("true", "unshaped"), ("true", "wrong"), ("wrong", "unshaped")]:
        print(f"{arm} over {baseline}: {gain(counts[arm], counts[baseline])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task_file", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tune-only", action="store_true")
    args = parser.parse_args()
    train = partial(run, args.task_file, args.model)
    chosen = tune(train)
    print("chosen:", chosen)
    for tasks in () if args.tune_only else (TEST_TASKS, TUNING_TASKS):
        compare(train, tasks, chosen)
    try_remedies(train)
