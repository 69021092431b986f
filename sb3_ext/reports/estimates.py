"""The statistics of Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical precipice".

Scores come as one sequence for each task. Intervals are 95% percentile intervals of a stratified bootstrap, which
resamples the runs of each task apart from the others'. It has a generator of its own, so a report can be repeated.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from sb3_ext.runs.aggregates import interquartile_cut

RESAMPLES = 2000
_TAILS = (2.5, 97.5)

ScoresByTask = Sequence[Sequence[float]]


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None where single runs leave nothing to resample


def iqm(scores: ScoresByTask) -> Estimate:
    """The interquartile mean of all the scores. Each task weighs the same, however many runs it has."""
    weights = np.concatenate([np.full(len(task), 1 / len(task) / len(scores)) for task in scores])
    value = float(_weighted_iqm(np.concatenate(scores), weights))
    if not _can_resample(scores):
        return Estimate(value, None)
    generator = np.random.default_rng(0)
    resampled = np.hstack([generator.choice(np.sort(task), (RESAMPLES, len(task))) for task in scores])
    return Estimate(value, _interval(_weighted_iqm(resampled, weights)))


def _weighted_iqm(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[..., N], [N] -> [...]. The sorted scores lie end to end on [0, 1], and both ends are cut off."""
    cut, order = interquartile_cut(len(weights)) / len(weights), scores.argsort(axis=-1)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.take_along_axis(scores, order, axis=-1), axis=-1, weights=kept)


def probability_of_improvement(first: ScoresByTask, second: ScoresByTask) -> Estimate:
    """That a run of `first` beats one of `second` on a task drawn at random. A tie counts half."""
    generator = np.random.default_rng(0)
    values, resampled = [], []
    for ours, theirs in zip(first, second, strict=True):
        wins = (1 + np.sign(np.subtract.outer(np.sort(ours), np.sort(theirs)))) / 2
        rows, columns = (generator.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in wins.shape)
        values.append(wins.mean())
        resampled.append((rows @ wins * columns).sum(axis=1))
    has_interval = _can_resample(first) and _can_resample(second)
    return Estimate(float(np.mean(values)), _interval(np.mean(resampled, axis=0)) if has_interval else None)


def pointwise_iqm(values: np.ndarray) -> np.ndarray:
    """[runs, points] -> [3, points]: the interquartile mean at each point, and the two ends of its interval."""
    ranked, cut = np.sort(values, axis=0), interquartile_cut(len(values))
    middle = ranked[cut : len(values) - cut].mean(axis=0)
    if len(values) == 1:
        return np.stack([middle] * 3)
    return np.vstack([middle, np.percentile(_rank_weights(len(values)) @ ranked, _TAILS, axis=0)])


@cache
def _rank_weights(n: int) -> np.ndarray:
    """[RESAMPLES, n]. A resample's interquartile mean is a weighted sum of the sorted values, whatever they are."""
    cut = interquartile_cut(n)
    counts = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
    return np.diff(counts.cumsum(axis=1).clip(cut, n - cut), prepend=cut) / (n - 2 * cut)


def _can_resample(scores: ScoresByTask) -> bool:
    return all(len(task) > 1 for task in scores)


def _interval(resampled: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(resampled, _TAILS).tolist()
    return low, high
