"""A model that needs no training data: describe the state in words and compare that with the instruction."""

import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.errors import OptionError, did_you_mean
from sb3_ext.language.actions import ActionTable
from sb3_ext.language.instruction_observation import StateReader
from sb3_ext.language.minigrid import caption_view
from sb3_ext.language.model import LanguageModel
from sb3_ext.language.sentence_model import embed_sentences
from sb3_ext.language.text import plain_sentence
from sb3_ext.language.trajectories import Trajectory
from sb3_ext.storage.imports import import_object, is_import_path

Captioner = Callable[[Any], str]
CAPTIONERS: dict[str, Captioner] = {"minigrid": caption_view}
_ORDER_AND_NEGATION = re.compile(
    r"\b(?:then|after|afterwards|before|once|first|finally|until"
    r"|not|dont|never|no|avoid|avoiding|without|away from|(?:keep|stay) (?:off|out))\b"
)


class CaptionModel(LanguageModel):
    """The potential is the cosine between the caption and the instruction."""

    kind = "captions"

    def __init__(self, captioner: str | Captioner, sentence_model: str) -> None:
        self._captioner = _find_captioner(captioner)
        self._embed = lru_cache(maxsize=16384)(lambda sentence: embed_sentences(sentence_model, [sentence])[0])

    def follow(self, venv: VecEnv, actions: ActionTable | None) -> Trajectory:
        if actions is not None:
            raise OptionError("actions", "a captioner reads observations, not actions")
        return _Captions(StateReader(venv), self._embed_caption)

    def encode(self, sentence: str) -> np.ndarray:
        if needs_a_plan := _ORDER_AND_NEGATION.findall(sentence):
            warnings.warn(
                f"the instruction says {needs_a_plan[0]!r}, but a caption's likeness to it follows neither order nor "
                "negation. InstructionReward does: in YAML, give `language` its `events` (see docs/language.md).",
                stacklevel=2,
            )
        return self._embed(sentence)

    def relatedness(self, summaries: np.ndarray, sentences: np.ndarray) -> np.ndarray:
        return (summaries * sentences).sum(axis=1)

    def _embed_caption(self, state: Any) -> np.ndarray:
        return self._embed(plain_sentence(self._captioner(state), "the captioner's caption"))


class _Captions(Trajectory):
    def __init__(self, reader: StateReader, embed_caption: Callable[[Any], np.ndarray]) -> None:
        self._reader = reader
        self._embed_caption = embed_caption

    def summaries(self, observations: Any) -> np.ndarray:
        return np.stack([self._embed_caption(state) for state in self._reader.states(observations)])


def _find_captioner(captioner: str | Captioner) -> Captioner:
    found: Any = captioner
    if isinstance(captioner, str):
        found = import_object(captioner) if is_import_path(captioner) else CAPTIONERS.get(captioner)
    if not callable(found):
        hint = did_you_mean(str(captioner), CAPTIONERS)
        raise OptionError("captioner", f"expected minigrid, a function or its import path, not {captioner!r}.{hint}")
    return found
