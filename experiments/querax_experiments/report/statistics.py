"""Estimates with 95% intervals. A failure is an infinite distance, and is never dropped."""

import math
from typing import NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Float

Distances = Float[np.ndarray, " images"]


class Rate(NamedTuple):
    """A share of successes, with Wilson's interval."""

    successes: int
    images: int
    rate: float
    rate_low: float
    rate_high: float


class Median(NamedTuple):
    """A median with its interval, and the quartiles."""

    found: int
    images: int
    median: float
    median_low: float
    median_high: float
    first_quartile: float
    third_quartile: float


def success_rate(distances: Distances, threshold: float) -> Rate:
    # Distances are float32, in which 0.1 lies above the float64 0.1.
    within = np.isfinite(distances) & (distances <= np.float32(threshold))
    successes, images = int(within.sum()), len(distances)
    if not images:
        return Rate(0, 0, np.nan, np.nan, np.nan)
    low, high = scipy.stats.binomtest(successes, images).proportion_ci(method="wilson")
    return Rate(successes, images, successes / images, low, high)


def median(distances: Distances) -> Median:
    """The interval lies between two order statistics, so it assumes no distribution.

    With fewer than six images no two of them reach 95%, and it is from 0 to inf.
    """
    images = len(distances)
    if not images:
        return Median(0, 0, *5 * [np.nan])
    ordered = np.concatenate([[0], np.sort(distances), [np.inf]])
    rank = int(scipy.stats.binom.ppf(0.025, images, 0.5))
    middle, first, third = (_quantile(distances, share) for share in (0.5, 0.25, 0.75))
    found = int(np.isfinite(distances).sum())
    return Median(found, images, middle, ordered[rank], ordered[-1 - rank], first, third)


def mean(distances: Distances) -> float:
    """It is inf until every image has a success. The sum is exact, so no order changes it."""
    return math.fsum(distances) / len(distances) if len(distances) else np.nan


def mean_interval(distances: Distances) -> tuple[float, float]:
    """Student's interval, which needs two images and no failure."""
    if len(distances) < 2 or not np.isfinite(distances).all():
        return 0.0, np.inf
    error = np.std(distances, ddof=1) / np.sqrt(len(distances))
    reach = scipy.stats.t.ppf(0.975, len(distances) - 1) * error
    return max(mean(distances) - reach, 0.0), mean(distances) + reach


def _quantile(distances: Distances, share: float) -> float:
    """NumPy's default quantile, whose interpolation would turn inf into NaN."""
    above = np.quantile(distances, share, method="higher")
    return float(np.quantile(np.minimum(distances, above), share) if above < np.inf else above)
