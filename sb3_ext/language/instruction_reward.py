"""An instruction as a reward: follow each episode through a plan, show the policy its progress, and pay for it.

The plan is a reward machine whose states lie in a line (Toro Icarte et al., 2022).
"""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import add
from typing import Any, Literal, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, is_vecenv_wrapped, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from torch import nn

from sb3_ext.envs.observations import before_resets, rows
from sb3_ext.envs.shaping import check_shapeable
from sb3_ext.errors import InputError, OptionError
from sb3_ext.language.events import Events, EventSet, Step, event_set
from sb3_ext.language.plan import Plan, Progress
from sb3_ext.language.stage_view import Goal
from sb3_ext.rules.validation import NonNegative, validated

Payment = Literal["potential", "once"]
RECENT_EPISODES = 100
_MISSIONS_KEPT = 16_384


def read_instruction(text: str, events: Events, *, sentence_model: str | None = None) -> Plan:
    """The plan that `text` asks for. A clause that fits no event, or two equally well, raises `InputError`.

    :param events: A mapping from descriptions to tests, a list of descriptions, `minigrid` or `montezuma`.
    :param sentence_model: The sentence-transformers model for paraphrases. The events' own words need none.
    """
    from sb3_ext.language.reader.reading import read_plan

    known = event_set(events)
    plan = read_plan(text, known.descriptions, sentence_model=sentence_model)
    return known.check_plan(known.with_prerequisites(Plan(plan.stages, plan.avoid, text)))


def as_plan(instruction: object, events: EventSet, sentence_model: str | None = None) -> Plan:
    """The plan of a sentence, or a plan written by hand once it has been checked against `events`."""
    if isinstance(instruction, str):
        return read_instruction(instruction, events, sentence_model=sentence_model)
    if isinstance(instruction, Mapping):
        instruction = Plan.from_dict(instruction)
    if not isinstance(instruction, Plan):
        raise InputError(
            f"an instruction is a sentence or a plan, as in {{stages: [...], avoid: [...]}}, not {instruction!r:.80}"
        )
    return events.check_plan(instruction)


def quieten_critic(value_layer: nn.Linear, venv: VecEnv | None) -> None:
    """Start a new critic's output near zero if `venv` pays for a user's own events.

    On a small observation its random slopes are as steep as a stage's reward, and lead the policy away before the first
    event has been found. The built-in sets' observations are so wide that no one input moves the critic much.
    """
    if venv is not None and (wrapper := unwrap_vec_wrapper(venv, InstructionReward)):
        value_layer.weight.data *= wrapper.events.critic_scale


class Outcome(NamedTuple):
    """How one episode went."""

    stages_passed: int
    n_stages: int
    violations: int
    paid: float


