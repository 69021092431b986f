"""Shaping by how well the episode so far fits a sentence."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.envs.shaping import Potential, PotentialShaping, check_shapeable
from sb3_ext.errors import OptionError, did_you_mean
from sb3_ext.language.learned.models import Captioner, CaptionModel, LanguageModel, load_model
from sb3_ext.language.learned.trajectories import ActionTable
from sb3_ext.language.text import DEFAULT_SENTENCE_MODEL, plain_sentence
from sb3_ext.rules.schedules import ScheduleSpec
from sb3_ext.storage.snapshots import State

Instruction = str | Sequence[str] | Mapping[str, str]


class LanguageReward(PotentialShaping):
    """`PotentialShaping` whose potential is a language model's relatedness of the episode to an instruction.

    :param model: A folder made by `sb3-ext language train`, or a `LanguageModel`.
    :param instruction: One sentence, one for each env, or `{task name: sentence}` for a multi-task env.
    :param instruction_from: Instead, the env's attribute to read as each episode begins, such as `mission`.
    :param captioner: Instead of `model`: `minigrid`, or a function from one observation to a sentence.
    :param sentence_model: The sentence-transformers model that compares captions with the instruction.
    :param actions: The model's action, by name or number, for each of the env's. By default they match by name.
    """

    def __init__(
        self,
        venv: VecEnv,
        model: str | Path | LanguageModel | None = None,
        instruction: Instruction | None = None,
        coef: ScheduleSpec = 0.2,
        gamma: float = 0.99,
        *,
        instruction_from: str | None = None,
        captioner: str | Captioner | None = None,
        sentence_model: str | None = None,
        actions: ActionTable | None = None,
        total_timesteps: int | None = None,
        append_history: bool = False,
        enabled: bool = True,
    ) -> None:
        check_shapeable(venv, gamma)
        check_sources(model, captioner, sentence_model, instruction, instruction_from)
        if instruction_from and not venv.has_attr(instruction_from):
            raise OptionError("instruction_from", f"the env has no attribute {instruction_from!r}")
        fixed = None if instruction is None else _sentence_per_env(venv, instruction)
        if model is None:
            model = CaptionModel(captioner or "", sentence_model or DEFAULT_SENTENCE_MODEL)
        self.language_model = model if isinstance(model, LanguageModel) else load_model(model)
        super().__init__(
            venv,
            _Relatedness(venv, self.language_model, actions, fixed, instruction_from),
            coef,
            gamma,
            total_timesteps=total_timesteps,
            append_history=append_history,
            enabled=enabled,
        )


def check_sources(
    model: object, captioner: object, sentence_model: object, instruction: object, instruction_from: object
) -> None:
    """Check that the arguments give one model and one source of instructions."""
    if (model is None) == (captioner is None):
        raise OptionError("model", "give either model (a trained one's folder) or captioner")
    if sentence_model is not None and captioner is None:
        raise OptionError("sentence_model", "only a captioner uses it; a trained model names its own encoder")
    if (instruction is None) == (not instruction_from):
        raise OptionError("instruction", "give either instruction (a sentence) or instruction_from (an env attribute)")
    if instruction is not None:
        texts = list(instruction.values()) if isinstance(instruction, Mapping) else instruction
        for text in texts if isinstance(texts, list | tuple) and texts else [texts]:
            plain_sentence(text)


class _Relatedness(Potential):
    """The potential: the model's score of each env's episode against that env's sentence."""

    def __init__(
        self,
        venv: VecEnv,
        model: LanguageModel,
        actions: ActionTable | None,
        fixed: list[str] | None,
        attribute: str | None,
    ) -> None:
        self._venv, self._model, self._attribute = venv, model, attribute
        self._trajectory = model.follow(venv, actions)
        self._encode = lru_cache(maxsize=16384)(model.encode)
        self._sentences = [""] * venv.num_envs  # read from the envs at their first reset, unless fixed
        if fixed:
            self._set_sentences(fixed)

    def _set_sentences(self, sentences: list[str]) -> None:
        self._sentences = sentences
        if all(sentences):
            self._encoded = np.stack([self._encode(sentence) for sentence in sentences])

    def restart(self, slots: Sequence[int], observations: VecEnvObs) -> None:
        self._trajectory.restart(slots, observations)
        if self._attribute:
            for slot, text in zip(slots, self._venv.get_attr(self._attribute, slots), strict=True):
                self._sentences[slot] = plain_sentence(text, f"the env's {self._attribute!r}")
            self._set_sentences(self._sentences)

    def advance(self, actions: np.ndarray, observations: VecEnvObs) -> None:
        self._trajectory.advance(actions, observations)

    def __call__(self, observations: VecEnvObs) -> np.ndarray:
        return self._model.relatedness(self._trajectory.summaries(observations), self._encoded)

    def history(self) -> np.ndarray | None:
        return self._trajectory.history()

    def state_dict(self) -> State:
        return self._trajectory.state_dict() | {"sentences": list(self._sentences)}

    def load_state_dict(self, state: State) -> None:
        self._trajectory.load_state_dict(state)
        self._set_sentences([str(sentence) for sentence in state["sentences"]])


def _sentence_per_env(venv: VecEnv, instruction: Instruction) -> list[str]:
    if isinstance(instruction, Mapping):
        return [plain_sentence(instruction[task]) for task in _tasks(venv, instruction)]
    if not isinstance(instruction, list | tuple):
        return [plain_sentence(instruction)] * venv.num_envs
    if len(instruction) != venv.num_envs:
        raise OptionError("instruction", f"{len(instruction)} sentences for {venv.num_envs} envs")
    return [plain_sentence(text) for text in instruction]


def _tasks(venv: VecEnv, instructions: Mapping[str, str]) -> list[str]:
    if not venv.has_attr("task_name"):
        raise OptionError("instruction", "a sentence for each task needs a multi-task env")
    names = venv.get_attr("task_name")
    for name in instructions:
        if name not in names:
            raise OptionError(f"instruction.{name}", f"there is no such task.{did_you_mean(str(name), names)}")
    if missing := [name for name in names if name not in instructions]:
        raise OptionError("instruction", f"task {missing[0]!r} has no sentence")
    return names
