"""Tells a host model that has broken down from one that cannot answer some image."""

import threading

import numpy as np
from jaxtyping import Bool

from querax.answers import is_valid
from querax.levels import LEVELS
from querax.models import HostModel
from querax.types import AnyImages


class Watch:
    """Calls a host model, and raises rather than let an outage pass for robustness.

    An unusable answer is asked for once more. If it stays so, an image that had a good
    answer is sent again, and if that fails too the model is down. Several threads may
    call it at once.

    Attributes:
        queries: The model evaluations that no attack heard.
    """

    def __init__(self, model: HostModel, may_ask_again: bool) -> None:
        self._model, self._may_ask_again, self.queries = model, may_ask_again, 0
        self._row_shape: tuple[int, ...] | None = None
        self._answered: AnyImages | None = None
        self._lock = threading.Lock()

    def __call__(self, images: AnyImages) -> np.ndarray:
        output = self._ask(images)
        usable = self.usable(output)
        if self._may_ask_again and not usable.all():
            output[~usable] = self._ask(images[~usable])
            usable = self.usable(output)
        informative = usable & self._varies(output)
        if self._answered is None and informative.any():
            self._answered = images[np.flatnonzero(informative)[:1]]
        # A model that has only ever given all classes one score may simply be constant.
        is_sound = informative if self._answered is not None else usable
        if self._may_ask_again and not is_sound.all():
            self._require_working(images)
        self._count(-len(images))
        return output

    def _require_working(self, images: AnyImages) -> None:
        if self._answered is not None:
            output = self._ask(self._answered)
            works = self.usable(output) & self._varies(output)
        else:
            noise = np.random.default_rng(0).integers(256, size=(1, *images.shape[1:]))
            works = self.usable(self._ask(LEVELS[noise]))
        if not works.all():
            raise ValueError("its answers have become unusable: NaN, no class, or all equal")

    def _count(self, queries: int) -> None:
        with self._lock:
            self.queries += queries

    def _ask(self, images: AnyImages) -> np.ndarray:
        output = self._model(images)
        self._count(len(images))
        self._row_shape = output.shape[1:] if self._row_shape is None else self._row_shape
        if output.shape[1:] != self._row_shape:
            raise ValueError(
                f"an answer's shape changed from {self._row_shape} to {output.shape[1:]}"
            )
        return output

    def usable(self, output: np.ndarray) -> Bool[np.ndarray, " b"]:
        """Marks the rows that the driver would find valid."""
        return is_valid(output.reshape(len(output), -1), self._model.outputs)

    def _varies(self, output: np.ndarray) -> Bool[np.ndarray, " b"] | bool:
        """Marks the rows that do not give all classes one score."""
        rows = output.reshape(len(output), -1)
        return self._model.outputs == "labels" or np.any(rows != rows[:, :1], axis=1)
