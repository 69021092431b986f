"""Tune DQN on four envs with `tune`, and score each winner on seeds that nothing was chosen on.

    python benchmarks/tuned.py [ENV ...] [--trials N] [--search-only] [--folder logs/tuned]

tuned.yml has the search. Each winner's entry is stored with its study's row.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from results import Results
from scoring import final_returns

import sb3_ext


class Goal(NamedTuple):
    published: float  # SB3's DQN
    target: float
    trials: int
    episodes: int  # in each evaluation of a trial
    seeds_per_trial: int = 1


GOALS = {
    "CartPole-v1": Goal(500, 500, trials=20, episodes=10, seeds_per_trial=2),
    "Acrobot-v1": Goal(-74, -72, trials=40, episodes=50),
    "MountainCar-v0": Goal(-107, -103, trials=40, episodes=50),
    "LunarLander-v3": Goal(195, 250, trials=60, episodes=20),
}
STUDY_SEED, TEST_SEEDS, STAGE, FINALISTS = 100, range(5), 10, 4
SEARCH = Path(__file__).with_suffix(".yml")


def study(folder: Path, env: str, trials: int, finalists: int) -> dict[str, Any]:
    goal, start = GOALS[env], time.process_time()
    settings = {"log_folder": folder, "num_threads": 1, "device": "cpu", "eval_episodes": goal.episodes, "verbose": 0}
    config = sb3_ext.load_config("dqn", env, SEARCH, seed=STUDY_SEED, n_eval_envs=goal.episodes, **settings)
    flags = {"seeds_per_trial": goal.seeds_per_trial, "n_evaluations": 3, "n_startup_trials": 8, "plots": False}
    result = sb3_ext.tune(config, n_trials=trials, finalists=finalists, **flags)
    best = [[each.trial.number, round(each.trial.value, 1), each.fresh_score] for each in result.finalists]
    row = {"cpu_seconds": round(time.process_time() - start), "best": best}
    return row | ({"winner": result.best_config.hyperparams} if finalists else {})


def score(winner: dict[str, Any], env: str, trials: int, seed: int) -> dict[str, Any]:
    return {"mean_return": final_returns("dqn", env, seed, entry=winner)[env]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("envs", nargs="*", default=list(GOALS), metavar="ENV")
    parser.add_argument("--trials", type=int, help="in place of each env's own number")
    parser.add_argument("--search-only", action="store_true", help="leave the finalists and the test seeds for later")
    parser.add_argument("--folder", type=Path, default=Path("logs/tuned"))
    args = parser.parse_args()
    studies, search = Results("tuned_studies"), partial(study, args.folder)
    for env in args.envs:
        trials = args.trials or GOALS[env].trials
        for so_far in range(STAGE, trials + 1, STAGE):  # in stages, so that a stop loses little of the time's record
            print(studies.measure(search, env=env, trials=so_far, finalists=0), flush=True)
        if args.search_only:
            continue
        test = partial(score, studies.measure(search, env=env, trials=trials, finalists=FINALISTS)["winner"])
        returns = [Results("tuned").measure(test, env=env, trials=trials, seed=s)["mean_return"] for s in TEST_SEEDS]
        minutes = sum(row["cpu_seconds"] for row in studies.rows(env=env)) / 60
        print(f"{env}: mean {fmean(returns):.1f} of {returns}; target {GOALS[env].target}; tuned for {minutes:.0f} min")


if __name__ == "__main__":
    main()
