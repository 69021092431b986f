from itertools import product

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import sb3_ext  # noqa: F401


def returns_of_all_plans(mapping_seed):
    env, returns = gymnasium.make("sb3_ext/DeepSea-v0", size=5, mapping_seed=mapping_seed), {}
    for plan in product(range(2), repeat=5):
        env.reset()
        steps = [env.step(action) for action in plan]
        assert [step[2] for step in steps] == [False] * 4 + [True]
        returns[plan] = sum(step[1] for step in steps)
        assert steps[-1][4]["is_success"] == (returns[plan] > 0)
    return returns


def test_exactly_one_plan_finds_the_treasure_and_the_mapping_decides_which():
    first, second = returns_of_all_plans(0), returns_of_all_plans(1)
    assert sorted(first.values())[-2:] == pytest.approx([0, 0.99])
    assert min(first.values()) == pytest.approx(-0.008)
    assert max(first, key=first.get) != max(second, key=second.get)


def test_it_follows_gymnasiums_interface():
    assert check_env(gymnasium.make("sb3_ext/DeepSea-v0").unwrapped) is None
