import pytest

from sb3_ext.errors import InputError
from sb3_ext.loading.files import find_run, locate

RUN = [
    "Env-v0.zip",
    "best_model.zip",
    "rl_model_900_steps.zip",
    "rl_model_1000_steps.zip",
    "Env-v0/args.yml",
    "Env-v0/vecnormalize.pkl",
    "Env-v0/best_vecnormalize.pkl",
    "Env-v0/rl_model_900_steps_vecnormalize.pkl",
]
HUB = ["ppo-Env-v0.zip", "train_eval_metrics.zip", "args.yml", "vec_normalize.pkl"]


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("names", "choice", "model", "statistics"),
    [
        (RUN, {}, "Env-v0.zip", "Env-v0/vecnormalize.pkl"),
        (RUN, {"best": True}, "best_model.zip", "Env-v0/best_vecnormalize.pkl"),
        (RUN, {"checkpoint": 900}, "rl_model_900_steps.zip", "Env-v0/rl_model_900_steps_vecnormalize.pkl"),
        (RUN, {"checkpoint": "last"}, "rl_model_1000_steps.zip", "Env-v0/vecnormalize.pkl"),
        (RUN[1:], {}, "rl_model_1000_steps.zip", "Env-v0/vecnormalize.pkl"),
        ([*RUN, "copy.zip"], {}, "Env-v0.zip", "Env-v0/vecnormalize.pkl"),
        (HUB, {}, "ppo-Env-v0.zip", "vec_normalize.pkl"),
        (["a_5_steps.zip", "a_vecnormalize_5_steps.pkl"], {}, "a_5_steps.zip", "a_vecnormalize_5_steps.pkl"),
        (["my_model.zip", "my_model_vecnormalize.pkl"], {}, "my_model.zip", "my_model_vecnormalize.pkl"),
        (["agent.zip", "other/args.yml", "other/vecnormalize.pkl"], {}, "agent.zip", None),
    ],
)
def test_a_model_comes_with_its_own_statistics(tmp_path, names, choice, model, statistics):
    files = locate(folder_of(tmp_path, names), **choice)
    assert (files.model, files.statistics) == (tmp_path / model, statistics and tmp_path / statistics)
    assert locate(files.model) == files


@pytest.mark.parametrize(
    ("names", "choice", "cause"),
    [
        ([], {}, "holds no model"),
        (["ppo/Env-v0_1/Env-v0.zip"], {}, "Did you mean .*Env-v0_1"),
        (["a.zip", "b.zip"], {}, "several models; name one: a.zip, b.zip"),
        (HUB, {"best": True}, "no best_model.zip"),
        (RUN, {"checkpoint": 5}, "those of 900, 1000 steps"),
        (RUN, {"checkpoint": 900, "best": True}, "either"),
    ],
)
def test_a_wrong_choice_says_what_there_is(tmp_path, names, choice, cause):
    with pytest.raises(InputError, match=cause):
        locate(folder_of(tmp_path, names), **choice)


def test_runs_are_found_by_number(tmp_path):
    uuid = "_01234567-89ab-cdef-0123-456789abcdef"
    folder_of(tmp_path, [f"ppo/{name}/x" for name in ("ALE-Pong-v5_2", "ALE-Pong-v5_10", f"ALE-Pong-v5_3{uuid}")])
    found = [find_run(tmp_path, "ppo", "ALE/Pong-v5", number).name for number in (0, 2, 3, -1)]
    assert found == ["ALE-Pong-v5_10", "ALE-Pong-v5_2", f"ALE-Pong-v5_3{uuid}", "ppo"]
    with pytest.raises(InputError, match="ALE-Pong-v5_4"):
        find_run(tmp_path, "ppo", "ALE/Pong-v5", 4)
