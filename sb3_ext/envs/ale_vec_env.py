"""ale-py's C++ vector env as an SB3 VecEnv.

The emulators step together, in threads. Each one's results then pass through a Gymnasium env of its own, so that
Monitor, checkpoints and `get_attr` work as on any DummyVecEnv.

Lives, clipping and the grey screen are left to that env: ale-py's own settings for them would restart the game after
one life, hide the score, and give other pixels than SB3's. So is the time limit.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from pydantic import Field
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, WarpFrame
from stable_baselines3.common.type_aliases import GymResetReturn, GymStepReturn
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ext.envs.lean import LeanVecEnv
from sb3_ext.envs.resumable import RecentMonitor
from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.rules.validation import Count, Probability, validated
from sb3_ext.storage.snapshots import State
from sb3_ext.storage.state import PartialState

_GAME_SETTINGS: dict[str, Any] = {
    "repeat_action_probability": Probability,
    "full_action_space": bool,
    "max_num_frames_per_episode": Count | None,
}
_INFO_KEYS = ("lives", "episode_frame_number", "frame_number")
_NEVER = 2**31 - 2


class AleVecEnv(LeanVecEnv):
    """A faster stand-in for SB3's `make_atari_env`, with its spaces. Put `VecFrameStack` around it as usual.

    The arguments from `noop_max` to `clip_reward` are `AtariWrapper`'s. `info["episode"]` has a game's true score.

    :param env_kwargs: `repeat_action_probability`, `full_action_space` and `max_num_frames_per_episode`, in place of
        those that the id is registered with
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int = 1,
        seed: int | None = None,
        *,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        env_kwargs: Mapping[str, object] | None = None,
        monitor_dir: str | Path | None = None,
        monitor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        spec = _atari_spec(env_id)
        settings = _game_settings(spec, env_kwargs or {})
        frame_limit = settings.pop("max_num_frames_per_episode") or _NEVER
        ends_at_lives = validated("terminal_on_life_loss", bool, terminal_on_life_loss)
        clips = validated("clip_reward", bool, clip_reward)
        size = validated("screen_size", Count, screen_size)
        self._emulators = _Emulators(
            spec.kwargs["game"],
            validated("n_envs", Count, n_envs),
            noop_max=validated("noop_max", Annotated[int, Field(ge=0)], noop_max),
            frameskip=validated("frame_skip", Count, frame_skip),
            **settings,
        )

        def make(slot: int) -> gymnasium.Env:
            monitor_file = None if monitor_dir is None else str(Path(monitor_dir, str(slot)))
            game = _Game(self._emulators, slot, spec, frame_limit)
            env: gymnasium.Env = RecentMonitor(game, monitor_file, **(monitor_kwargs or {}))
            env = WarpFrame(_LifeAsEpisode(env) if ends_at_lives else env, size, size)
            return ClipRewardEnv(env) if clips else env

        super().__init__([partial(make, slot) for slot in range(self._emulators.count)])
        if seed is not None:
            self.seed(seed)

    def step_async(self, actions: np.ndarray) -> None:
        self._emulators.send(actions)
        super().step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self._emulators.receive()
        return super().step_wait()

    def close(self) -> None:
        super().close()
        self._emulators.close()


class _Emulators:
    """ale-py's vector env, which gives one frame for each step and ends an episode only when its game is over."""

    def __init__(self, game: str, count: int, **settings: Any) -> None:
        from ale_py.env import AtariEnv
        from ale_py.vector_env import AtariVectorEnv

        self.count = count
        self.screen_space = AtariEnv(game).observation_space
        height, width, _ = self.screen_space.shape or ()  # some games are taller
        self._vector: Any = AtariVectorEnv(
            game,
            count,
            stack_num=1,
            grayscale=False,
            img_height=height,
            img_width=width,
            reward_clipping=False,
            max_num_frames_per_episode=_NEVER,
            **settings,
        )
        self.action_names = [action.name for action in self._vector.ale.get_action_set()]
        self._vector.reset()  # no game can be restarted alone before all have started

    def send(self, actions: np.ndarray) -> None:
        actions = np.asarray(actions)
        is_index = actions.shape == (self.count,) and actions.dtype.kind in "iu"
        if not (is_index and actions.min() >= 0 and actions.max() < len(self.action_names)):
            raise InputError(f"expected {self.count} actions from 0 to {len(self.action_names) - 1}, not {actions}")
        self._vector.send(actions.astype(np.int64))

    def receive(self) -> None:
        self._received = self._vector.recv()

    def outcome(self, slot: int) -> tuple[np.ndarray, float, bool, dict[str, int]]:
        """Of the step last received: the screen, the reward, whether the game is over, and the info."""
        screens, rewards, games_over, _, infos = self._received
        return screens[slot, 0], float(rewards[slot]), bool(games_over[slot]), _info(infos, slot)

    def restart(self, slot: int, seed: int | None) -> GymResetReturn:
        seeds = None if seed is None else np.array([seed % 2**31])  # ALE's are signed
        screens, infos = self._vector.reset(seed=seeds, options={"reset_mask": np.arange(self.count) == slot})
        return screens[slot, 0], _info(infos, slot)

    def close(self) -> None:
        self._vector = None  # its threads end with it


