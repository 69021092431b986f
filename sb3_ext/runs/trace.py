"""One episode of an agent that follows an instruction: what happened on each step, and what was paid for it."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.errors import InputError
from sb3_ext.language.instruction_reward import InstructionReward
from sb3_ext.language.plan import Plan
from sb3_ext.runs.playback import Playback
from sb3_ext.runs.video import recorded

_PANEL_WIDTH, _MARGIN, _LINE, _BOX, _LINE_LENGTH = 300, 14, 22, 12, 32  # pixels, and last characters
_INK, _FAINT, _PASSED, _BROKEN = "#222222", "#8a8a8a", "#2e9e5b", "#d1495b"


class TracedStep(NamedTuple):
    step: int
    action: Any
    events: list[str]
    stages_passed: int
    paid: float  # by the instruction
    reward: float  # by the env


class Trace(NamedTuple):
    plan: Plan
    steps: list[TracedStep]


def trace_episode(played: Playback, video: Path | None = None, fps: float | None = None, **settings: Any) -> Trace:
    """Play one episode, paid as in training. `video` receives its frames, each with the plan as a checklist."""
    reward = unwrap_vec_wrapper(played.env, InstructionReward)
    if not isinstance(reward, InstructionReward):
        raise InputError("this run follows no plan: its entry has no `language` with `events`")
    if played.env.num_envs > 1:
        raise InputError(f"a trace follows one env, and this agent plays {played.env.num_envs}")
    reward.enabled = True
    tracer = _Tracer(played.env, reward)
    with ExitStack() as stack:
        env = stack.enter_context(recorded(tracer, video, fps)) if video else tracer
        played.evaluate(env=env, episodes=1, **settings)
    return tracer.trace


class _Tracer(VecEnvWrapper):
    """Notes each step of one env's episode, and draws the checklist beside its frames."""

    trace: Trace

    def __init__(self, venv: VecEnv, reward: InstructionReward) -> None:
        super().__init__(venv)
        self._reward, self._has_ended = reward, False
        self._frame: np.ndarray | None = None

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self.trace = Trace(self._reward.progress[0].plan, [])
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._action = actions[0].tolist() if actions.dtype.kind != "f" else actions[0].astype(float).round(3).tolist()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = _, rewards, dones, (info,) = self.venv.step_wait()
        plan, steps = self.trace
        paid, stages_passed = info["instruction_reward"], info["instruction_stage"]
        events = _worth_naming(info.get("instruction_events", []), plan)
        steps.append(
            TracedStep(len(steps) + 1, self._action, events, stages_passed, paid, round(rewards.item() - paid, 6) + 0.0)
        )
        self._has_ended = bool(dones[0])
        return result

    def get_images(self) -> Sequence[np.ndarray | None]:
        if not self._has_ended:  # after the end, the env shows its next episode
            self._frame = self.venv.get_images()[0]
        return [None if self._frame is None else _with_checklist(self._frame, self.trace)]


def _worth_naming(events: Sequence[str], plan: Plan) -> list[str]:
    """The plan's events, or else those that no fuller description repeats: "the red key" makes "the key" needless."""
    fullest = [event for event in events if not any(set(event.split()) < set(other.split()) for other in events)]
    return [event for event in events if event in plan.events] or fullest


def _with_checklist(frame: np.ndarray, trace: Trace) -> np.ndarray:
    plan, steps = trace
    passed, happened = steps[-1].stages_passed if steps else 0, {event for step in steps for event in step.events}
    items = [
        (label, _PASSED if stage < passed else _INK if stage == passed else _FAINT, stage < passed)
        for stage, label in enumerate(plan.labels)
    ]
    items += [(f"avoid: {event}", _BROKEN if event in happened else _INK, event in happened) for event in plan.avoid]
    lines = [wrap(label, _LINE_LENGTH) for label, _, _ in items]

    height = max(len(frame), 2 * _MARGIN + _LINE * (sum(map(len, lines)) + 2))
    picture = Image.new("RGB", (frame.shape[1] + _PANEL_WIDTH, height), "white")
    picture.paste(Image.fromarray(frame))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(15)
    left, top = frame.shape[1] + _MARGIN, _MARGIN
    for (_, colour, is_ticked), label in zip(items, lines, strict=True):
        draw.rectangle((left, top + 3, left + _BOX, top + 3 + _BOX), colour if is_ticked else None, colour, width=2)
        for line in label:
            draw.text((left + 2 * _BOX, top), line, colour, font)
            top += _LINE
    draw.text((left, top + _LINE), f"step {len(steps)}, return {sum(step.reward for step in steps):.2f}", _INK, font)
    return np.asarray(picture)
