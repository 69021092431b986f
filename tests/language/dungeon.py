"""A user's own env: a corridor with a key at one end, a door at the other, and a lever that opens a pit of lava."""

import gymnasium
import numpy as np
from gymnasium import spaces

LEFT, RIGHT, USE = range(3)
EVENTS = {
    "picked up the key": "got_key",
    "opened the door": lambda obs, action, next_obs, info: next_obs[2] > obs[2],
    "stepped on lava": "burnt",
}


class Dungeon(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Discrete(3)
    mission = "pick up the key, then open the door"

    def __init__(self, reach=2, render_mode=None):
        self.reach, self.render_mode = reach, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.has_key, self.is_open = 0, False, False
        return self.observe(), {}

    def step(self, action):
        self.place = int(np.clip(self.place + (-1, 1, 0)[action], -self.reach, self.reach))
        got_key = action == USE and self.place == -self.reach and not self.has_key
        self.is_open = bool(action == USE and self.place == self.reach and self.has_key)
        self.has_key |= bool(got_key)
        info = {"got_key": got_key, "burnt": action == USE and self.place == 0}
        return self.observe(), float(self.is_open), self.is_open, False, info

    def observe(self):
        return np.array([self.place / self.reach, self.has_key, self.is_open], np.float32)

    def render(self):
        return np.full((40, 60, 3), 100 + 20 * self.place, np.uint8)


gymnasium.register("Dungeon-v0", Dungeon, max_episode_steps=30)