class _Game(gymnasium.Env):
    """One emulator's part of a step that has already been taken."""

    resumable = False  # the vector env gives no access to an emulator's state

    def __init__(self, emulators: _Emulators, slot: int, spec: EnvSpec, frame_limit: int) -> None:
        self._emulators, self._slot, self._frame_limit, self.spec = emulators, slot, frame_limit, spec
        self.observation_space = emulators.screen_space
        self.action_space = spaces.Discrete(len(emulators.action_names))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> GymResetReturn:
        return self._emulators.restart(self._slot, seed)

    def step(self, action: int) -> GymStepReturn:
        screen, reward, is_over, info = self._emulators.outcome(self._slot)
        return screen, reward, is_over, info["episode_frame_number"] >= self._frame_limit, info

    def get_action_meanings(self) -> list[str]:
        return self._emulators.action_names


class _LifeAsEpisode(PartialState, gymnasium.Wrapper):
    """Losing a life ends the episode, and the next one goes on with the game. SB3's would step one emulator alone."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._lives = 0
        self._next_life: GymResetReturn | None = None

    def reset(self, **kwargs: Any) -> GymResetReturn:
        screen, info = self._next_life or self.env.reset(**kwargs)
        self._lives, self._next_life = info["lives"], None
        return screen, info

    def step(self, action: int) -> GymStepReturn:
        screen, reward, terminated, truncated, info = self.env.step(action)
        lives = info.get("lives", self._lives)
        lost_one = 0 < lives < self._lives  # some games run on for a moment with none left
        if lost_one and not (terminated or truncated):
            self._next_life = screen, dict(info)
        self._lives = lives
        return screen, float(reward), terminated or lost_one, truncated, info

    def state_dict(self) -> State:
        return {"lives": self._lives, "next_life": self._next_life}

    def load_state_dict(self, state: State) -> None:
        self._lives, self._next_life = state["lives"], state["next_life"]


def _info(infos: dict[str, np.ndarray], slot: int) -> dict[str, int]:
    return {key: int(infos[key][slot]) for key in _INFO_KEYS}


def _atari_spec(env_id: str) -> EnvSpec:
    try:
        import ale_py  # noqa: F401  # registers the games
        import cv2  # noqa: F401
    except ImportError as error:
        raise InputError("AleVecEnv needs an extra: pip install 'sb3-ext[atari]'") from error
    games = {name: spec for name, spec in gymnasium.registry.items() if spec.entry_point == "ale_py.env:AtariEnv"}
    if (name := env_id.removeprefix("ale_py:")) not in games:
        raise InputError(f"{env_id!r} is not one of ale-py's games.{did_you_mean(name, games)}")
    return games[name]


def _game_settings(spec: EnvSpec, given: Mapping[str, object]) -> dict[str, Any]:
    for name, value in given.items():
        if name not in _GAME_SETTINGS and (name, value) != ("frameskip", 1):  # `frame_skip` does all the skipping
            raise OptionError(f"env_kwargs.{name}", f"ale-py's vector env takes only {', '.join(_GAME_SETTINGS)}")
    settings = spec.kwargs | dict(given)
    return {name: validated(f"env_kwargs.{name}", kind, settings[name]) for name, kind in _GAME_SETTINGS.items()}
