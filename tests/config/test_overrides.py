import pytest
from torch import nn

from sb3_ext.config.overrides import apply_overrides, parse_assignments, parse_expression
from sb3_ext.config.registry import import_class, resolve_names
from sb3_ext.errors import InputError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("-3", -3),
        ("true", True),
        ("False", False),
        ("off", False),
        ("None", None),
        ("-inf", -float("inf")),
        ("no.yml", "no.yml"),
        ("room#2", "room#2"),
        ("polyak", "polyak"),
        ("'a: b'", "a: b"),
        ("lin_0.001", "lin_0.001"),
        ("lin_1e-3", "lin_1e-3"),
        ("models/learn", "models/learn"),
        ("go left, then jump", "go left, then jump"),
        ("(1, 'episode')", (1, "episode")),
        ("[CartPole-v1, Acrobot-v1]", ["CartPole-v1", "Acrobot-v1"]),
        ("{type: polyak, tau: 0.01}", {"type": "polyak", "tau": 0.01}),
        ("dict(net_arch=dict(pi=[8],), activation_fn=nn.Tanh)", {"net_arch": {"pi": [8]}, "activation_fn": "nn.Tanh"}),
    ],
)
def test_values_as_people_type_them(text, value):
    assert parse_assignments([f"a.b:{text}"]) == {"a.b": value}


@pytest.mark.parametrize(
    "text",
    ["open('MARK', 'w')", "dict(a=open('MARK', 'w'))", "dict(**{})", "lambda: 0", "dict(a=[1] * 9)", "dict(a=1, a=2)"],
)
def test_expressions_are_never_evaluated(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for parse in (parse_expression, lambda text: parse_assignments([f"key:{text}"])):
        with pytest.raises(InputError):
            parse(text)
    assert not list(tmp_path.iterdir())


POLYAK = {"type": "polyak", "tau": 0.1}


@pytest.mark.parametrize(
    ("entry", "overrides", "expected"),
    [
        ({"tau": 1, "target_update_interval": 9}, {"target_update": "polyak"}, {"target_update": "polyak"}),
        ({"target_update": "polyak"}, {"target_update_interval": 9}, {"target_update_interval": 9}),
        ({"target_update": "polyak"}, {"target_update.tau": 0.1}, {"target_update": POLYAK}),
        ({"target_update_interval": 9}, {"target_update.tau": 0.1}, {"target_update": POLYAK}),
        ({}, {"target_update.tau": 0.1, "target_update": "polyak"}, {"target_update": POLYAK}),
        ({"target_update": POLYAK}, {"target_update.type": "hard"}, {"target_update": {"type": "hard"}}),
        ({}, {"tau": 1, "target_update": "hard"}, {"tau": 1, "target_update": "hard"}),  # for the constructor to refuse
        ({"exploration_fraction": 1}, {"exploration": "ucb"}, {"exploration": "ucb"}),
        ({"exploration": "ucb"}, {"exploration_fraction": 1}, {"exploration_fraction": 1}),
        (
            {"exploration_fraction": 1},
            {"exploration": "epsilon"},
            {"exploration_fraction": 1, "exploration": "epsilon"},
        ),
        ({"normalize": True}, {"normalize.norm_obs": False}, {"normalize": {"norm_obs": False}}),
        ({"a": {"b": [1, 2], "c": 3}}, {"a.b.1": 5}, {"a": {"b": [1, 5], "c": 3}}),
    ],
)
def test_overrides_replace_what_they_rival_and_keep_siblings(entry, overrides, expected):
    before = repr(entry)
    assert apply_overrides(entry, overrides, pinned=()) == expected
    assert repr(entry) == before


def test_a_pinned_setting_survives_a_change_of_type():
    changed = apply_overrides({"target_update": POLYAK}, {"target_update.type": "t_soft"}, {"target_update.tau"})
    assert changed == {"target_update": {"type": "t_soft", "tau": 0.1}}


def test_names_become_classes_and_other_text_stays():
    resolved = resolve_names({"activation_fn": "nn.Tanh", "layers": ["th.nn.ReLU"], "file": "gym.log", "mode": "a"})
    assert resolved == {"activation_fn": nn.Tanh, "layers": [nn.ReLU], "file": "gym.log", "mode": "a"}


@pytest.mark.parametrize(
    ("old", "name"),
    [
        ("utils.wrappers.DoneOnSuccessWrapper", "TruncatedOnSuccessWrapper"),
        ("rl_zoo.wrappers.FrameSkip", "FrameSkip"),
        ("gymnasium.wrappers.time_limit.TimeLimit", "TimeLimit"),
        ("gym.wrappers.gray_scale_observation.GrayScaleObservation", "GrayscaleObservation"),
    ],
)
def test_old_paths_find_todays_classes(old, name):
    assert import_class(old).__name__ == name
