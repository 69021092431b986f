"""The time that LanguageReward adds to a Montezuma step. Run it on an idle machine.

    python benchmarks/language_overhead.py [--model MODEL]

Both envs play the same actions from the same seed, in alternating blocks. Without --model the weights are untrained,
which costs the same.
"""

import argparse
import time

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext import LanguageReward
from sb3_ext.language.learned.models import ModelCard, TrainedModel
from sb3_ext.language.learned.trajectories import ATARI_ACTIONS

INSTRUCTION = "climb down the ladder"
BLOCKS, BLOCK_STEPS = 30, 200


def seconds(venv: VecEnv, actions: np.ndarray) -> float:
    started = time.process_time()
    for row in actions:
        venv.step(row)
    return time.process_time() - started


def measure(model: str | TrainedModel, n_envs: int) -> str:
    plain, inner = (make_vec_env("sb3_ext/MontezumaTask-v0", n_envs, seed=0) for _ in range(2))
    pair = plain, LanguageReward(inner, model, INSTRUCTION)
    for venv in pair:
        venv.reset()
    blocks = np.random.default_rng(0).integers(8, size=(BLOCKS, BLOCK_STEPS // n_envs, n_envs))
    without, shaped = np.transpose([[seconds(venv, actions) for venv in pair] for actions in blocks])
    low, median, high = np.percentile(shaped / without - 1, [25, 50, 75])
    step = np.median(without) / BLOCK_STEPS * 1e6
    return f"{n_envs} envs: {step:.0f} us a step; shaping adds {median:.1%} (quartiles {low:.1%} to {high:.1%})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    card = ModelCard(kind="actions", action_names=list(ATARI_ACTIONS), vocabulary=INSTRUCTION.split(), text_size=32)
    model = parser.parse_args().model or TrainedModel(card, card.build_network())
    for n_envs in (1, 8):
        print(measure(model, n_envs))
