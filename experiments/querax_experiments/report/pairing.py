"""Compares two outcomes image by image, which removes the spread between the images."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # It loads `stats`, which takes a second, on first use.

from querax_experiments.report import statistics
from querax_experiments.report.outcomes import Outcome


class Pairing(NamedTuple):
    """How an outcome compares with a rival, on the images that both attacked and either fooled.

    Attributes:
        images: The number of those images.
        closer: On so many of them its distance is smaller than the rival's.
        farther: On so many it is larger.
        ratio: The median of the rival's distance over its own. It is NaN if searches were
            ended early.
    """

    images: int
    closer: int
    farther: int
    ratio: statistics.Estimate

    @property
    def p_value(self) -> float:
        """The sign test's chance of so uneven a split, if neither tends to be closer."""
        decided = self.closer + self.farther
        return scipy.stats.binomtest(self.closer, decided).pvalue if decided else 1.0


def pair(outcome: Outcome, rival: Outcome, queries: float = math.inf) -> Pairing:
    """Reads each at `queries`, or at its budget if that is smaller."""
    floor = max(outcome.stop_at, rival.stop_at)  # Below it, two distances are a tie.
    own, other = (
        pd.Series(each.distances_at(int(min(queries, each.budget))), each.cases()[each.attacked])
        for each in (outcome, rival)
    )
    # A ratio is NaN where one lacks the image or both failed.
    ratios = (other.clip(lower=floor) / own.clip(lower=floor)).dropna().to_numpy()
    ratio = statistics.Estimate() if floor else statistics.median(ratios)
    return Pairing(len(ratios), int(np.sum(ratios > 1)), int(np.sum(ratios < 1)), ratio)
