"""A run's series as a curve, and the curves of a group as one with a band."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_ext.reports.estimates import pointwise_iqm

BINS = 50
_GRID_POINTS = 150


class Kind(Enum):
    TRAINING = auto()
    TRAINING_BY_TIME = auto()
    EVALUATION = auto()
    VALUE_LOSS = auto()
    POLICY_LOSS = auto()
    Q_VALUE = auto()
    TRUE_RETURN = auto()
    SHAPED_RETURN = auto()


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def smoothed(cls, x: ArrayLike, y: ArrayLike) -> "Curve":
        """A long series becomes its means in `BINS` equal stretches, and still ends where it did."""
        order = np.argsort(x, kind="stable")
        x, y = np.asarray(x, float)[order], np.asarray(y, float)[order]
        if len(x) <= BINS:
            return cls(x, y)
        bins = np.digitize(x, np.linspace(x[0], x[-1], BINS + 1)[1:-1])
        counts = np.bincount(bins)
        mean_x, mean_y = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
        return cls(np.append(mean_x, x[-1]), np.append(mean_y, mean_y[-1]))


class Band(NamedTuple):
    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray
    has_every_run: np.ndarray

    @classmethod
    def of(cls, curves: Sequence[Curve], finished: Sequence[bool], from_the_start: bool = True) -> "Band":
        """A finished run keeps its last value to the end. An unfinished one counts only as far as it got.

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
