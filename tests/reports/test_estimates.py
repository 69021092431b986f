from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, trim_mean

from sb3_ext.reports.estimates import BINS, Band, Curve, iqm, pointwise_iqm, probability_of_improvement
from sb3_ext.runs.aggregates import interquartile_mean

scores = st.lists(st.integers(-20, 20).map(float), min_size=1, max_size=9)


def test_the_interquartile_mean_pools_the_tasks():
    assert iqm([[1, 2, 3, 100], [-50, 4, 5, 6]]).value == pytest.approx((2 + 3 + 4 + 5) / 4)


def test_a_task_with_more_runs_weighs_no_more():
    # On [0, 1]: 0, 1 and 2 take a sixth each and 10 takes half. The middle half has 1/12 of 1, 1/6 of 2 and 1/4 of 10.
    assert iqm([[0, 1, 2], [10]]) == (pytest.approx((1 / 12 + 2 / 6 + 10 / 4) * 2), None)


def test_the_interval_of_three_runs_by_hand():
    # Of the 27 resamples, one has the mean 0 and one 9, and 1/27 is above 2.5%.
    assert iqm([[0, 3, 9]]) == (pytest.approx(4), pytest.approx((0, 9)))


def test_each_task_is_resampled_on_its_own():
    assert iqm([[0, 0], [10, 10]]).interval == pytest.approx((5, 5))  # pooled, it would be from 0 to 10


def test_intervals_agree_with_the_enumerated_bootstrap():
    values = [0.0, 1.0, 2.0, 4.0, 8.0]
    every = [interquartile_mean(resample) for resample in product(values, repeat=5)]
    for low, high in (iqm([values]).interval, pointwise_iqm(np.array(values)[:, None])[1:, 0]):
        assert np.percentile(every, 1.5) - 1e-9 <= low <= np.percentile(every, 3.5) + 1e-9
        assert np.percentile(every, 96.5) - 1e-9 <= high <= np.percentile(every, 98.5) + 1e-9


def test_probability_of_improvement_by_hand():
    # 3 beats 1 and 2, and 2 beats 1 and ties with 2: 3.5 of 4 pairs. On the second task, 1 of 3.
    assert probability_of_improvement([[3, 2]], [[1, 2]]) == (0.875, pytest.approx((0.5, 1)))
    both = probability_of_improvement([[3, 2], [5]], [[1, 2], [4, 6, 7]])
    assert both == (pytest.approx((3.5 / 4 + 1 / 3) / 2), None)


@given(scores, scores)
def test_they_agree_with_scipy_and_do_not_depend_on_the_order_of_runs(first, second):
    assert iqm([first]).value == pytest.approx(trim_mean(first, 0.25), abs=1e-9)
    assert pointwise_iqm(np.array(first)[:, None])[0, 0] == pytest.approx(interquartile_mean(first), abs=1e-9)
    estimate = probability_of_improvement([first], [second])
    pairs_won = mannwhitneyu(first, second, method="exact").statistic
    assert estimate.value == pytest.approx(pairs_won / len(first) / len(second))
    assert estimate == probability_of_improvement([first[::-1]], [second[::-1]])
    assert iqm([first]).interval == iqm([first[::-1]]).interval


def test_a_long_series_becomes_its_means_and_keeps_its_end():
    curve = Curve.smoothed(np.arange(2 * BINS), np.tile([0, 4], BINS))
    assert curve.x.tolist() == [*np.arange(0.5, 2 * BINS, 2), 2 * BINS - 1]
    assert set(curve.y) == {2}


def test_an_unfinished_run_counts_as_far_as_it_got_and_a_finished_one_to_the_end():
    long, short = Curve(np.array([0, 1, 2.0]), np.array([0, 2, 4.0])), Curve(np.array([0, 1.0]), np.array([0, 10.0]))
    band = Band.of([short, long], finished=[False, True])
    assert (band.middle.tolist(), band.has_every_run.tolist()) == ([0, 6, 4], [True, True, False])
    assert (band.low.tolist(), band.high.tolist()) == ([0, 2, 4], [0, 10, 4])
    assert Band.of([short, long], finished=[True, True]).middle.tolist() == [0, 6, 7]


def test_a_run_is_not_in_an_evaluation_curve_before_its_first_evaluation():
    periodic, final_only = Curve(np.array([1, 2, 3]), np.array([0, 2, 4])), Curve(np.array([3]), np.array([10]))
    band = Band.of([periodic, final_only], finished=[True, True], from_the_start=False)
    assert band.middle.tolist() == [0, 2, 7]
    assert band.has_every_run.tolist() == [False, False, True]
