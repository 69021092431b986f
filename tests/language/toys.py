"""A tiny env and tiny models that the shaping and language tests share."""

from functools import cache

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_ext.language.learned.data import Clip
from sb3_ext.language.learned.training import TrainingOptions, train_model

SENTENCES = ["walk to the left", "walk to the right"]
NAMES = ["NOOP", "LEFT", "RIGHT", "JUMP"]


class Corridor(gymnasium.Env):
    """Walk left or right from near the middle. Both ends terminate, and the right one pays 1."""

    observation_space = spaces.Box(-3, 3, (1,), np.float32)

    def __init__(self, names=("LEFT", "RIGHT"), limit=1000):
        self.names, self.limit = list(names), limit
        self.action_space = spaces.Discrete(len(names))
        self.mission = ""

    def get_action_meanings(self):
        return self.names

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = int(self.np_random.integers(-1, 2)), 0
        self.mission = SENTENCES[self.np_random.integers(2)]
        return np.float32([self.position]), {}

    def step(self, action):
        self.position += {"left": -1, "right": 1}.get(self.names[action].lower(), 0)
        self.steps += 1
        reward, terminated = float(self.position == 3), abs(self.position) == 3
        return np.float32([self.position]), reward, terminated, self.steps >= self.limit, {}


def rows(count=40):
    """Clips that do what their sentence says, among no-ops and jumps."""
    rng = np.random.default_rng(0)
    for index in range(count):
        side = index % 2
        actions = rng.choice([0, 1 + side, 3], 12, p=[0.3, 0.6, 0.1])
        yield {"text": SENTENCES[side], "actions": actions.tolist(), "group": str(index // 4)}


@cache
def toy_model(kind="actions"):
    clips = []
    for index, row in enumerate(rows()):
        states = np.float32([[1], [2], [3]]) * (1 if index % 2 else -1)
        clips.append(Clip("", row["text"], np.array(row["actions"]), states, NAMES, None, row["group"], str(index)))
    return train_model(clips, TrainingOptions(kind=kind, steps=60))


gymnasium.register("LanguageCorridor-v0", Corridor, kwargs={"limit": 20})
