"""Compares two attacks on the same images, by geometric means with 95% intervals."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

import querax

# Best distances so far: a row for each (seed, image), a column for each query count, inf before
# the first success. One column of it is a `pd.Series`.
type Curves = pd.DataFrame


def to_curves(history: querax.History, images: Sequence[Any], budget: int, seed: int = 0) -> Curves:
    best = np.full((len(images), budget + 1), np.inf)
    np.minimum.at(best, (history.image, history.queries), history.distance)
    index = pd.MultiIndex.from_product([[seed], images], names=["seed", "image"])
    curves = pd.DataFrame(np.minimum.accumulate(best, axis=1), index)
    return curves[curves[budget] > 0]  # At distance 0, the image met the goal untouched.


def successes(distances: pd.Series) -> pd.Series:
    return np.isfinite(distances).groupby("seed").sum()


def solved(distances: pd.Series) -> str:
    """Returns the number of successes of each seed, or one number if they agree."""
    counts = successes(distances)
    return ", ".join(map(str, counts if counts.nunique() > 1 else counts.iloc[:1]))


def log_ratios(ours: pd.Series, theirs: pd.Series) -> np.ndarray:
    """Returns each image's mean log ratio, over the seeds at which both sides solved it."""
    logs = np.log(ours) - np.log(theirs)
    return logs[np.isfinite(logs)].groupby("image").mean().to_numpy()


def ratio(ours: pd.Series, theirs: pd.Series) -> str:
    logs = log_ratios(ours, theirs)
    return _with_interval(lambda images: np.exp(logs[images].mean()), len(logs), "{:.2f}".format)


def queries_to_match(ours: Curves, theirs: pd.Series) -> tuple[Callable[..., float], int]:
    """Returns a function from a sample of the images that they solved, and how many there are.

    It gives the first query count at which our geometric-mean distance is at most theirs, or
    inf. One failure of ours makes our mean infinite, so we must solve all that they did.
    """
    ours, theirs = ours.align(theirs, join="inner", axis=0)
    logs, goals = (
        np.log(side[np.isfinite(theirs)]).groupby("image").mean().to_numpy()
        for side in (ours, theirs)
    )

    def needed(images: np.ndarray | slice = slice(None)) -> float:
        goal, counts = goals[images].sum(), range(logs.shape[1])
        first = bisect.bisect_left(counts, True, key=lambda q: logs[images, q].sum() <= goal)
        return float(first) if first in counts and len(goals) else np.inf

    return needed, len(goals)


def saving(ours: Curves, theirs: Curves) -> str:
    """Returns their budget over the queries that we need to match their final distance."""
    budget = theirs.columns[-1]
    needed, count = queries_to_match(ours, theirs[budget])
    least = budget / ours.columns[-1]  # A smaller saving would need a longer run to show.

    def text(value: float) -> str:
        return f"{value:.1f}x" if value >= least else f"under {least:.1f}x"

    return _with_interval(lambda images: budget / needed(images), count, text)


def _with_interval(
    statistic: Callable[[np.ndarray], float], count: int, text: Callable[[float], str]
) -> str:
    """Resamples whole images, since the seeds of one image are not independent cases."""
    images = np.arange(count)
    if count < 2:
        return text(statistic(images)) if count else "-"
    low, high = scipy.stats.bootstrap(
        [images],
        lambda sample: statistic(sample.astype(int)),
        n_resamples=2000,
        method="percentile",
        random_state=0,
    ).confidence_interval
    return f"{text(statistic(images))} [{text(low)}, {text(high)}]"
