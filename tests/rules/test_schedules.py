import pickle

import pytest

import sb3_ext
from sb3_ext.errors import OptionError
from sb3_ext.rules.schedules import Clocks, ProgressSchedule, parse_schedule
from sb3_ext.rules.validation import Share
from tests.toys import SMALL, OnStep, noise_env

POINTS = [[10, 1], [20, 3], [40, 0]]


@pytest.mark.parametrize(
    ("spec", "by_step"),
    [
        (0.5, {0: 0.5, 100: 0.5}),
        ("1e-3", {0: 1e-3}),
        ("lin_0.4", {0: 0.4, 25: 0.3, 100: 0}),
        ({"type": "constant", "value": 2}, {7: 2}),
        ({"type": "linear", "start": 1, "end": 3, "duration": 10}, {0: 1, 5: 2, 50: 3}),
        ({"type": "linear", "start": 1, "fraction": 0.5}, {25: 0.5, 80: 0}),
        ({"type": "linear", "start": 1, "delay": 20}, {10: 1, 60: 0.5, 100: 0}),
        ({"type": "linear", "start": 1, "duration": 10, "delay": 20, "floor": 0.3}, {20: 1, 25: 0.5, 29: 0.3}),
        ({"type": "cosine", "start": 3, "end": 1, "duration": 30}, {0: 3, 10: 2.5, 15: 2, 99: 1}),
        ({"type": "exponential", "start": 8, "rate": 0.25, "every": 10}, {5: 4, 20: 0.5}),
        ({"type": "step", "start": 8, "rate": 0.5, "every": 10}, {9: 8, 10: 4, 29: 2}),
        ({"type": "periodic", "start": 5, "end": 1, "period": 10, "rate": 0.5}, {0: 5, 5: 3, 10: 3, 25: 1.5}),
        ({"type": "piecewise", "points": POINTS}, {0: 1, 15: 2, 30: 1.5, 90: 0}),
        ({"type": "piecewise", "points": POINTS, "interpolate": False}, {0: 1, 19: 1, 20: 3, 40: 0}),
        (lambda remaining: 2 * remaining, {25: 1.5}),
    ],
)
def test_values_in_a_run_of_100_steps(spec, by_step):
    schedule = parse_schedule("x", spec)
    sb3_schedule = ProgressSchedule("x", spec, total_steps=100)
    for step, value in [*by_step.items(), *reversed(by_step.items())]:  # in any order, since nothing is kept
        assert schedule(Clocks(env_steps=step, progress=step / 100)) == pytest.approx(value)
        assert sb3_schedule(1 - step / 100) == pytest.approx(value)


@pytest.mark.parametrize(("clock", "value"), [("env_steps", 0.9), ("gradient_steps", 0.8), ("episodes", 0.7)])
def test_each_clock(clock, value):
    schedule = parse_schedule("x", {"type": "linear", "start": 1, "duration": 10, "clock": clock})
    assert schedule(Clocks(1, 2, 3, 0.5)) == pytest.approx(value)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cos_0.1", "x: unknown schedule 'cos_0.1'"),
        ("lin_fast", "x.start: should be a valid number"),
        (True, "x: should be a number"),
        (float("nan"), "x: should be a finite number"),
        ({"type": "cosin"}, "Did you mean 'cosine'"),
        ({"start": 1}, "mapping with 'type'"),
        ({"type": "linear"}, "needs the setting 'start'"),
        ({"type": "linear", "start": 1, "ende": 1}, "x.ende: not a setting of this type. Did you mean 'end'"),
        ({"type": "linear", "start": 2, "end": 1}, "x.start: should be less than or equal to 1"),
        ({"type": "linear", "start": 1, "clock": "episodes"}, "give a duration"),
        ({"type": "linear", "start": 1, "duration": 5, "fraction": 0.5}, "either duration or fraction"),
        ({"type": "piecewise", "points": [[5, 1], [5, 1]]}, "ticks increase"),
        ({"type": "collections.OrderedDict"}, "must be a subclass of sb3_ext.Schedule"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(OptionError, match=message):
        parse_schedule("x", spec, within=Share)


def test_a_schedule_for_sb3_pickles_as_its_plain_data():
    restored = pickle.loads(pickle.dumps(ProgressSchedule("x", "lin_2", 10)))
    assert restored(0.25) == 0.5


def test_the_learning_rate_follows_gradient_steps_without_resetting_adam():
    rate = {"type": "step", "start": 1e-2, "rate": 0.5, "every": 4, "clock": "gradient_steps"}
    model = sb3_ext.DQN("MlpPolicy", noise_env(), learning_rate=rate, gradient_steps=3, **SMALL)
    seen = {}
    model.learn(32, OnStep(lambda _: seen.update({model._n_updates: model.policy.optimizer.param_groups[0]["lr"]})))
    assert seen == {0: 1e-2, 3: 1e-2, 6: 5e-3, 9: 2.5e-3, 12: 2.5e-3}
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {15}
