"""Recognises a model, even a random one, by its output for one image."""

import numpy as np
from jaxtyping import Float

from querax.checks import Batch, differ
from querax_experiments.runs.watched import WatchedModel

Fingerprint = list[float | None]  # None stands for a class that the model does not show.

# Shares of the output's range: between equal calls, and between machines.
_REPEAT_TOLERANCE, _RESUME_TOLERANCE = 1e-3, 1e-2


def take(model: WatchedModel, image: Batch, is_random: bool) -> Fingerprint:
    """Returns the output, or for a random model the median of each of its entries."""
    median = np.median(_draws(model, image, is_random), axis=0)
    return [float(value) if np.isfinite(value) else None for value in median]


def repeats(stored: Fingerprint, model: WatchedModel, image: Batch) -> bool:
    """Says whether one more call gives the same output, as it does unless the model is random."""
    return _lies_among(stored, _draws(model, image, False), _REPEAT_TOLERANCE)


def matches(stored: Fingerprint, model: WatchedModel, image: Batch, may_be_random: bool) -> bool:
    """A median of 41 draws lies outside the range of 41 more about once in 30 million times."""
    return _lies_among(stored, _draws(model, image, False), _RESUME_TOLERANCE) or (
        may_be_random and _lies_among(stored, _draws(model, image, True), _RESUME_TOLERANCE)
    )


def _draws(model: WatchedModel, image: Batch, is_random: bool) -> Float[np.ndarray, "draws n"]:
    draws = model.draws(image, is_random).astype(float)
    return np.where(np.isfinite(draws), draws, -np.inf).reshape(len(draws), -1)


def _lies_among(stored: Fingerprint, draws: Float[np.ndarray, "draws n"], tolerance: float) -> bool:
    if len(stored) != draws.shape[1]:
        return False
    values = np.array([-np.inf if value is None else value for value in stored])
    return not differ(values, np.clip(values, draws.min(axis=0), draws.max(axis=0)), tolerance)
