"""`Masked` fails on any illegal action, so learning on it at all checks warm-up and exploration."""

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

import sb3_ext
from sb3_ext.errors import InputError
from tests.toys import SMALL, Masked, Noise, learn_from, noise_env, set_outputs

ENGINES = ["torch", "fused"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("double", [False, True])
def test_the_target_takes_the_best_legal_action_of_the_windows_last_state(engine, double):
    options = {"learning_starts": 999, "gamma": 1, "n_steps": 2, "double": double, "engine": engine}
    model = sb3_ext.DQN("MlpPolicy", noise_env(2, Masked), **SMALL | options).learn(200)
    for network in (model.q_net, model.q_net_target):
        set_outputs(network, [30.0, 20.0, 10.0])
    batch = model.replay_buffer.gather(np.arange(200))
    learn_from(model, batch)
    best = np.where(batch.next_observations[:, 0] == 0, 20, 30) * (1 - batch.terminals)
    expected = abs(batch.rewards + best - (30 - 10 * batch.actions[:, 0]))
    np.testing.assert_allclose(model._learners.current.details().td_errors[:, 0], expected, atol=1e-5)
    assert model.replay_buffer.timeouts.sum() > 5
    assert batch.weights.all()


@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.MultiDiscrete([3, 2])])
@pytest.mark.parametrize("deterministic", [False, True])
def test_evaluation_with_sb3_contribs_convention(actions, deterministic):
    model = sb3_ext.DQN("MlpPolicy", noise_env(2, Masked, actions=actions), exploration_final_eps=0.5, **SMALL).learn(
        40
    )
    returns, _ = evaluate_policy(model, model.env, 20, deterministic, return_episode_rewards=True)
    assert len(returns) == 20


def test_a_final_mask_that_cannot_be_read_leaves_the_transition_out():
    env = SubprocVecEnv([Masked, lambda: sb3_ext.RecordFinalMask(Masked())], start_method="fork")
    buffer = sb3_ext.DQN("MlpPolicy", env, **SMALL).learn(200).replay_buffer
    env.close()
    weights = buffer.gather(np.arange(200)).weights.reshape(100, 2)
    assert buffer.timeouts.any(axis=0).all()
    assert (weights[:, 0] == 1 - buffer.timeouts[:, 0]).all()
    assert weights[:, 1].all()


class Stuck(Masked):
    def action_masks(self):
        return super().action_masks() & (self.steps < 3)


def test_no_legal_action_names_the_env():
    with pytest.raises(InputError, match=r"env \d \(Stuck\): action_masks\(\) allows no action"):
        sb3_ext.DQN("MlpPolicy", noise_env(2, Stuck), **SMALL).learn(100)


@pytest.mark.parametrize(
    ("mask", "message"), [([False] * 3, "allows no action for env 0"), ([True] * 2, "has 3 entries")]
)
def test_predict_refuses_a_bad_mask(mask, message):
    with pytest.raises(InputError, match=message):
        sb3_ext.DQN("MlpPolicy", noise_env(), **SMALL).predict(np.zeros(3), action_masks=np.array(mask))


def test_masks_that_arrive_with_set_env_are_followed_and_the_buffer_is_kept():
    model = sb3_ext.DQN("MlpPolicy", noise_env(env=Noise), **SMALL).learn(20)
    model.set_env(noise_env(env=Masked))
    legal = model.learn(40).replay_buffer.gather(np.arange(60)).next_legal
    assert legal[:20].all()
    assert not legal[20:].all(axis=-1).any()
