"""The models that score an episode against a sentence: trained ones, with their files, and one that reads captions."""

import hashlib
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.language.instruction_observation import StateReader
from sb3_ext.language.learned.network import FrozenNetwork, PretrainedEncoder, RelatednessNetwork, WordEncoder
from sb3_ext.language.learned.trajectories import (
    ActionTable,
    MappedActionCounts,
    StatesSoFar,
    Trajectory,
    action_mapping,
    spearman,
)
from sb3_ext.language.minigrid import caption_view
from sb3_ext.language.text import embed_sentences, plain_sentence
from sb3_ext.storage.files import atomic_write
from sb3_ext.storage.imports import import_object, is_import_path
from sb3_ext.storage.records import read_text

FORMAT = 1
MAX_OBSERVATION_SIZE = 8192
Kind = Literal["actions", "observations"]
Recipe = Literal["swapped", "paper"]
CARD, WEIGHTS = "model.json", "weights.safetensors"
PROBE_SAMPLES = 5000


class LanguageModel(ABC):
    """Scores how well an episode so far fits a sentence."""

    kind: str  # what it reads: actions, observations or captions

    @abstractmethod
    def follow(self, venv: VecEnv, actions: ActionTable | None) -> Trajectory:
        """Make the memory that the model needs of `venv`'s episodes. Refuses an env that it was not made for."""

    @abstractmethod
    def encode(self, sentence: str) -> np.ndarray:
        """Encode one plain sentence. Alone, so that its vector never depends on the rest of a batch."""

    @abstractmethod
    def relatedness(self, summaries: np.ndarray, sentences: np.ndarray) -> np.ndarray:
        """Score each row of `Trajectory.summaries` against that of the encoded sentences, from -1 to 1."""


# Trained models, on action frequencies or on observations


class ModelCard(BaseModel):
    """Everything about a trained model except its weights."""

    format: int = FORMAT
    kind: Kind
    recipe: Recipe = "swapped"
    action_names: list[str] = []
    action_shares: list[Annotated[float, Field(ge=0, le=1)]] = []  # of the training data
    observation_size: int = Field(default=0, ge=0, le=MAX_OBSERVATION_SIZE)
    sentence_model: str | None = None
    vocabulary: list[str] = []
    text_size: int = Field(ge=1, le=8192)
    held_out: dict[str, float] = {}
    weights_sha256: str = ""

    def counted_actions(self) -> np.ndarray:
        """Mark the actions that count. People mostly idle and agents do not, so only the paper counts no-ops."""
        return np.array([self.recipe == "paper" or name.upper() != "NOOP" for name in self.action_names])

    def build_network(self) -> RelatednessNetwork:
        n_features = 2 * (len(self.action_names) if self.kind == "actions" else self.observation_size)
        if self.sentence_model:
            return RelatednessNetwork(n_features, PretrainedEncoder(self.sentence_model, self.text_size))
        return RelatednessNetwork(n_features, WordEncoder(self.vocabulary, self.text_size))


def frequency_features(counts: np.ndarray) -> np.ndarray:
    """Frequencies and their roots, which bring out an action that is brief but telling, such as a jump."""
    frequencies = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-6)
    return np.concatenate([frequencies, np.sqrt(frequencies)], axis=1, dtype=np.float32)


class TrainedModel(LanguageModel):
    """A classifier that `train_model` made. Its potential is p(related) - p(unrelated)."""

    def __init__(self, card: ModelCard, network: RelatednessNetwork) -> None:
        self.card, self.kind = card, card.kind
        self.network = network.eval()
        self._frozen = FrozenNetwork(network, takes_counts=card.kind == "actions")

    def follow(self, venv: VecEnv, actions: ActionTable | None) -> Trajectory:
        if self.kind == "actions":
            counted = self.card.counted_actions()
            mapping = action_mapping(venv, self.card.action_names, actions)
            tables = [{own: known for own, known in enumerate(table) if counted[known]} for table in mapping]
            return MappedActionCounts(venv, tables, len(counted))
        if actions is not None:
            raise OptionError("actions", "this model reads observations, not actions")
        states = StatesSoFar(venv)
        if states.size != self.card.observation_size:
            raise InputError(
                f"the language model was made for another observation space: it reads {self.card.observation_size} "
                f"numbers and the env gives {states.size}. Wrap the env as it was wrapped for the demonstrations."
            )
        return states

    def encode(self, sentence: str) -> np.ndarray:
        text = self.network.text
        if isinstance(text, WordEncoder):
            unknown = [word for word in sentence.split() if word not in text.word_ids]
            if 2 * len(unknown) > len(sentence.split()):
                listed = ", ".join(map(repr, dict.fromkeys(unknown)))
                warnings.warn(f"most of the instruction is outside the model's vocabulary: {listed}", stacklevel=2)
        with torch.no_grad():
            return text(text.prepare([sentence]))[0].numpy()

    def relatedness(self, summaries: np.ndarray, sentences: np.ndarray) -> np.ndarray:
        return self._frozen.potentials(summaries, sentences)


