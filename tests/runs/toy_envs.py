"""Small envs, each with one awkward trait. Importing this module registers them."""

import gymnasium
import numpy as np
from gymnasium import spaces

PACKAGE = __name__


class Walk(gymnasium.Env):
    """Pays `pay` a step for `length` steps, and can return a bad number at its `bad_step`-th step overall."""

    def __init__(self, length=5, pay=1.0, bad_step=None, bad="observation", bad_value="nan", continuous=False):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(3)
        self.length, self.pay, self.bad_step, self.bad, self.bad_value = length, pay, bad_step, bad, float(bad_value)
        self.steps = self.age = 0

    def observe(self):
        return np.array([self.age, self.np_random.normal()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        observation, reward = self.observe(), self.pay
        if self.steps == self.bad_step and self.bad == "observation":
            observation[1] = self.bad_value
        elif self.steps == self.bad_step:
            reward = self.bad_value
        return observation, reward, self.age == self.length, False, {"is_success": bool(np.all(action == 0))}


class Masked(Walk):
    """Fails on an illegal action."""

    def action_masks(self):
        return np.arange(3) != self.age % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Unrepeatable(Walk):
    """Draws from the operating system, so no replay can match."""

    def observe(self):
        return np.array([self.age, np.random.default_rng().normal()], np.float32)


class OptedOut(Walk):
    resumable = False


class OwnState(Walk):
    """Draws from the global generator, which a replay cannot follow, and so offers its state itself."""

    def observe(self):
        return np.array([self.age, np.random.normal()], np.float32)

    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, state):
        self.age = state["age"]


class Reach(gymnasium.Env):
    """A goal env, for hindsight replay."""

    def __init__(self):
        point = spaces.Box(-9, 9, (1,), np.float32)
        self.observation_space = spaces.Dict(observation=point, achieved_goal=point, desired_goal=point)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def observe(self):
        return {
            "observation": self.position.copy(),
            "achieved_goal": self.position.copy(),
            "desired_goal": self.goal.copy(),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.position = self.position + action
        return self.observe(), float(self.compute_reward(self.position, self.goal, {})), False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


for _env in (Walk, Masked, Unrepeatable, OptedOut, OwnState, Reach):
    if f"toy/{_env.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"toy/{_env.__name__}-v0", entry_point=_env, max_episode_steps=7 if _env is Reach else None)
