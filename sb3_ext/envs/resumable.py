"""What a checkpoint needs of an env: a way back into the middle of its episode, and a Monitor that does not grow.

Simulators do not survive pickling, but most are deterministic: from the same generator state, the same actions lead to
the same place. So the bare env is replayed, and the wrappers around it get their attributes back.
"""

from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymResetReturn

from sb3_ext.envs.lean import TransparentFinalMask
from sb3_ext.envs.observations import Info
from sb3_ext.envs.probing import wrappers_of
from sb3_ext.storage.snapshots import State, is_plain
from sb3_ext.storage.state import (
    GENERATORS,
    capture,
    generator_state,
    has_own_state,
    our_private_attributes,
    restore,
    set_generator_state,
)

KEPT_EPISODES = 100
_NUMBERS = {bool, int, float}
_GENERATORS = set(GENERATORS)  # looked up on every reset, where `isinstance` is slow


def make_resumable(env: gymnasium.Env) -> gymnasium.Env:
    """Slip an `EpisodeLog` in under all of `env`'s wrappers. Call it on the outermost one."""
    wrappers = list(wrappers_of(env))
    log = next((wrapper for wrapper in wrappers if isinstance(wrapper, EpisodeLog)), None)
    if log is None:
        log = EpisodeLog(wrappers[-1].env if wrappers else env)
        if wrappers:
            wrappers[-1].env = log
    log.outermost = env if wrappers else log
    return log.outermost


class EpisodeLog(gymnasium.Wrapper):
    """Keeps how the current episode began, and the actions since.

    An env with `state_dict` and `load_state_dict` is asked for its state instead. One with `resumable = False` is
    left alone, and its episode is truncated on resuming.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.outermost: gymnasium.Env = self
        self._opted_out = not getattr(env, "resumable", True)
        self._replays = not (self._opted_out or has_own_state(env))
        self._start: State | None = None  # None: the episode was under way when the log was put in
        self._emulator: Any = None
        self._actions: list[object] = []
        self._observation: Any = None
        self._info: Info = {}
        self._lost = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> GymResetReturn:
        if self._replays:
            ours = our_private_attributes(self.env)  # which our envs' `reset` sets anew
            numbers = {name: x for name, x in vars(self.env).items() if type(x) in _NUMBERS and name not in ours}
            self._start = {"seed": seed, "options": options, "numbers": numbers, "generators": self._generators()}
            self._emulator = self.env.ale.cloneState(include_rng=True) if hasattr(self.env, "ale") else None
        self._actions, self._lost = [], False
        self._observation, info = self.env.reset(seed=seed, options=options)
        return self._observation, info

    def step(self, action: object) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        if self._lost:
            return self._observation, 0.0, False, True, dict(self._info)
        if self._replays:
            self._actions.append(action.copy() if isinstance(action, np.ndarray) else action)
        result = self.env.step(action)
        self._observation, self._info = result[0], result[4]
        return result

    def capture_episode(self) -> State:
        ending_keys = ("episode", "terminal_observation", "TimeLimit.truncated")
        return {
            "start": self._start,
            "emulator": self._emulator and self._emulator.serialize(),
            "actions": self._actions,
            "observation": self._observation if is_plain(self._observation) else None,
            "info": {key: value for key, value in self._info.items() if key not in ending_keys and is_plain(value)},
            "lost": self._lost,
            "generators": self._generators(),
            "own": capture(self.env) if has_own_state(self.env) else None,
            "wrappers": [capture(wrapper) for wrapper in self._others()],
        }

    def restore_episode(self, saved: State) -> bool:
        """Whether the env is back where it was. If it is not, its next step truncates the episode."""
        exact = not (self._opted_out or saved["lost"])
        if saved["own"] is not None:
            restore(self.env, saved["own"])
        elif exact:
            exact = self._replay(saved)
        if not exact:  # whatever the replay led to, such as a finished game with no legal action
            self.reset()
        self._set_generators(saved["generators"])
        for wrapper, captured in zip(self._others(), saved["wrappers"], strict=True):
            restore(wrapper, captured)
        if saved["observation"] is not None:
            self._observation = saved["observation"]
        self._info, self._lost = saved["info"], not exact
        return exact

    def _replay(self, saved: State) -> bool:
        self._start, self._actions = saved["start"], []
        if start := saved["start"]:
            vars(self.env).update(start["numbers"])
            self._set_generators(start["generators"])
            if saved["emulator"] is not None:
                from ale_py import ALEState

                self.env.ale.restoreState(ALEState(saved["emulator"]))  # type: ignore[attr-defined]
            self.reset(seed=start["seed"], options=start["options"])
        for index, action in enumerate(saved["actions"], start=1):
            _, _, terminated, truncated, _ = self.step(deepcopy(action))
            if (terminated or truncated) and index < len(saved["actions"]):
                return False
        if start is None and not data_equivalence(self._generators(), saved["generators"], exact=True):
            return False  # this first episode had no seed
        return data_equivalence(self._observation, saved["observation"], exact=True)

    def _others(self) -> list[gymnasium.Wrapper]:
        wrappers = wrappers_of(self.outermost)
        return [each for each in wrappers if each is not self and not isinstance(each, TransparentFinalMask)]

    def _generators(self) -> State:
        return {name: generator_state(value) for name, value in vars(self.env).items() if type(value) in _GENERATORS}

    def _set_generators(self, states: State) -> None:
        for name, state in states.items():
            if type(vars(self.env).get(name)) in _GENERATORS:
                set_generator_state(vars(self.env)[name], state)


class RecentMonitor(Monitor):
    """SB3's Monitor with only the last episodes in memory, and so in a checkpoint. Its file still has them all."""

    def reset(self, **kwargs: Any) -> GymResetReturn:
        for history in (self.episode_returns, self.episode_lengths, self.episode_times):
            del history[:-KEPT_EPISODES]
        return super().reset(**kwargs)
