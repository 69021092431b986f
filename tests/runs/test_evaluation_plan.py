"""An entry's `evaluation` key, in a run and in `sb3-ext evaluate`."""

import json

import numpy as np
import pytest

from sb3_ext import Run, load_config
from sb3_ext.cli import main
from sb3_ext.config import EnvRecipe
from sb3_ext.errors import InputError
from sb3_ext.runs.evaluation import task_scales

# It never learns, and its own exploration is all random.
ENTRY = {"n_timesteps": 12, "n_envs": 1, "buffer_size": 20, "engine": "torch", "exploration_final_eps": 1}


def train(folder, evaluation, **settings):
    overrides = ENTRY | {"evaluation": evaluation}
    config = load_config("dqn", "CartPole-v1", None, overrides, log_folder=folder, seed=0, verbose=0, **settings)
    return Run(config).train()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return train(tmp_path_factory.mktemp("logs"), {"steps": 150, "epsilon": 1}, eval_freq=2)


def test_periodic_and_final_evaluations_follow_it(result):
    for evaluation in [result.final, *(evaluation for _, evaluation in result.evaluations)]:
        assert sum(evaluation.action_counts) == 150 >= sum(evaluation.lengths)
        assert evaluation.action_shares == pytest.approx([0.5, 0.5], abs=0.15)


def test_evaluations_with_fewer_episodes_are_padded_in_the_file(result):
    stored = np.load(result.folder.path / "evaluations.npz")
    assert np.isnan(stored["results"]).any() and stored["results"].shape == stored["ep_lengths"].shape
    np.testing.assert_allclose(np.nanmean(stored["results"], axis=1), stored["scores"])


def test_the_command_follows_it_until_flags_say_otherwise(result, capsys):
    def evaluate(*flags):
        assert main(["evaluate", str(result.folder.path), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert evaluate() == evaluate("--steps", "150", "--epsilon", "1") != evaluate("--epsilon", "0")
    assert evaluate("--epsilon", "0") == evaluate("--deterministic")
    assert evaluate("--episodes", "2")["episodes"] == 2


def test_eval_episodes_replaces_the_steps(tmp_path):
    assert len(train(tmp_path, {"steps": 1000}, eval_episodes=2).final.returns) == 2


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [({"step": 5}, "Did you mean 'steps'"), ({"epsilon": 2}, "evaluation.epsilon"), (5, "evaluation: should be a")],
)
def test_a_wrong_one_is_named(tmp_path, evaluation, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, evaluation)


def test_a_task_may_state_its_random_return():
    [scale] = task_scales(EnvRecipe.from_entry("one", {"tasks": {"CartPole-v1": {"random_return": 75}}}))
    assert scale.score(275) == 0.5
