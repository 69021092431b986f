"""The time that InstructionReward adds to a step of EnvPool's MiniGrid. Run it on an idle machine.

    taskset -c 0 python benchmarks/instruction_overhead.py

Both envs play the same random actions from the same seed, in alternating blocks, on one EnvPool thread. The wrapper's
share includes making the policy's one-hot view.
"""

import argparse
import time

import numpy as np
from results import Results
from stable_baselines3.common.vec_env import VecEnv

import sb3_ext

BLOCKS, BLOCK_STEPS = 200, 4_096


def seconds(venv: VecEnv, actions: np.ndarray) -> float:
    started = time.process_time()
    for row in actions:
        venv.step(row)
    return time.process_time() - started


def measure(env: str, n_envs: int) -> dict[str, object]:
    plain, inner = (
        sb3_ext.make_vec_env(env, n_envs, seed=0, env_kwargs={"num_threads": 1}, backend="envpool") for _ in range(2)
    )
    pair = plain, sb3_ext.InstructionReward(inner, **sb3_ext.load_config("ppo", env).hyperparams["language"])
    for venv in pair:
        venv.reset()
    blocks = np.random.default_rng(0).integers(7, size=(BLOCKS, BLOCK_STEPS // n_envs, n_envs))
    without, wrapped = np.transpose([[seconds(venv, actions) for venv in pair] for actions in blocks])
    quartiles = np.percentile(wrapped / without - 1, [25, 50, 75]).round(3).tolist()
    return {"step_us": round(float(np.median(without)) / BLOCK_STEPS * 1e6, 1), "adds": quartiles}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    levels = ["MiniGrid-UnlockPickup-v0", "MiniGrid-KeyCorridorS4R3-v0", "BabyAI-PutNextLocal-v0"]
    for env in levels:
        print(Results("instruction_overhead").measure(measure, env=env, n_envs=32))
