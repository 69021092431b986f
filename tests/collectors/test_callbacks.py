"""Our own callbacks are called only when they are due, and a user's on every step."""

import pytest
from stable_baselines3.common.callbacks import CallbackList, ConvertCallback

import sb3_ext
from sb3_ext.callbacks.periodic import EverySteps
from tests.toys import SMALL, OnStep, assert_same_weights, noise_env

BUILDERS = {
    "dqn": lambda: sb3_ext.DQN("MlpPolicy", noise_env(2), **SMALL),
    "ppo": lambda: sb3_ext.PPO("MlpPolicy", noise_env(2), n_steps=30, batch_size=20, seed=0, device="cpu"),
}
pytestmark = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


@pytest.fixture
def steps_with_a_call(monkeypatch):
    steps, on_step = set(), EverySteps.on_step

    def counted(callback):
        steps.add(callback.model.num_timesteps)
        return on_step(callback)

    monkeypatch.setattr(EverySteps, "on_step", counted)
    return steps


@pytest.mark.parametrize("period", [2, 14, 25, 1000])
def test_skipping_steps_changes_no_action_and_no_weight(build, period, tmp_path):
    def train(folder, *others):
        model, acted = build(), []
        every = EverySteps(period, 2, lambda: acted.append(model.num_timesteps))
        return model.learn(120, sb3_ext.Checkpointer(tmp_path / folder, [every, *others])), acted

    (scheduled, acted), (watched, acted_when_watched) = train("a"), train("b", OnStep(lambda _: None))
    assert acted == acted_when_watched == list(range(period // 2 * 2, 121, period // 2 * 2))
    assert_same_weights(scheduled, watched)


def test_our_callbacks_are_not_called_on_most_steps(build, steps_with_a_call, tmp_path):
    build().learn(120, sb3_ext.Checkpointer(tmp_path, [CallbackList([EverySteps(40, 2, lambda: None)])]))
    assert {40, 80, 120} <= steps_with_a_call <= {2, 40, 42, 62, 80, 82, 120}


class OwnCheckpointer(sb3_ext.Checkpointer):
    pass


@pytest.mark.parametrize("kind", ["callback", "function", "subclass", "patched"])
def test_anything_of_a_users_is_called_on_every_step(build, kind, steps_with_a_call, tmp_path):
    every = EverySteps(40, 2, lambda: None)
    if kind == "patched":
        every.on_rollout_end = lambda: None
    beside = {"callback": [OnStep(lambda _: None)], "function": [ConvertCallback(lambda *_: True)]}.get(kind, [])
    build().learn(120, OwnCheckpointer(tmp_path, [every]) if kind == "subclass" else [every, *beside])
    assert steps_with_a_call == set(range(2, 121, 2))


def test_a_due_callback_can_stop_training(build):
    assert build().learn(120, EverySteps(14, 2, lambda: False)).num_timesteps == 14
