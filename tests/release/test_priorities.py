"""A transition's priority is its own loss to the power alpha, for a distribution, and its TD error for a scalar.

The networks ignore the observation: their outputs are their last biases. With gamma 1/2, the transitions are

    A: action 0, reward 1/2          B: action 1, reward -1/2, terminal          C: action 1, reward -1

The target network prefers action 1. The online network prefers action 0, which `double` therefore follows.
"""

import numpy as np
import pytest
import torch
from stable_baselines3.common.logger import Logger

import sb3_ext
from tests.release.state import priorities

pytestmark = pytest.mark.parametrize("engine", ["torch", "fused"])

LN2 = np.log(2)
TRANSITIONS = [(0, 0.5, False), (1, -0.5, True), (1, -1.0, False)]

CATEGORICAL = {"type": "categorical", "n_atoms": 3, "v_min": -1, "v_max": 1}
ONLINE_LOGITS = np.log([[1 / 4, 1 / 4, 1 / 2], [1 / 2, 1 / 4, 1 / 4]])  # in bits, -log p is (2, 2, 1) and (1, 2, 2)
TARGET_LOGITS = np.log([[1 / 2, 1 / 4, 1 / 4], [1 / 4, 1 / 4, 1 / 2]])

QUANTILE = {"type": "quantile", "n_quantiles": 2}  # at the levels 1/4 and 3/4
ONLINE_QUANTILES = np.array([[0.0, 2.0], [-1.0, 1.0]])
TARGET_QUANTILES = np.array([[-4.0, 0.0], [0.0, 4.0]])


def errors_after_an_update(engine, online, target, **options):
    """The priorities of A, B and C, with the power alpha undone."""
    model = sb3_ext.DQN(
        "MlpPolicy",
        "CartPole-v1",
        gamma=0.5,
        learning_rate=0.1,
        buffer_size=4,
        replay={"type": "prioritized", "alpha": 0.5, "beta": 1.0},
        policy_kwargs={"net_arch": [4]},
        engine=engine,
        seed=0,
        device="cpu",
        **options,
    )
    model.set_logger(Logger(None, []))
    with torch.no_grad():
        for network, outputs in [(model.q_net, online), (model.q_net_target, target)]:
            *others, bias = network.parameters()
            bias.copy_(torch.tensor(outputs).reshape(bias.shape))
            for weights in others:
                weights.zero_()
    observation = np.ones((1, 4), np.float32)
    for action, reward, done in TRANSITIONS:
        model.replay_buffer.add(
            observation, observation, np.array([action]), np.array([reward]), np.array([done]), [{}]
        )
    # The importance weights then differ, and must not enter a priority. 32 stratified draws reach all three.
    model.replay_buffer.update_priorities(np.arange(3), np.array([4.0, 9.0, 25.0]))
    model.train(gradient_steps=1, batch_size=32)
    assert model.active_engine == engine
    return priorities(model.replay_buffer)[0, :3] ** 2


@pytest.mark.parametrize(
    ("double", "bits"),
    [
        # Projected on (-1, 0, 1), the targets are A (0, 3/8, 5/8), B (1/2, 1/2, 0) and C (3/4, 1/4, 0).
        (False, [2 * 3 / 8 + 5 / 8, 1 / 2 + 2 / 2, 3 / 4 + 2 / 4]),
        # From action 0 they are A (0, 5/8, 3/8) and C (7/8, 1/8, 0).
        (True, [2 * 5 / 8 + 3 / 8, 1 / 2 + 2 / 2, 7 / 8 + 2 / 8]),
    ],
)
def test_categorical_is_the_cross_entropy(engine, double, bits):
    errors = errors_after_an_update(engine, ONLINE_LOGITS, TARGET_LOGITS, distribution=CATEGORICAL, double=double)
    assert errors == pytest.approx(LN2 * np.array(bits), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # The targets are A (1/2, 5/2), B (-1/2, -1/2) and C (-1, 1). Each term is one quantile's mean over them: A's
        # first has the errors 1/2 and 5/2, whose Huber losses 1/8 and 2 both weigh 1/4, which gives 17/64.
        ({}, [17 / 64 + 11 / 64, 1 / 32 + 8 / 32, 3 / 16 + 3 / 16]),
        # From action 0 they are A (-3/2, 1/2) and C (-3, -1).
        ({"double": True}, [25 / 64 + 32 / 64, 1 / 32 + 8 / 32, 9 / 16 + 10 / 16]),
        # Errors up to 2 are squared, and the sum is divided by delta.
        ({"loss": {"type": "huber", "delta": 2}}, [(25 + 12) / 64 / 2, (1 + 9) / 32 / 2, (1 + 1) / 4 / 2]),
    ],
)
def test_quantile_is_the_quantile_huber_loss(engine, options, expected):
    errors = errors_after_an_update(engine, ONLINE_QUANTILES, TARGET_QUANTILES, distribution=QUANTILE, **options)
    assert errors == pytest.approx(expected, rel=1e-5)


def test_an_ensemble_takes_the_mean_of_its_heads(engine):
    """The second head is uniform, so its cross-entropy is ln 3 whatever its target."""
    online, target = (np.stack([logits, np.zeros((2, 3))]) for logits in (ONLINE_LOGITS, TARGET_LOGITS))
    errors = errors_after_an_update(engine, online, target, distribution=CATEGORICAL, n_heads=2)
    assert errors == pytest.approx((LN2 * np.array([11 / 8, 3 / 2, 5 / 4]) + np.log(3)) / 2, rel=1e-5)


def test_scalar_is_the_absolute_td_error_and_not_its_loss(engine):
    """The targets are A 3/2, B -1/2 and C 0."""
    errors = errors_after_an_update(engine, np.array([1.0, -3.0]), np.array([-2.0, 2.0]))
    assert errors == pytest.approx([1 / 2, 5 / 2, 3], rel=1e-5)
