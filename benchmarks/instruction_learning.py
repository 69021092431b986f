"""Does a sentence solve tasks that RL alone cannot? The shipped entries, each beside its controls.

A run ends at its budget, or once its last 100 training episodes are good enough. Its policy is then scored once, on
episodes from other seeds. Several copies of this script can run side by side, and share the work.

    python benchmarks/instruction_learning.py [--arms ARM ...] [--envs ID ...] [--seeds N ...] [--table]
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from results import Results
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

import sb3_ext
from sb3_ext.envs.observations import before_resets, set_rows
from sb3_ext.envs.vector import EnvPoolVecEnv, Infos, Transition, make_pool
from sb3_ext.language.minigrid_events import MiniGridView
from sb3_ext.runs.evaluation import evaluate

RESULTS = Results("instruction_learning")
UNLOCK, BLOCKED, CORRIDOR, MAZE, LONG_CORRIDOR = LEVELS = [
    f"MiniGrid-{name}-v0"
    for name in ("UnlockPickup", "BlockedUnlockPickup", "KeyCorridorS3R3", "ObstructedMaze-2Dlh", "KeyCorridorS4R3")
]
PUT_NEXT, MONTEZUMA = "BabyAI-PutNextLocal-v0", "sb3_ext/MontezumaTask-v0"
BUDGETS = dict.fromkeys(LEVELS, 1_000_000) | {LONG_CORRIDOR: 3_000_000, PUT_NEXT: 5_000_000, MONTEZUMA: 2_000_000}
CHECK_EVERY, EPISODES = 25_600, 200

WRONG = "go to the door, then go to the key, then go to the door, then go to the key"  # possible, and beside the point
HELD_OUT = ("red box", "green key", "blue ball")
COUNT_BONUS = 0.003  # the best of five settings on UnlockPickup and KeyCorridorS3R3, with seed 100


class Job(NamedTuple):
    arm: str
    env: str
    seed: int


def jobs() -> Iterator[Job]:
    for env in [*LEVELS, PUT_NEXT, MONTEZUMA]:
        n_seeds = {LONG_CORRIDOR: 5, PUT_NEXT: 3, MONTEZUMA: 3}.get(env, 10)
        yield from (Job("instruction", env, seed) for seed in range(n_seeds))
    for seed in range(3):
        yield from (Job("dqn", env, seed) for env in (UNLOCK, BLOCKED))
        yield Job("unpaid", PUT_NEXT, seed)
        yield from (Job(arm, env, seed) for env in LEVELS for arm in ("none", "wrong", "unpaid", "count", "potential"))
    yield Job("none", MONTEZUMA, 0)


class ChosenMissions(EnvPoolVecEnv):
    """Draws episodes until their missions name a held-out object, or until they do not."""

    def __init__(self, pool: Any, held_out: bool) -> None:
        super().__init__(pool)
        self._held_out = held_out

    def _reset_all(self, seeds: list[int | None], options: dict[str, Any]) -> tuple[Any, Infos]:
        observations, infos = super()._reset_all(seeds, options)
        self._redraw(observations, np.arange(self.num_envs))
        return observations, infos

    def _step(self, actions: np.ndarray) -> Transition:
        step = observations, _, terminated, truncated, _ = super()._step(actions)
        self._redraw(observations, np.flatnonzero(terminated | truncated))
        return step

    def _redraw(self, observations: Any, slots: Any) -> None:
        while slots := [slot for slot in slots if self._is_held_out(observations["mission"][slot]) != self._held_out]:
            set_rows(observations, slots, self.vector_env.reset(np.array(slots))[0])

    @staticmethod
    def _is_held_out(mission: np.ndarray) -> bool:
        return any(name.encode() in mission.tobytes() for name in HELD_OUT)


class PlainView(VecEnvWrapper):
    """The same one-hot view with no plan. A step earns `bonus / sqrt(n)` for the n-th sight of its view."""

    def __init__(self, venv: VecEnv, bonus: float) -> None:
        self._view = MiniGridView(venv.observation_space, venv.num_envs, n_blocks=0, shows_prohibitions=False)
        super().__init__(venv, self._view.space)
        self._bonus, self._counts, self._slots = bonus, Counter[int](), np.arange(venv.num_envs)

    def reset(self) -> VecEnvObs:
        return self._view(self.venv.reset(), self._slots)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        ended = np.flatnonzero(dones).tolist()
        arrivals = self._view(before_resets(observations, ended, infos), self._slots)
        for slot, arrival in enumerate(arrivals if self._bonus else ()):
            self._counts[view := hash(arrival.tobytes())] += 1
            rewards[slot] += self._bonus / self._counts[view] ** 0.5
        for slot in ended:
            infos[slot]["terminal_observation"] = arrivals[slot].copy()
        return self._view(observations, self._slots) if ended else arrivals, rewards, dones, infos


class UntilSolved(BaseCallback):
    """Notes the share of successes in training, and stops when it reaches `enough`."""

    def __init__(self, enough: float) -> None:
        super().__init__()
        self.enough, self.curve = enough, list[float]()

    def _on_step(self) -> bool:
        if self.num_timesteps % CHECK_EVERY:
            return True
        self.curve.append(sum(episode["r"] > 0 for episode in self.model.ep_info_buffer or ()) / 100)
        return self.curve[-1] < self.enough


def make_env(job: Job, config: Any, training: bool) -> VecEnv:
    n_envs = config.training.n_envs if training else 20
    if job.env == MONTEZUMA:
        venv = sb3_ext.make_vec_env(job.env, n_envs, env_kwargs=config.recipe.env_kwargs)
    else:
        pool = make_pool(job.env, n_envs, {"num_threads": 1})
        venv = ChosenMissions(pool, held_out=not training) if job.env == PUT_NEXT else sb3_ext.as_vec_env(pool)
    if job.arm in ("none", "count"):
        bonus = COUNT_BONUS * (job.arm == "count" and training)
        return venv if job.env == MONTEZUMA else PlainView(venv, bonus)
    changes = {"wrong": {"instruction": WRONG}, "unpaid": {"coef": 0}, "potential": {"payment": "potential"}}
    settings = config.hyperparams["language"] | changes.get(job.arm, {})
    return sb3_ext.InstructionReward(venv, gamma=config.recipe.gamma, enabled=training, **settings)


def run(job: Job) -> dict[str, Any]:
    config, started = sb3_ext.load_config("dqn" if job.arm == "dqn" else "ppo", job.env), time.process_time()
    venv, fresh = (make_env(job, config, training) for training in (True, False))
    model = config.algorithm("MlpPolicy", venv, seed=job.seed, device="cpu", engine="fused", **config.options)
    watcher = UntilSolved(0.65 if job.env == MONTEZUMA else 0.97)
    model.learn(BUDGETS[job.env] // venv.num_envs * venv.num_envs, watcher)
    seconds = time.process_time() - started
    returns = evaluate(model, fresh, episodes=EPISODES, deterministic=False, seed=10**6 + 1000 * job.seed).returns
    venv.close(), fresh.close()
    return {
        "success": sum(total > 0 for total in returns) / EPISODES,
        "steps": model.num_timesteps,
        "cpu_seconds": round(seconds),
        "curve": watcher.curve,
    }


def print_table() -> None:
    for env, arm in dict.fromkeys((job.env, job.arm) for job in sorted(jobs(), key=lambda job: job.env)):
        if own := sorted(RESULTS.rows(env=env, arm=arm), key=lambda row: row["seed"]):
            successes = ", ".join(f"{100 * row['success']:g}" for row in own)
            print(f"{env:32} {arm:12} {successes} | thousands of steps: {[row['steps'] // 1000 for row in own]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="+")
    parser.add_argument("--envs", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--table", action="store_true", help="only print what has been measured")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for job in [] if args.table else jobs():
        if any(
            chosen and own not in chosen for own, chosen in zip(job, (args.arms, args.envs, args.seeds), strict=True)
        ):
            continue
        try:
            with FileLock(Path(gettempdir(), "-".join(map(str, job)).replace("/", "-") + ".lock"), timeout=0):
                RESULTS.measure(lambda **key: run(Job(**key)), **job._asdict())
        except Timeout:  # another copy has it
            continue
    print_table()


if __name__ == "__main__":
    main()
