import gymnasium
import numpy as np
import pytest

from sb3_ext.envs import zoo_wrappers
from sb3_ext.envs.diagnostic import register_velocity_masked_envs
from tests.runs.toy_envs import Reach, Walk


class Echo(gymnasium.Wrapper):
    """Pays the action that it is given."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(action[0]), *rest


def play(env, actions):
    env.reset(seed=0)
    return [env.step(np.array([action], np.float32)) for action in actions]


def rewards(wrapper, actions, **arguments):
    return [step[1] for step in play(wrapper(Echo(Walk(continuous=True)), **arguments), actions)]


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    assert rewards(zoo_wrappers.FrameSkip, [1, 0.5], skip=3) == [3, 1]


def test_delayed_rewards_are_all_paid():
    assert rewards(zoo_wrappers.DelayedRewardWrapper, [1] * 5, delay=2) == [0, 2, 0, 2, 1]


def test_smoothing_starts_from_zero():
    assert rewards(zoo_wrappers.ActionSmoothingWrapper, [1, 1, 0], smoothing_coef=0.5) == [0.5, 0.75, 0.375]


def test_noisy_actions_stay_within_bounds():
    np.random.seed(1)
    assert set(rewards(zoo_wrappers.ActionNoiseWrapper, [0] * 5, noise_std=1e6)) == {-1, 1}


def test_truncation_needs_successes_in_a_row():
    env = zoo_wrappers.TruncatedOnSuccessWrapper(Walk(continuous=True), reward_offset=2, n_successes=2)
    assert [(step[1], step[3]) for step in play(env, [0, 1, 0, 0])] == [(3, False)] * 3 + [(3, True)]


def test_history_is_observations_then_actions_oldest_first():
    env = zoo_wrappers.HistoryWrapper(Walk(continuous=True), horizon=3)
    first, second = (step[0] for step in play(env, [0.5, -1]))
    assert (first[:2].tolist(), first[6:].tolist()) == ([0, 0], [0, 0, 0.5])
    assert (second[0:6:2].tolist(), second[6:].tolist()) == ([0, 1, 2], [0, 0.5, -1])
    assert second in env.observation_space and not env.reset()[0][6:].any()


def test_history_of_a_goal_env_leaves_the_goals_alone():
    env = zoo_wrappers.HistoryWrapperObsDict(Reach())
    [(observation, *_)] = play(env, [0.5])
    start, now, *actions = observation["observation"]
    assert (now - start, actions) == (pytest.approx(0.5), [0, 0.5]) and observation["achieved_goal"] == now
    assert observation in env.observation_space


def test_velocities_are_hidden():
    register_velocity_masked_envs()
    masked, whole = (gymnasium.make(name).reset(seed=0)[0] for name in ("CartPoleNoVel-v1", "CartPole-v1"))
    assert masked.tolist() == [whole[0], 0, whole[2], 0]
