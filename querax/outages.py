"""Tells a host model that has broken down from one that cannot answer some image."""

import threading

import numpy as np
from jaxtyping import Bool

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
        if self._may_ask_again and (unusable := ~self.usable(output)).any():
            output[unusable] = self._ask(images[unusable])
        informative = self._informative(output)
        if self._answered is None and informative.any():
            self._answered = images[np.flatnonzero(informative)[:1]]
        # A model that has only ever given all classes one score may simply be constant.
        suspect = informative if self._answered is not None else self.usable(output)
        if self._may_ask_again and not suspect.all():
            self._require_working(images)
        self._count(-len(images))
        return output

    def _require_working(self, images: AnyImages) -> None:
        if self._answered is not None:
            works = self._informative(self._ask(self._answered))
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
        rows = output.reshape(len(output), -1)
        if self._model.outputs == "labels":
            return np.all(rows >= 0, axis=1)
        nothing = 0 if self._model.outputs == "probabilities" else -np.inf
        return np.all(rows < np.inf, axis=1) & np.any(rows > nothing, axis=1)

    def _informative(self, output: np.ndarray) -> Bool[np.ndarray, " b"]:
        rows = output.reshape(len(output), -1)
        varies = self._model.outputs == "labels" or np.any(rows != rows[:, :1], axis=1)
        return self.usable(output) & varies
