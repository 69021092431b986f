import sys
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import LanguageReward, make_multitask_env
from sb3_ext.errors import InputError
from sb3_ext.language.instruction_observation import InstructionObservation
from sb3_ext.language.learned.models import save_model
from sb3_ext.language.learned.trajectories import ATARI_ACTIONS, action_mapping
from tests.language.toys import SENTENCES, Corridor, toy_model

LEFT_TEXT, RIGHT_TEXT = SENTENCES


def corridors(n_envs=1, wrapper=None, **kwargs):
    return make_vec_env(Corridor, n_envs, seed=0, wrapper_class=wrapper, env_kwargs=kwargs)


def first_bonuses(venv, action):
    venv.reset()
    return venv.step(np.full(venv.num_envs, action))[1]


def test_the_first_step_is_shaped_by_each_envs_sentence():
    bonuses = first_bonuses(LanguageReward(corridors(2), toy_model(), SENTENCES, coef=0.5, gamma=0.9), action=1)
    assert -0.45 <= bonuses[0] < -0.3 and 0.3 < bonuses[1] <= 0.45


def test_case_and_punctuation_change_nothing():
    texts = [RIGHT_TEXT, "Walk, to the RIGHT!\r\n", "\ufeff“walk  to the right…”"]
    assert len(set(first_bonuses(LanguageReward(corridors(3), toy_model(), texts), 1).round(6))) == 1


def test_no_ops_do_not_dilute_the_frequencies():
    venv = LanguageReward(corridors(names=["NOOP", "JUMP"]), toy_model(), RIGHT_TEXT, gamma=1)
    assert first_bonuses(venv, 0)[0] == 0
    assert venv.step(np.array([1]))[1][0] != 0
    assert venv.step(np.array([0]))[1][0] == 0


@pytest.mark.parametrize(
    ("names", "table"), [(["right", "Left"], None), (["east", "west"], ["RIGHT", "left"]), (["east", "west"], [2, 1])]
)
def test_actions_map_by_name_or_by_table(names, table):
    assert first_bonuses(LanguageReward(corridors(names=names), toy_model(), RIGHT_TEXT, actions=table), 0)[0] > 0.15


def test_montezumas_eight_actions_are_found_among_ataris_eighteen():
    mapping = action_mapping(make_vec_env("sb3_ext/MontezumaTask-v0"), ATARI_ACTIONS, None)
    assert mapping[0] == [0, 1, 2, 3, 4, 5, 11, 12]


def test_each_episode_is_judged_by_its_own_mission_to_the_last_step():
    venv = LanguageReward(corridors(3, limit=1), toy_model(), instruction_from="mission")
    venv.reset()
    missions, agreed = [], []
    for _ in range(10):
        missions += venv.get_attr("mission")
        agreed += (venv.step(np.ones(3, int))[1] > 0).tolist()
    assert set(missions) == set(SENTENCES)
    assert agreed == [mission == RIGHT_TEXT for mission in missions]


def test_a_sentence_for_each_task():
    def tasks():
        return make_multitask_env({"a": Corridor, "b": partial(Corridor, ["NOOP", "RIGHT", "JUMP"])}, n_envs=2, seed=0)

    venv = LanguageReward(tasks(), toy_model(), {"b": RIGHT_TEXT, "a": LEFT_TEXT})
    assert np.sign(first_bonuses(venv, 1)).tolist() == [-1, 1, -1, 1]
    with pytest.raises(InputError, match="'b' has no sentence"):
        LanguageReward(tasks(), toy_model(), {"a": LEFT_TEXT})


def test_sentences_are_encoded_once_and_envs_scored_together(monkeypatch):
    model, encoded, batches = deepcopy(toy_model()), [], []
    monkeypatch.setattr(model, "encode", lambda text: encoded.append(text) or toy_model().encode(text))
    monkeypatch.setattr(model, "relatedness", lambda *x: batches.append(len(x[0])) or toy_model().relatedness(*x))
    venv = LanguageReward(corridors(4, limit=2), model, instruction_from="mission")
    venv.reset()
    for _ in range(10):
        venv.step(np.ones(4, int))
    assert sorted(encoded) == SENTENCES
    assert set(batches) == {4}


