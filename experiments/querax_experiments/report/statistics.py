"""Estimates with 95% intervals. A failure is an infinite distance."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy  # It loads `stats`, which takes a second, on first use.
from jaxtyping import Bool, Float

Distances = Float[np.ndarray, " images"]
Marks = Bool[np.ndarray, " images"]


class Estimate(NamedTuple):
    """A value and a range around it. Without images, all three are NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def as_columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def rate(marks: Marks) -> Estimate:
    """Returns the share of the images that are marked, with Wilson's interval."""
    return _wilson(int(marks.sum()), len(marks)) if len(marks) else Estimate()


@functools.cache  # A curve asks for the same few counts hundreds of times.
def _wilson(marked: int, images: int) -> Estimate:
    test = scipy.stats.binomtest(marked, images)
    return Estimate(test.statistic, *test.proportion_ci(method="wilson"))


def percent(marks: Marks) -> Estimate:
    return Estimate(*(100 * share for share in rate(marks)))


def median(distances: Distances) -> Estimate:
    """The interval lies between two order statistics, so it assumes no distribution.

    With fewer than six images no two of them reach 95%, and SciPy's NaNs become 0 and inf.
    """
    if not len(distances):
        return Estimate()
    low, high = scipy.stats.quantile_test(distances.astype(float)).confidence_interval()
    return Estimate(quartiles(distances).value, np.fmax(low, 0), np.fmin(high, np.inf))


def quartiles(distances: Distances) -> Estimate:
    """Returns the median, between the first and the third quartile."""
    if not len(distances):
        return Estimate()
    shares = [0.5, 0.25, 0.75]
    # NumPy's interpolation would turn inf into NaN, so failures are capped and then put back.
    capped = np.quantile(np.nan_to_num(distances.astype(float)), shares)
    failed = np.isinf(np.quantile(distances, shares, method="higher"))
    return Estimate(*np.where(failed, np.inf, capped))


def mean(distances: Distances) -> Estimate:
    """Student's interval needs two images and no failure, and is otherwise from 0 to inf."""
    if not len(distances):
        return Estimate()
    value = math.fsum(distances) / len(distances)  # An exact sum, which no order changes.
    if len(distances) < 2 or value == math.inf:
        return Estimate(value, 0.0, math.inf)
    reach = scipy.stats.t.ppf(0.975, len(distances) - 1) * scipy.stats.sem(distances)
    return Estimate(value, max(value - reach, 0.0), value + reach)
