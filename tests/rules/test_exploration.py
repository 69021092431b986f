import math

import numpy as np
import pytest

from sb3_ext.policies.explorer import Explorer
from sb3_ext.rules.exploration import ENTROPY, EXPLORATIONS, GREEDY, RANDOM, Exploration, consensus
from sb3_ext.rules.schedules import Clocks
from sb3_ext.rules.validation import build_choice

N_ENVS = 4000


class Worst(Exploration):
    def scores(self, q_values, episode_heads):
        return -q_values.mean(axis=1)


def explore(choice, q_by_head, legal=(True, True, True), head=0):
    np.random.seed(0)
    rule = build_choice("x", choice, EXPLORATIONS, Exploration)
    explorer = Explorer(rule, np.zeros(N_ENVS, int), [], np.ones((1, 1, 3), bool))
    explorer.reschedule(Clocks())
    q_values = np.tile(np.float32(q_by_head)[None, :, None], (N_ENVS, 1, 1, 1))
    return explorer, explorer.collect(q_values, np.tile(legal, (N_ENVS, 1, 1)), np.full(N_ENVS, head))


@pytest.mark.parametrize(
    ("choice", "q_by_head", "legal", "expected"),
    [
        ("greedy", [[1, 3, 2]], [True] * 3, [0, 1, 0]),
        ({"type": "epsilon", "epsilon": 0.3}, [[1, 3, 2]], [True] * 3, [0.1, 0.8, 0.1]),
        ({"type": "epsilon", "epsilon": 0.3}, [[1, 3, 2]], [True, False, True], [0.15, 0, 0.85]),
        ({"type": "boltzmann", "temperature": 2}, [[0, 2 * math.log(3), 99]], [True, True, False], [0.25, 0.75, 0]),
        ({"type": "boltzmann", "temperature": 1e-9}, [[1e6, 0, -1e6]], [True] * 3, [1, 0, 0]),
        ("greedy", [[3, 0, 0], [3, 4, 0]], [True] * 3, [1, 0, 0]),
        ("thompson", [[3, 0, 0], [3, 4, 0]], [True] * 3, [0, 1, 0]),
        ("ucb", [[3, 0, 0], [3, 4, 0]], [True] * 3, [0, 1, 0]),  # 3 + 0 against 2 + 2
        ({"type": "ucb", "coef": 0.4}, [[3, 0, 0], [3, 4, 0]], [True] * 3, [1, 0, 0]),
        (f"{__name__}.Worst", [[1, 3, 2]], [True] * 3, [1, 0, 0]),
    ],
)
def test_policies(choice, q_by_head, legal, expected):
    explorer, actions = explore(choice, q_by_head, legal, head=len(q_by_head) - 1)
    shares = np.bincount(actions.ravel(), minlength=3) / N_ENVS
    assert explorer.probabilities[0, 0] == pytest.approx(expected)
    assert shares == pytest.approx(expected, abs=0.025)
    assert not shares[np.array(expected) == 0].any()
    assert explorer.tally[ENTROPY] / N_ENVS == pytest.approx(-sum(p * math.log(p) for p in expected if p), abs=1e-6)


def test_an_exploring_coin_counts_as_random_whatever_it_picks():
    explorer, _ = explore({"type": "epsilon", "epsilon": 0.3}, [[1, 3, 2]])
    assert explorer.tally[[GREEDY, RANDOM]] / N_ENVS == pytest.approx([0.7, 0.3], abs=0.025)


def test_a_vote_can_differ_from_the_mean():
    q_values, legal = np.array([[1, 0, 0], [1, 0, 0], [0, 9, 8]])[None, :, None], np.ones((1, 1, 3), bool)
    assert consensus(q_values, legal, vote=True).item() == 0
    assert consensus(q_values, legal, vote=False).item() == 1
    assert consensus(q_values, legal & [True, False, True], vote=False).item() == 2
