"""The budgets and thresholds at which a report reads its runs."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from querax_experiments.report.outcomes import Group, Outcome


def apply(group: Group, budgets: Sequence[int], thresholds: Sequence[float]) -> Iterator[Outcome]:
    """The default budgets are each run's own, and a half, a quarter and a tenth of the largest.

    The thresholds include any `stop_at`, which is the one that such a run was made for.
    """
    ends = {outcome.budget for outcome in group}
    shares = {max(ends) // divisor for divisor in (2, 4, 10)} - {0}
    budgets = sorted(set(budgets) or shares | ends)
    stops = {outcome.stop_at for outcome in group} - {0}
    thresholds = sorted(stops.union(thresholds or _default_thresholds(group)))
    for outcome in group:
        reached = [queries for queries in budgets if queries <= outcome.budget]
        measured = list(filter(outcome.is_measured_at, thresholds))
        yield dataclasses.replace(outcome, budgets=reached, thresholds=measured)


def _default_thresholds(group: Group) -> list[float]:
    """Returns the round number nearest the median distance, and its neighbours."""
    distances = np.concatenate([outcome.distances_at(outcome.budget) for outcome in group])
    distances = distances[np.isfinite(distances) & (distances > 0)]
    typical = np.median(distances) if len(distances) else 1
    powers = range(0 if group[0].job.norm == "l0" else -9, 8)
    numbers = [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]
    nearest = 1 + int(np.argmin(np.abs(np.log(np.divide(numbers[1:], typical)))))
    return numbers[nearest - 1 : nearest + 2]
