"""The instruction as numbers in the observation, since SB3's policies cannot take text."""

import hashlib
from functools import lru_cache
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.observations import ExtraFeatures
from sb3_ext.errors import InputError, OptionError
from sb3_ext.language.text import plain_sentence

KEY = "instruction"


@lru_cache(maxsize=4096)
def hash_sentence(sentence: str, size: int) -> np.ndarray:
    """Sums a fixed random sign vector for each word and each pair of neighbours, so it needs no vocabulary."""
    words = sentence.split()
    terms = [*words, *map(" ".join, pairwise(words))]
    signs = [np.frombuffer(hashlib.shake_128(term.encode()).digest(size), np.uint8) % 2 * 2.0 - 1 for term in terms]
    return (np.sum(signs, axis=0) / np.sqrt(len(terms))).astype(np.float32)


class InstructionObservation(gymnasium.ObservationWrapper):
    """Drops the observation's text entry, if it has one, and adds the instruction as `size` numbers.

    :param source: The entry of the observation, or else the attribute of the env, that holds the instruction.
    :param instruction: A fixed sentence to use instead.
    """

    def __init__(
        self, env: gymnasium.Env, source: str = "mission", instruction: str | None = None, size: int = 64
    ) -> None:
        super().__init__(env)
        if size < 1:
            raise OptionError("size", f"must be at least 1, not {size}")
        self._source = source
        self._fixed = None if instruction is None else plain_sentence(instruction)
        space = env.observation_space
        self._is_observed = isinstance(space, spaces.Dict) and source in space.spaces
        if not (self._fixed or self._is_observed or env.has_wrapper_attr(source)):
            raise InputError(f"the env has no observation or attribute named {source!r} to read the instruction from")
        if isinstance(space, spaces.Dict):
            space = spaces.Dict({key: part for key, part in space.items() if key != source})
        self._extra = ExtraFeatures(space, KEY, size)
        self.instruction_size = size
        self.observation_space = self._extra.space

    def observation(self, observation: Any) -> Any:
        if self._is_observed:
            observation = dict(observation)
            text = observation.pop(self._source)
        else:
            text = self._fixed or self.env.get_wrapper_attr(self._source)
        return self._extra.join(observation, hash_sentence(self._fixed or plain_sentence(text), self.instruction_size))


class StateReader:
    """Takes the instruction back out. A model that saw it could match it to the sentence and ignore the state."""

    def __init__(self, env: gymnasium.Env | VecEnv) -> None:
        name = "instruction_size"
        if isinstance(env, VecEnv):
            self._instruction_size = env.get_attr(name, 0)[0] if env.has_attr(name) else 0
        else:
            self._instruction_size = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else 0
        self.space = space = env.observation_space
        if self._instruction_size and isinstance(space, spaces.Dict):
            self.space = spaces.Dict({key: part for key, part in space.items() if key != KEY})
        elif self._instruction_size and isinstance(space, spaces.Box):
            self.space = spaces.Box(self.state(space.low), self.state(space.high))

    def state(self, observation: Any) -> Any:
        if not self._instruction_size:
            return observation
        if isinstance(observation, dict):
            return {key: part for key, part in observation.items() if key != KEY}
        return observation[..., : -self._instruction_size]

    def states(self, observations: Any) -> list[Any]:
        """A VecEnv's batch as one state for each env."""
        batch = self.state(observations)
        if isinstance(batch, dict):
            return [dict(zip(batch, parts, strict=True)) for parts in zip(*batch.values(), strict=True)]
        return list(zip(*batch, strict=True) if isinstance(batch, tuple) else batch)

    def vector(self, observation: Any) -> np.ndarray:
        return np.asarray(spaces.flatten(self.space, self.state(observation)), np.float32)

    def vectors(self, observations: Any) -> np.ndarray:
        if isinstance(self.space, spaces.Box):
            return self.state(observations).reshape(len(observations), -1)
        return np.array([spaces.flatten(self.space, state) for state in self.states(observations)], np.float32)
