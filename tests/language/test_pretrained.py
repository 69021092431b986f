"""The tests that load a real sentence-transformers model."""

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import LanguageReward
from sb3_ext.errors import InputError
from sb3_ext.language.instruction_observation import InstructionObservation
from sb3_ext.language.learned.data import Clip
from sb3_ext.language.learned.models import load_model, probe, save_model
from sb3_ext.language.learned.training import TrainingOptions, train_model
from sb3_ext.language.minigrid import OneHotView
from sb3_ext.language.text import DEFAULT_SENTENCE_MODEL, embed_sentences
from tests.language.toys import NAMES, Corridor, rows


@pytest.fixture(autouse=True, scope="module")
def sentence_model():
    try:
        embed_sentences(DEFAULT_SENTENCE_MODEL, ["hello"])
    except InputError as error:
        pytest.skip(str(error))


def test_a_users_captioner_shapes_by_meaning():
    def caption(observation):
        return "A puppy." if observation[0] > 0 else "A tax return."

    venv = LanguageReward(make_vec_env(Corridor, 4, seed=0), instruction="find the dog", captioner=caption, coef=1)
    starts = venv.reset()[:, 0]
    bonuses = venv.step(np.ones(4, int))[1]
    assert set(starts) > {0}
    assert (bonuses[starts == 0] > 0.2).all() and (np.abs(bonuses[starts != 0]) < 0.01).all()


@pytest.mark.parametrize("view", [OneHotView, lambda env: env])
def test_the_minigrid_captioner_works_beside_the_instruction_observation(view):
    inner = make_vec_env(lambda: InstructionObservation(view(gymnasium.make("BabyAI-GoToObjS4-v0"))), 2, seed=0)
    venv = LanguageReward(inner, captioner="minigrid", instruction_from="mission")
    venv.reset()
    potentials = [venv.step(np.zeros(2, int)) and venv.last_potentials for _ in range(4)]
    assert np.max(potentials) > 0.7 > 0.4 > np.min(potentials)


def test_a_pretrained_encoder_understands_words_that_it_was_not_trained_on(tmp_path):
    clips = [
        Clip("", r["text"], np.array(r["actions"]), None, NAMES, None, r["group"], str(i)) for i, r in enumerate(rows())
    ]
    save_model(train_model(clips, TrainingOptions(sentence_model=DEFAULT_SENTENCE_MODEL, steps=60)), tmp_path)
    _, left, right, _ = probe(load_model(tmp_path), "Stroll leftwards")
    assert left > 0.3 > -0.3 > right


@pytest.mark.parametrize(
    ("sentence", "word"),
    [("Get the key, then leave", "then"), ("Don't touch lava", "dont"), ("keep off it", "keep off")],
)
def test_a_caption_warns_of_order_and_negation(sentence, word):
    with pytest.warns(UserWarning, match=f"says '{word}'.*InstructionReward"):
        LanguageReward(make_vec_env(Corridor), instruction=sentence, captioner=str)


def test_any_failure_to_fetch_a_sentence_model_is_one_message(monkeypatch):
    class ReadTimeout(Exception):
        """As the hub's client raises it: no OSError, and with no text."""

    def time_out(*args, **kwargs):
        raise ReadTimeout

    monkeypatch.setattr("sentence_transformers.SentenceTransformer", time_out)
    with pytest.raises(InputError, match="cannot load the sentence model 'slow/model': ReadTimeout"):
        embed_sentences("slow/model", ["hello"])
