"""Demonstrations: episodes of the BabyAI bot or of an agent, as rows for `language train`."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymResetReturn, GymStepReturn
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.shaping import PotentialShaping
from sb3_ext.errors import InputError
from sb3_ext.language.instruction_observation import StateReader
from sb3_ext.language.instruction_reward import InstructionReward
from sb3_ext.language.learned.data import FORMAT, Row
from sb3_ext.language.learned.models import MAX_OBSERVATION_SIZE
from sb3_ext.language.learned.trajectories import numbered_actions, slot_action_names
from sb3_ext.language.minigrid import OneHotView
from sb3_ext.language.text import plain_sentence

Actor = Callable[
    [VecEnvObs, bool], np.ndarray | None
]  # (observations, is the first step) -> actions, or None to give up


def play_episodes(venv: VecEnv, act: Actor, episodes: int, instruction: str | None) -> Iterator[Row | None]:
    """Yield a row for each episode played, or None if it failed. Without `instruction`, the text is the `mission`."""
    if venv.num_envs != 1:
        raise InputError("demonstrations are recorded on one task at a time")
    if isinstance(venv, PotentialShaping | InstructionReward):  # record without the history or stage it adds
        venv.venv = recorder = _Recorder(venv.venv, instruction)
    else:
        venv = recorder = _Recorder(venv, instruction)
    observations = venv.reset()
    for _ in range(episodes):
        actions, ended = act(observations, True), False
        while actions is not None and not ended:
            observations, _, (ended,), _ = venv.step(actions)
            actions = None if ended else act(observations, False)
        if not ended:
            observations = venv.reset()
        yield recorder.finished if ended else None


class _Recorder(VecEnvWrapper):
    """Keeps the states and actions of one env's episode, and leaves them as a row in `finished` if it succeeds."""

    def __init__(self, venv: VecEnv, instruction: str | None) -> None:
        super().__init__(venv)
        if instruction is None and not venv.has_attr("mission"):
            raise InputError("the env has no 'mission', so say what its episodes show with --instruction")
        self._instruction = instruction
        self._reader = StateReader(venv)
        self._keeps_states = spaces.flatdim(self._reader.space) <= MAX_OBSERVATION_SIZE
        self._names = None
        if isinstance(self.action_space, spaces.Discrete):
            names, count = slot_action_names(venv)[0], int(self.action_space.n)
            self._names = names if names and len(names) == count else numbered_actions(count)
        elif not self._keeps_states:
            raise InputError(
                f"nothing to record: actions are not discrete and states exceed {MAX_OBSERVATION_SIZE} numbers"
            )
        self.finished: Row | None = None

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._begin(observations)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions.append(actions[0])
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._return += float(rewards[0])
        if dones[0]:
            self._states.append(self._reader.vector(infos[0]["terminal_observation"]))
            self.finished = self._row() if infos[0].get("is_success", True) else None
            self._begin(observations)
        else:
            self._states.append(self._reader.vectors(observations)[0].copy())
        return observations, rewards, dones, infos

    def _begin(self, observations: VecEnvObs) -> None:
        self._text = self.venv.get_attr("mission")[0] if self._instruction is None else self._instruction
        plain_sentence(self._text)
        self._states = [self._reader.vectors(observations)[0].copy()]
        self._actions: list[np.ndarray] = []
        self._return = 0.0

    def _row(self) -> Row:
        row: Row = {"format": FORMAT, "text": self._text, "return": round(self._return, 6)}
        if self._names:
            row |= {"action_names": self._names, "actions": np.ravel(self._actions).tolist()}
        if self._keeps_states:
            states = np.array(self._states, float)
            row["observations"] = (states.round(6) if (states % 1).any() else states.astype(int)).tolist()
        return row


def babyai_bot(env: gymnasium.Env) -> tuple[VecEnv, Actor]:
    """Make a BabyAI level's env, seen through `OneHotView`, and an actor from the planner that ships with it."""
    if not hasattr(env.unwrapped, "gen_mission"):
        raise InputError("the bot plays only BabyAI levels; for any other env give a trained --agent")
    from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError

    bot: Any = None

    def act(observations: VecEnvObs, is_first: bool) -> np.ndarray | None:
        nonlocal bot
        try:
            bot = BabyAIBot(env) if is_first else bot
            return np.array([bot.replan()])
        except (AssertionError, DisappearedBoxError):  # how the bot says that it is stuck
            return None

    return DummyVecEnv([lambda: _BabyAIOutcome(OneHotView(env))]), act


class _BabyAIOutcome(gymnasium.Wrapper):
    """Reports `is_success`, and silences the level's generator."""

    def reset(self, **kwargs: Any) -> GymResetReturn:
        with contextlib.redirect_stdout(io.StringIO()):  # BabyAI prints every layout that it rejects
            return self.env.reset(**kwargs)

    def step(self, action: int) -> GymStepReturn:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, float(reward), terminated, truncated, info | {"is_success": float(reward) > 0}


def agent_actor(agent: Any, venv: VecEnv, deterministic: bool) -> Actor:
    """Make an actor of anything with SB3's `predict`."""
    state = None
    has_masks = venv.has_attr("action_masks")

    def act(observations: VecEnvObs, is_first: bool) -> np.ndarray:
        nonlocal state
        masks = {"action_masks": np.stack(venv.env_method("action_masks"))} if has_masks else {}
        actions, state = agent.predict(observations, state, np.array([is_first]), deterministic, **masks)
        return actions

    return act
