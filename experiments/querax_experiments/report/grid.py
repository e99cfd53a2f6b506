"""The budgets and thresholds at which a report reads its runs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from querax_experiments.report.outcomes import Outcome


@dataclasses.dataclass(frozen=True)
class Grid:
    """What the user asked for. An empty list is filled from the data."""

    budgets: Sequence[int] = ()
    l2_thresholds: Sequence[float] = ()
    l0_thresholds: Sequence[float] = ()

    def budgets_for(self, group: Sequence[Outcome]) -> list[int]:
        """The default is each run's budget, and a half, a quarter and a tenth of the largest."""
        largest = max(outcome.budget for outcome in group)
        shares = {largest // divisor for divisor in (2, 4, 10)} - {0}
        return sorted(set(self.budgets) or shares | {outcome.budget for outcome in group})

    def thresholds_for(self, group: Sequence[Outcome]) -> list[float]:
        """The default is the round number nearest the median distance, and its neighbours."""
        counts_pixels = group[0].job.norm == "l0"
        if given := self.l0_thresholds if counts_pixels else self.l2_thresholds:
            return sorted(set(given))
        distances = np.concatenate([outcome.distances_at(outcome.budget) for outcome in group])
        distances = distances[np.isfinite(distances) & (distances > 0)]
        typical = np.median(distances) if len(distances) else 1
        powers = range(0 if counts_pixels else -9, 8)
        numbers = [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]
        nearest = 1 + int(np.argmin(np.abs(np.log(np.divide(numbers[1:], typical)))))
        return numbers[nearest - 1 : nearest + 2]