def probe(model: TrainedModel, instruction: str) -> np.ndarray:
    """Find which actions a sentence rewards: the rank correlation of the potential with each action's frequency.

    The frequencies are those of random policies that favour the actions that are common in the training data.
    """
    if model.kind != "actions":
        raise InputError("this model reads observations, not actions; ShapingLogger logs the correlation in training")
    sentence = model.encode(plain_sentence(instruction))
    weights = np.sqrt(model.card.action_shares)
    frequencies = np.random.default_rng(0).dirichlet(0.02 + 3 * weights / weights.sum(), PROBE_SAMPLES)
    counted = (frequencies * model.card.counted_actions()).astype(np.float32)
    potentials = model.relatedness(counted, np.tile(sentence, (PROBE_SAMPLES, 1)))
    return spearman(potentials, frequencies)


# A trained model as a folder of JSON and safetensors. Loading one executes nothing.


def save_model(model: TrainedModel, folder: str | Path) -> None:
    """Write the model's card and weights into `folder`."""
    weights = safetensors.torch.save(model.network.state_dict())
    card = model.card.model_copy(update={"weights_sha256": hashlib.sha256(weights).hexdigest()})
    with atomic_write(Path(folder, CARD)) as card_file, atomic_write(Path(folder, WEIGHTS)) as weights_file:
        card_file.write(card.model_dump_json(indent=1).encode())
        weights_file.write(weights)


def load_model(folder: str | Path) -> TrainedModel:
    """Read the model that `save_model` wrote into `folder`."""
    folder = Path(folder).expanduser()
    if not (folder / CARD).is_file():
        raise InputError(f"{folder} is not a language model (it has no {CARD}); make one with 'sb3-ext language train'")
    try:
        return _read_model(folder)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"the language model {folder} is damaged: {' '.join(str(error).split()):.200}") from error


def _read_model(folder: Path) -> TrainedModel:
    fields = json.loads(read_text(folder / CARD))
    if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
        raise InputError(f"{folder} has model format {fields['format']!r}; this version of sb3-ext reads {FORMAT}")
    card = ModelCard.model_validate(fields)
    weights = (folder / WEIGHTS).read_bytes()
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise ValueError(f"{WEIGHTS} does not match the checksum in {CARD}")
    with torch.random.fork_rng(devices=[]):  # building a network must not move the agent's random numbers
        network = card.build_network()
    network.load_state_dict(safetensors.torch.load(weights))
    return TrainedModel(card, network)


# A model that needs no training data

Captioner = Callable[[Any], str]
CAPTIONERS: dict[str, Captioner] = {"minigrid": caption_view}
_ORDER_AND_NEGATION = re.compile(
    r"\b(?:then|after|afterwards|before|once|first|finally|until"
    r"|not|dont|never|no|avoid|avoiding|without|away from|(?:keep|stay) (?:off|out))\b"
)


class CaptionModel(LanguageModel):
    """Describes the state in words. Its potential is the cosine between that caption and the instruction."""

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

    def _embed_caption(self, state: object) -> np.ndarray:
        return self._embed(plain_sentence(self._captioner(state), "the captioner's caption"))


class _Captions(Trajectory):
    """The embedded caption of each env's present state."""

    def __init__(self, reader: StateReader, embed_caption: Callable[[object], np.ndarray]) -> None:
        self._reader = reader
        self._embed_caption = embed_caption

    def summaries(self, observations: VecEnvObs) -> np.ndarray:
        return np.stack([self._embed_caption(state) for state in self._reader.states(observations)])


def _find_captioner(captioner: str | Captioner) -> Captioner:
    found: object = captioner
    if isinstance(captioner, str):
        found = import_object(captioner) if is_import_path(captioner) else CAPTIONERS.get(captioner)
    if not callable(found):
        hint = did_you_mean(str(captioner), CAPTIONERS)
        raise OptionError("captioner", f"expected minigrid, a function or its import path, not {captioner!r}.{hint}")
    return found
