"""The budgets and thresholds at which a report reads its runs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from querax_experiments.report import best, wording
from querax_experiments.report.outcomes import Group, Outcome, grouped

# The thresholds that papers usually quote, for images like CIFAR-10's and like ImageNet's.
_USUAL_LINF = [levels / wording.GREY_LEVELS for levels in (2, 4, 8)]
_USUAL_FOR_SMALL: dict[str, list[float]] = {
    "l2": [0.25, 0.5, 1],
    "l0": [1, 5, 10],
    "linf": _USUAL_LINF,
}
_USUAL_FOR_LARGE: dict[str, list[float]] = {
    "l2": [1, 2, 4],
    "l0": [10, 50, 100],
    "linf": _USUAL_LINF,
}
_SMALL_IMAGE_PIXELS = 64 * 64


def arrange(
    outcomes: Sequence[Outcome],
    budgets: Sequence[int] = (),
    thresholds: Mapping[str, Sequence[float]] | None = None,
) -> list[Group]:
    """Returns the rows of each threat, with the same budgets and thresholds for all its models.

    `thresholds` has those that the user chose, by the name of their distance.
    """
    rows = [row for task in best.headed_tasks(outcomes).values() for row in task]
    return [
        list(_apply(group, budgets, (thresholds or {}).get(group[0].job.norm, ())))
        for group in grouped(rows, "threat").values()
    ]


def _apply(group: Group, budgets: Sequence[int], thresholds: Sequence[float]) -> Iterator[Outcome]:
    """The default budgets are each run's own, and a half, a quarter and a tenth of the largest.

    The thresholds include any `stop_at`, which is the one that such a run was made for.
    """
    ends = {outcome.budget for outcome in group}
    shares = {max(ends) // divisor for divisor in (2, 4, 10)} - {0}
    budgets = sorted(set(budgets) or shares | ends)
    stops = {outcome.stop_at for outcome in group} - {0}
    # Of those that would share a column's heading, the largest is kept.
    ascending = sorted(stops.union(thresholds or _default_thresholds(group)))
    headed = {wording.threshold(group[0].job.norm, limit): limit for limit in ascending}
    for outcome in group:
        reached = [queries for queries in budgets if queries <= outcome.budget]
        measured = list(filter(outcome.is_measured_at, headed.values()))
        yield dataclasses.replace(outcome, budgets=reached, thresholds=measured)


def _default_thresholds(group: Group) -> list[float]:
    """Returns the usual ones, and a round one near the median if they all miss that."""
    norm, is_small = group[0].job.norm, max(o.pixels for o in group) <= _SMALL_IMAGE_PIXELS
    usual = (_USUAL_FOR_SMALL if is_small else _USUAL_FOR_LARGE)[norm]
    distances = np.concatenate([o.measured_distances(o.budget) for o in best.headlines(group)])
    distances = distances[np.isfinite(distances) & (distances > 0)]
    if not len(distances) or usual[0] <= (typical := np.median(distances)) <= usual[-1]:
        return usual
    unit = wording.GREY_LEVELS if norm == "linf" else 1
    numbers = [float(f"{digit}e{power}") / unit for power in range(-9, 8) for digit in (1, 2, 5)]
    nearest = min(numbers, key=lambda number: abs(np.log(number / typical)))
    is_new = not usual[0] <= nearest <= usual[-1]
    return [*usual, nearest] if is_new and nearest <= group[0].damage_limit else usual
