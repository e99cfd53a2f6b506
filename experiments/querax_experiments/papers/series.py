"""A job as a paper shows it: a row of a table, or a line of a figure."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from querax_experiments.catalog import parse_attack
from querax_experiments.report.outcomes import Outcome


@dataclasses.dataclass(frozen=True)
class Series:
    """One job, and where to read it. L0 distances are sparsities: shares of the pixels.

    Attributes:
        panel: The name under which it is shown with others.
        model: What to call its model.
        outcome: Its results.
        asked_budgets: The query counts that the flagfile lists.
        asked_thresholds: Likewise, the distances that count as success.
    """

    panel: str
    model: str
    outcome: Outcome
    asked_budgets: Sequence[int]
    asked_thresholds: Sequence[float]

    @property
    def _own_threshold(self) -> float | None:
        """Square has a run for each threshold, and they make one method."""
        job = self.outcome.job
        radius = job.attack_settings["radius"] if job.attack.split(":")[0] == "square" else None
        return radius if radius in self.asked_thresholds else None

    @property
    def attack(self) -> str:
        name = self.outcome.job.attack
        return re.sub(r":radius=[^:]*", "", name) if self._own_threshold else name

    @property
    def thresholds(self) -> Sequence[float]:
        return [self._own_threshold] if self._own_threshold else self.asked_thresholds

    @property
    def is_white_box(self) -> bool:
        return parse_attack(self.outcome.job.attack).needs_gradient

    @property
    def budgets(self) -> list[int]:
        """A count beyond a shrunken run is replaced by its budget."""
        budget = self.outcome.budget
        return sorted({min(count, budget) for count in self.asked_budgets or [budget]})

    @property
    def distance_name(self) -> str:
        return "sparsity" if self.outcome.job.norm == "l0" else "L2 distance"

    def scaled(self, distances: np.ndarray) -> Float[np.ndarray, " images"]:
        pixels = math.prod(self.outcome.manifest.settings.image_size)
        return (distances / (pixels if self.outcome.job.norm == "l0" else 1)).astype(np.float32)

    def at(self, queries: int) -> Float[np.ndarray, " images"]:
        return self.scaled(self.outcome.distances_at(queries))
