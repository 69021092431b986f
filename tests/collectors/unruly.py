"""Envs that are slow or that fail, importable by a worker."""

import ctypes
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counting(gymnasium.Env):
    """Shows its name and how many steps it has ever taken, which is also the reward. Episodes last `length` steps."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(3)

    def __init__(self, name=0, length=5, at=None, does=None, gate=None):
        self.name, self.length, self.at, self.does, self.gate = name, length, at, does, gate
        self.count = 0

    def reset(self, *, seed=None, options=None):
        self.start = self.count
        return np.float32([self.name, self.count]), {}

    def step(self, action):
        self.count += 1
        if self.count == self.at:
            getattr(self, self.does)()
        return np.float32([self.name, self.count]), self.count, False, self.count - self.start == self.length, {}

    def opening(self):
        self.gate.touch()

    def waiting(self):
        while not self.gate.exists():
            time.sleep(0.01)

    def raising(self):
        raise KeyError("the simulator is gone")

    def crashing(self):
        ctypes.string_at(0)

    def hanging(self):
        print("hanging", os.getpid(), flush=True)
        while True:
            ctypes.PyDLL(None).sleep(1000)  # without releasing the interpreter


gymnasium.register("unruly/Counting-v0", Counting)
