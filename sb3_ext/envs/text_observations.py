"""Text in a Dict observation, such as MiniGrid's mission, which no VecEnv of SB3 can hold."""

from typing import Any

import gymnasium
from gymnasium import spaces


def text_keys(space: spaces.Space) -> list[str]:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    return [key for key, part in parts.items() if part.dtype is not None and part.dtype.kind == "U"]


def without_text(env: gymnasium.Env) -> gymnasium.Env:
    """`env`, with any text moved from its observations to attributes of the same names."""
    return _TextAsAttributes(env) if text_keys(env.observation_space) else env


class _TextAsAttributes(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, spaces.Dict)
        self._keys = text_keys(env.observation_space)
        vars(self).update(dict.fromkeys(self._keys, ""))
        self.observation_space = spaces.Dict({k: v for k, v in env.observation_space.items() if k not in self._keys})

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        vars(self).update({key: observation[key] for key in self._keys})
        return {key: part for key, part in observation.items() if key not in self._keys}
