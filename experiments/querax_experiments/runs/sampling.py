"""Chooses the images that a run attacks, and the classes from which their targets come."""

import collections
import math
from collections.abc import Mapping

import numpy as np

from querax_experiments.runs.manifest import Settings


class Sample:
    """Admits images one by one, in the run's seeded order, until `--limit` is reached."""

    def __init__(self, settings: Settings, labels: Mapping[str, list[int]]) -> None:
        self._kind, self._room = settings.sample, settings.limit or math.inf
        self._taken = collections.Counter[int]()
        self._quota = math.inf
        if settings.sample == "balanced":
            if not all(labels.values()):
                raise ValueError("--sample=balanced needs a true label for every image")
            classes = {label for own in labels.values() for label in own}
            self._quota = math.ceil(self._room / len(classes))

    @property
    def is_full(self) -> bool:
        return self._room == 0

    def admit(self, labels: list[int], top_label: int) -> bool:
        is_eligible = self._kind == "all" or top_label in labels
        if self.is_full or not is_eligible or self._taken[top_label] >= self._quota:
            return False
        self._taken[top_label] += 1
        self._room -= 1
        return True


def candidates(settings: Settings, ranking: list[int], sha256: str) -> list[int]:
    """Orders an image's classes by `--target_choice`, given the model's order, best first."""
    if settings.target_choice == "random":
        generator = np.random.default_rng([settings.seed, int(sha256, 16)])
        ranking = generator.permutation(len(ranking)).tolist()
    elif settings.target_choice == "worst":
        ranking = ranking[::-1]
    return [] if settings.target_choice == "image" else ranking
