"""Makes one score from those of several seeds. Reports use it too, so it imports no torch."""

from collections.abc import Callable, Sequence
from statistics import fmean, median


def interquartile_mean(scores: Sequence[float]) -> float:
    """Average all but the lowest and the highest quarter, each rounded down (Agarwal et al., 2021)."""
    from scipy.stats import trim_mean  # slow to import

    return float(trim_mean(scores, 0.25))


AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {"mean": fmean, "median": median, "iqm": interquartile_mean}