@pytest.mark.parametrize("wrapper", [None, InstructionObservation])
def test_the_observation_model_follows_the_state_and_never_sees_the_instruction(wrapper):
    venv = LanguageReward(corridors(2, wrapper), toy_model("observations"), SENTENCES)
    venv.reset()
    for _ in range(4):
        if venv.step(np.ones(2, int))[2][0]:
            assert venv.last_potentials[0] < -0.8
    assert venv.last_potentials[1] > 0


@pytest.mark.parametrize("kind", ["actions", "observations"])
def test_state_dict_continues_bit_for_bit(kind):
    def shaped(inner):
        options = {"instruction_from": "mission", "coef": "lin_1", "total_timesteps": 90, "append_history": True}
        return LanguageReward(inner, toy_model(kind), **options)

    actions = np.random.default_rng(0).integers(2, size=(30, 3))
    original = shaped(DummyVecEnv([Corridor] * 3))
    original.seed(0)
    original.reset()
    for row in actions[:11]:
        original.step(row)
    restored = shaped(deepcopy(original.venv))
    restored.load_state_dict(original.state_dict())
    for row in actions[11:]:
        np.testing.assert_equal(restored.step(row), original.step(row))


def test_loading_a_model_leaves_torchs_generator_alone(tmp_path):
    save_model(toy_model(), tmp_path)
    before = torch.get_rng_state()
    loaded = LanguageReward(corridors(), tmp_path, LEFT_TEXT)
    assert torch.equal(before, torch.get_rng_state())
    assert first_bonuses(loaded, 0) == first_bonuses(LanguageReward(corridors(), toy_model(), LEFT_TEXT), 0)


def test_an_instruction_outside_the_vocabulary_names_its_words(recwarn):
    LanguageReward(corridors(), toy_model(), "walk quickly to the left")
    assert not recwarn
    with pytest.warns(UserWarning, match="'gehe', 'nach'"):
        LanguageReward(corridors(), toy_model(), "Gehe nach left")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instruction": ""}, "empty"),
        ({"instruction": " ?! "}, "empty"),
        ({"instruction": 7}, "must be text"),
        ({"instruction": "go " * 1000}, "limit"),
        ({"instruction": None}, "either instruction"),
        ({"instruction": SENTENCES}, "2 sentences for 1 envs"),
        ({"instruction": {"a": "go"}}, "multi-task"),
        ({"instruction": None, "instruction_from": "quest"}, "no attribute 'quest'"),
        ({"model": "nowhere"}, "not a language model"),
        ({"captioner": "minigrid"}, "either model"),
        ({"model": None, "captioner": "minigird"}, "Did you mean 'minigrid'"),
        ({"sentence_model": "any"}, "only a captioner"),
        ({"actions": ["LEFT"]}, "list of 2"),
        ({"actions": ["LEFT", "RIHGT"]}, "Did you mean 'RIGHT'"),
        ({"venv": lambda: corridors(names=["a", "b", "c", "d"])}, "another action space"),
        ({"venv": lambda: make_vec_env("CartPole-v1")}, "another action space"),
        ({"venv": lambda: make_vec_env("Pendulum-v1")}, "discrete actions"),
        ({"venv": lambda: gymnasium.make("CartPole-v1")}, "make_vec_env"),
    ],
)
def test_bad_input(options, message):
    arguments = {"venv": corridors, "model": toy_model(), "instruction": LEFT_TEXT} | options
    with pytest.raises(InputError, match=message):
        LanguageReward(arguments.pop("venv")(), **arguments)


def test_a_model_for_other_observations_is_refused():
    with pytest.raises(InputError, match=r"another observation space: it reads 1 .* gives 4"):
        LanguageReward(make_vec_env("CartPole-v1"), toy_model("observations"), LEFT_TEXT)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"pip install 'sb3-ext\[language\]'"):
        LanguageReward(corridors(), instruction=LEFT_TEXT, captioner=str, sentence_model="any")