class InstructionReward(VecEnvWrapper):
    """Rewards progress through an instruction, and shows that progress in the observation.

    Each step's `info` has `instruction_stage`, the number of stages passed, and `instruction_reward`, what was added to
    the reward. Where something happened it has `instruction_events`, and at an episode's end `instruction_outcome`.

    :param instruction: A sentence or a `Plan`.
    :param events: A mapping from descriptions to tests, a list of descriptions, `minigrid` or `montezuma`.
    :param instruction_from: In place of `instruction`, the env's attribute to read as each episode begins.
    :param coef: What a stage is worth.
    :param payment: `potential` adds `gamma * potential' - potential`, where the potential is `coef` for each stage
        passed and zero after termination; this cannot change which policy is best. `once` pays for each stage.
    :param penalty: The cost of each step on which a forbidden event happens. It does change which policy is best.
    :param gamma: The algorithm's discount.
    :param sentence_model: The sentence-transformers model for paraphrases.
    :param enabled: False shows the progress and leaves the rewards alone, as an evaluation env needs.
    """

    def __init__(
        self,
        venv: VecEnv,
        instruction: str | Plan | Mapping[str, Any] | None = None,
        *,
        events: Events,
        instruction_from: str | None = None,
        coef: float = 0.2,
        payment: Payment = "potential",
        penalty: float = 0.5,
        gamma: float = 0.99,
        sentence_model: str | None = None,
        enabled: bool = True,
    ) -> None:
        check_shapeable(venv, gamma, "InstructionReward")
        if is_vecenv_wrapped(venv, VecFrameStack):
            raise InputError("events are told from single observations, so stack frames outside InstructionReward")
        if (instruction is None) == (not instruction_from):
            raise OptionError("instruction", "give either instruction or instruction_from (an env attribute)")
        if instruction_from and not venv.has_attr(instruction_from):
            raise OptionError("instruction_from", f"the env has no attribute {instruction_from!r}")
        self.coef, self.penalty = validated("coef", NonNegative, coef), validated("penalty", NonNegative, penalty)
        self.payment, self.discount, self.enabled = validated("payment", Payment, payment), gamma, enabled
        self.events = event_set(events)
        self.events.attach(venv.observation_space)
        self.plan = None if instruction is None else as_plan(instruction, self.events, sentence_model)
        self._attribute = instruction_from or ""
        self._read = lru_cache(_MISSIONS_KEPT)(lambda text: as_plan(text, self.events, sentence_model))

        # A fixed plan has a block for each event of each stage. Changing plans have one for each skill.
        steps = [
            (stage, event) for stage, events in enumerate(self.plan.stages if self.plan else ()) for event in events
        ]
        self._blocks = {step: block for block, step in enumerate(dict.fromkeys(steps))}
        self._last_block = len(self._blocks) if self.plan else self.events.n_skills
        self._view = self.events.view(venv.observation_space, venv.num_envs, self._last_block + 1, self.plan)
        super().__init__(venv, observation_space=self._view.space)

        self.progress: dict[int, Progress] = {}  # by slot, from the first reset on
        self.outcomes: deque[Outcome] = deque(maxlen=RECENT_EPISODES)
        self._slots = np.arange(self.num_envs)
        self._observations: Any = None
        # Lists, because NumPy's cost for each call would outweigh the arithmetic.
        self._stages = [0] * self.num_envs
        self._watched = [set[str]()] * self.num_envs
        # carry * potential' - potential is the upkeep, (carry - 1) * potential, plus carry times the potential's rise.
        self._carry = gamma if self.payment == "potential" else 1.0
        self._upkeep, self._paid = [0.0] * self.num_envs, [0.0] * self.num_envs
        self._violations = [0] * self.num_envs

    def reset(self) -> VecEnvObs:
        self._observations = self.venv.reset()
        self.events.check_observations(self._observations)
        self._begin_episodes(self._slots.tolist())
        return self._view(self._observations, self._slots)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        ended = dones.nonzero()[0].tolist() if True in dones.tolist() else []
        arrivals = before_resets(observations, ended, infos)

        bonuses = self._upkeep.copy()
        for slot, happened in self.events.detect(Step(self._observations, self._actions, arrivals, infos)):
            infos[slot]["instruction_events"] = happened
            if not self._watched[slot].isdisjoint(happened):
                bonuses[slot] += self._follow(slot, happened)
        for slot in ended:
            if self.payment == "potential" and not infos[slot].get("TimeLimit.truncated"):
                bonuses[slot] -= self.discount * self.coef * self.progress[slot].value
        if not self.enabled:
            bonuses = [0.0] * self.num_envs
        if any(bonuses):
            self._paid = list(map(add, self._paid, bonuses))
            rewards = np.array(list(map(add, rewards.tolist(), bonuses)), np.float32)
        for info, stage, bonus in zip(infos, self._stages, bonuses, strict=True):
            info["instruction_stage"] = stage
            info["instruction_reward"] = bonus

        if ended:
            self._end_episodes(ended, arrivals, infos)
            self._begin_episodes(ended)
        self._observations = observations
        return self._view(observations, self._slots), rewards, dones, infos

    def _follow(self, slot: int, happened: Sequence[str]) -> float:
        """Count the events of one env's step, and return what they earn."""
        progress = self.progress[slot]
        before, violates = progress.value, any(event in progress.plan.avoid for event in happened)
        self._violations[slot] += violates
        progress.advance(happened, self.events.deed)
        self._track(slot, progress)
        return self._carry * self.coef * (progress.value - before) - violates * self.penalty

    def _track(self, slot: int, progress: Progress) -> None:
        """Bring what is watched, paid and shown in line with `progress`."""
        self.progress[slot], self._stages[slot] = progress, progress.stage
        self._watched[slot] = {*progress.pending, *progress.plan.avoid}
        self._upkeep[slot] = (self._carry - 1) * self.coef * progress.value + 0.0
        goals = [
            Goal(self._blocks[progress.stage, event] if self.plan else self.events.skill(event), event, times)
            for event, times in progress.pending.items()
        ]
        self._view.set_goals(slot, goals or [Goal(self._last_block, None)], progress.stage, progress.plan.avoid)

    def _begin_episodes(self, slots: list[int]) -> None:
        plans = (
            [self.plan] * len(slots) if self.plan else map(self._mission, self.venv.get_attr(self._attribute, slots))
        )
        for slot, plan in zip(slots, plans, strict=True):
            self._track(slot, Progress(plan))
            self._paid[slot], self._violations[slot] = 0.0, 0

    def _mission(self, instruction: object) -> Plan:
        try:
            return self._read(instruction) if isinstance(instruction, str) else as_plan(instruction, self.events)
        except InputError as error:
            raise InputError(f"the env's {self._attribute}, {instruction!r:.200}: {error}") from error

    def _end_episodes(self, slots: list[int], arrivals: Any, infos: Sequence[dict[str, Any]]) -> None:
        shown = self._view(rows(arrivals, slots), self._slots[slots])
        for row, slot in enumerate(slots):
            progress = self.progress[slot]
            outcome = Outcome(progress.stage, len(progress.plan.stages), self._violations[slot], self._paid[slot])
            self.outcomes.append(outcome)
            infos[slot]["instruction_outcome"] = outcome._asdict()
            infos[slot]["terminal_observation"] = rows(shown, row)

    def close(self) -> None:
        self.events.close()
        super().close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "observations": self._observations,
            "progress": [progress.state_dict() for progress in self.progress.values()],
            "paid": self._paid.copy(),
            "violations": list(self._violations),
            "outcomes": [list(outcome) for outcome in self.outcomes],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, saved in enumerate(state["progress"]):
            progress = Progress.from_state(saved)
            if self.plan and progress.plan != self.plan:
                raise InputError(f"the checkpoint is of another run: its plan is\n{progress.plan}")
            self._track(slot, progress)
        self._observations = state["observations"]
        self._paid[:], self._violations[:] = state["paid"], state["violations"]
        self.outcomes = deque((Outcome(*outcome) for outcome in state["outcomes"]), maxlen=RECENT_EPISODES)
