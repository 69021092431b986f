"""The statistics of Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical precipice".

Scores come as one sequence for each task. Intervals are 95% percentile intervals of a stratified bootstrap, which
resamples the runs of each task apart from the others'. It has a generator of its own, so a report can be repeated.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

RESAMPLES = 2000
BINS = 50
_CONFIDENCE = 0.95
_TRIMMED = 0.25  # of the scores at each end, rounded down
_GRID_POINTS = 150

ScoresByTask = Sequence[Sequence[float]]


class Estimate(NamedTuple):
    """A statistic with its 95% interval."""

    value: float
    interval: tuple[float, float] | None  # None where single runs leave nothing to resample


def iqm(scores: ScoresByTask) -> Estimate:
    """Estimate the interquartile mean of all the scores. Each task weighs the same, however many runs it has."""
    weights = np.concatenate([np.full(len(task), 1 / len(task) / len(scores)) for task in scores])
    return _bootstrap(lambda *tasks: _weighted_iqm(np.concatenate(tasks, axis=-1), weights), scores)


def _weighted_iqm(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Lay the sorted scores end to end on [0, 1], and average them without the two ends. [..., N], [N] -> [...].

    With equal weights this is SciPy's `trim_mean`, which takes none.
    """
    cut, order = int(_TRIMMED * len(weights)) / len(weights), scores.argsort(axis=-1)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.take_along_axis(scores, order, axis=-1), axis=-1, weights=kept)


def probability_of_improvement(first: ScoresByTask, second: ScoresByTask) -> Estimate:
    """Estimate how often a run of `first` beats one of `second` on a task drawn at random. A tie counts half."""

    def mean_over_tasks(*samples: np.ndarray) -> np.ndarray:
        pairs = zip(samples[: len(first)], samples[len(first) :], strict=True)
        return np.mean([_share_of_pairs_won(*pair) for pair in pairs], axis=0)

    return _bootstrap(mean_over_tasks, [*first, *second])


def _share_of_pairs_won(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Divide Mann and Whitney's U by the number of pairs. [..., N], [..., M] -> [...]."""
    n, m = ours.shape[-1], theirs.shape[-1]
    ranks = stats.rankdata(np.concatenate([ours, theirs], axis=-1), axis=-1)
    return (ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m)


def _bootstrap(statistic: Callable[..., np.ndarray], strata: ScoresByTask) -> Estimate:
    """Estimate `statistic`, which takes one array for each stratum and reduces their last axes."""
    samples = [np.sort(stratum) for stratum in strata]  # so that the order of the runs makes no difference
    value = float(statistic(*samples))
    if any(len(sample) == 1 for sample in samples):
        return Estimate(value, None)
    low, high = stats.bootstrap(
        samples,
        lambda *resamples, axis: statistic(*resamples),
        n_resamples=RESAMPLES,
        axis=-1,
        confidence_level=_CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, (float(low), float(high)))


def pointwise_iqm(values: np.ndarray) -> np.ndarray:
    """Give the interquartile mean at each point, and the two ends of its interval. [runs, points] -> [3, points]."""
    resampled = _rank_weights(len(values)) @ np.sort(values, axis=0)
    interval = np.quantile(resampled, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2], axis=0)
    return np.vstack([stats.trim_mean(values, _TRIMMED), interval])


@cache
def _rank_weights(n: int) -> np.ndarray:
    """Express each resample's interquartile mean as weights on the `n` sorted values. [RESAMPLES, n].

    One product then resamples a whole curve, where SciPy's bootstrap would sort each resample at each point.
    """
    cut = int(_TRIMMED * n)
    counts = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
    return np.diff(counts.cumsum(axis=1).clip(cut, n - cut), prepend=cut) / (n - 2 * cut)


class Curve(NamedTuple):
    """One run's values against steps or seconds."""

    x: np.ndarray
    y: np.ndarray

    @classmethod
    def smoothed(cls, x: ArrayLike, y: ArrayLike) -> "Curve":
        """Reduce a long series to its means in `BINS` equal stretches. It still ends where it did."""
        order = np.argsort(x, kind="stable")
        x, y = np.asarray(x, float)[order], np.asarray(y, float)[order]
        if len(x) <= BINS:
            return cls(x, y)
        bins = np.digitize(x, np.linspace(x[0], x[-1], BINS + 1)[1:-1])
        counts = np.bincount(bins)
        mean_x, mean_y = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
        return cls(np.append(mean_x, x[-1]), np.append(mean_y, mean_y[-1]))


class Band(NamedTuple):
    """The interquartile mean of several runs' curves, with its interval."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray
    has_every_run: np.ndarray

    @classmethod
    def of(cls, curves: Sequence[Curve], finished: Sequence[bool], from_the_start: bool = True) -> "Band":
        """Combine curves. A finished run keeps its last value to the end; another counts only as far as it got.

        `from_the_start` is for curves whose first value is a mean of what came before it.
        """
        x = np.unique(np.concatenate([curve.x for curve in curves]))
        starts = np.array([x[0] if from_the_start else curve.x[0] for curve in curves])
        ends = np.where(finished, np.inf, [curve.x[-1] for curve in curves])
        x = x if len(x) <= _GRID_POINTS else np.linspace(x[0], x[-1], _GRID_POINTS)
        present = (starts[:, None] <= x) & (x <= ends[:, None])  # [runs, points]
        x, present = x[present.any(axis=0)], present[:, present.any(axis=0)]
        values, lines = np.stack([np.interp(x, *curve) for curve in curves]), np.empty((3, len(x)))
        for runs in np.unique(present, axis=1).T:
            points = (runs == present.T).all(axis=1)
            lines[:, points] = pointwise_iqm(values[np.ix_(runs, points)])
        middle, low, high = lines
        return cls(x, middle, low, high, present.sum(axis=0) == len(curves))
