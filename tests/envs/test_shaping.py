from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_ext import PotentialShaping
from sb3_ext.errors import InputError, NonFiniteError, OptionError
from sb3_ext.language.learned.trajectories import ActionCounts
from tests.language.toys import Corridor

RIGHT = np.array([1])


def corridors(n_envs=1, seed=0, **kwargs):
    return make_vec_env(Corridor, n_envs, seed=seed, env_kwargs=kwargs)


def position(observations):
    return observations[:, 0]


@given(
    table=st.lists(st.floats(-5, 5), min_size=7, max_size=7),
    n_envs=st.integers(1, 4),
    gamma=st.floats(0.5, 1),
    start=st.floats(0, 2),
    end=st.none() | st.floats(0, 2),
    seed=st.integers(0, 1000),
)
def test_discounted_shaping_sums_to_minus_the_start_potential(table, n_envs, gamma, start, end, seed):
    def potential(observations):
        return np.take(table, observations[:, 0].astype(int) + 3)

    coef = start if end is None else {"type": "linear", "start": start, "end": end, "duration": 100}
    venv = PotentialShaping(corridors(n_envs, seed), potential, coef, gamma)
    expected = -start * potential(venv.reset())
    sums, discounts, episodes = np.zeros(n_envs), np.ones(n_envs), 0
    for step, actions in enumerate(np.random.default_rng(seed).integers(2, size=(80, n_envs)), 1):
        observations, rewards, dones, infos = venv.step(actions)
        sums += discounts * (rewards - [info.get("episode", {"r": 0})["r"] for info in infos])
        discounts *= gamma
        np.testing.assert_allclose(sums[dones], expected[dones], atol=1e-4)
        coef_now = start if end is None else np.interp(step * n_envs, [0, 100], [start, end])
        expected[dones] = -coef_now * potential(observations)[dones]
        sums[dones], discounts[dones] = 0, 1
        episodes += dones.sum()
    assert episodes > n_envs


def test_a_misleading_potential_leaves_the_optimal_policy_alone():
    def solve(coef):
        """Value iteration on the rewards that the wrapper really pays."""
        venv = PotentialShaping(corridors(), lambda observations: -3 * position(observations), coef, gamma=0.9)
        transitions, state = {}, venv.reset()[0, 0]
        for action in np.random.default_rng(0).integers(2, size=300):
            observations, rewards, dones, _ = venv.step(np.array([action]))
            transitions[int(state) + 2, action] = rewards[0], int(observations[0, 0]) + 2, dones[0]
            state = observations[0, 0]
        q = np.zeros((5, 2))
        for _, (key, (reward, arrival, done)) in product(range(200), transitions.items()):
            q[key] = reward + 0.9 * q[arrival].max() * (not done)
        return q, transitions

    (plain, _), (shaped, transitions) = solve(0), solve(1)
    assert transitions[2, 0][0] > 0 > transitions[2, 1][0]  # each step, it pays for going the wrong way
    assert plain.argmax(axis=1).tolist() == shaped.argmax(axis=1).tolist() == [1] * 5
    np.testing.assert_allclose(shaped, plain + 3 * np.arange(-2, 3)[:, None], atol=1e-5)


@pytest.mark.parametrize("form", ["box", "dict", "tuple"])
def test_truncation_uses_the_true_last_observation(form):
    box = Corridor.observation_space
    pack, unpack, space = {
        "box": (lambda x: x, lambda x: x, box),
        "dict": (lambda x: {"x": x}, lambda x: x["x"], spaces.Dict({"x": box})),
        "tuple": (lambda x: (x,), lambda x: x[0], spaces.Tuple([box])),
    }[form]
    inner = DummyVecEnv([lambda: gymnasium.wrappers.TransformObservation(Corridor(limit=1), pack, space)])
    venv = PotentialShaping(inner, lambda observations: position(unpack(observations)), coef=2, gamma=0.5)
    venv.seed(0)
    start = unpack(venv.reset())[0, 0]
    for _ in range(10):
        observations, rewards, _, _ = venv.step(RIGHT)
        assert rewards[0] == 2 * (0.5 * (start + 1) - start)
        start = unpack(observations)[0, 0]
        assert abs(start) <= 1


def test_the_replay_buffer_holds_the_shaped_reward_under_vecnormalize():
    venv = VecNormalize(PotentialShaping(corridors(2), position, coef=0.5, gamma=0.9), norm_obs=False)
    buffer = DQN("MlpPolicy", venv, buffer_size=100, learning_starts=100, seed=0).learn(96).replay_buffer
    before, after, done = buffer.observations[:48, :, 0], buffer.next_observations[:48, :, 0], buffer.dones[:48]
    assert done.any()
    np.testing.assert_allclose(buffer.rewards[:48], (after == 3) + 0.5 * (0.9 * after * (1 - done) - before), atol=1e-6)


@pytest.mark.parametrize("between", [lambda venv: venv, lambda venv: VecFrameStack(venv, 2)])
def test_shaping_outside_vecnormalize_is_refused(between):
    with pytest.raises(InputError, match="inside VecNormalize"):
        PotentialShaping(between(VecNormalize(corridors())), position)


def test_true_and_shaped_returns_are_kept_apart():
    class GoRight:
        def predict(self, observations, **_):
            return RIGHT, None

    venv = PotentialShaping(corridors(), lambda observations: np.full(1, 10.0), gamma=1)
    assert evaluate_policy(GoRight(), venv, 3) == (1, 0)
    info = next(infos[0] for _, _, dones, infos in map(venv.step, [RIGHT] * 5) if dones[0])
    assert (info["episode"]["r"], info["true_return"], info["shaped_return"]) == (1, 1, -9)


def test_history_reaches_the_observation_and_the_terminal_observation():
    inner = corridors(names=["UP", "DOWN"], limit=3)
    venv = PotentialShaping(inner, ActionCounts(inner), append_history=True, enabled=False)
    assert venv.reset()[0, 1:].tolist() == [0, 0, 1]
    assert venv.step(RIGHT)[0][0, 1:].tolist() == [0, 1, 0.5]
    venv.step(np.array([0]))
    observations, _, _, infos = venv.step(RIGHT)
    np.testing.assert_allclose(infos[0]["terminal_observation"][1:], [1 / 3, 2 / 3, 1 / 4])
    assert observations[0, 1:].tolist() == [0, 0, 1]
    assert observations[0] in venv.observation_space


@pytest.mark.parametrize("coef", ["lin_2", lambda progress_remaining: 2 * progress_remaining])
def test_a_schedule_can_follow_progress(coef):
    venv = PotentialShaping(corridors(2), position, coef, total_timesteps=8)
    venv.reset()
    venv.step(np.array([0, 1]))
    assert venv.current_coef == 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coef": "lin_1"}, "total_timesteps"),
        ({"coef": float("nan")}, "coef"),
        ({"coef": {"type": "linear", "start": 1, "duration": 5, "clock": "gradient_steps"}}, "coef.clock"),
        ({"gamma": 1.5}, "gamma"),
        ({"append_history": True}, "no history"),
        ({"potential": 3}, "function"),
        ({"potential": lambda observations: 1.0}, "1 values for 2 envs"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OptionError, match=message):
        PotentialShaping(corridors(2), **{"potential": position} | options).reset()


def test_a_non_finite_potential_stops_training():
    with pytest.raises(NonFiniteError, match="potential"):
        PotentialShaping(corridors(), lambda observations: [np.nan]).reset()
