"""Looks at a model near a decision boundary, the only place where labels show any noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from querax.levels import round_batch
from querax.types import Batch

_BISECTIONS = 22
# Points on both sides of the boundary, farthest first, as shares of the line that crosses it.
_OFFSETS = np.outer(4.0 ** -np.arange(2, 11), [-1, 1]).ravel()
# Closer than this, even an ordinary GPU may answer equal calls differently.
_SMALLEST_RANDOM_OFFSET = 4.0**-8
_EQUAL_PASSES = 3
_SAFETY_FACTOR = 8


class Boundary(NamedTuple):
    """Whether equal calls gave other labels, and the L2 distance within which any call did."""

    is_random: bool = False
    blur: float = 0.0


def examine_boundary(
    top_labels: Callable[[Batch, int], np.ndarray], images: Batch, labels: np.ndarray, exact: bool
) -> Boundary:
    """Bisects between two of the `images` that have different `labels`, if any do.

    Args:
        top_labels: Maps images, and the most rows in a call, to the model's labels.
        images: Some images.
        labels: Their labels.
        exact: If false, only 8-bit images are sent.
    """
    if np.all(labels == labels[0]):
        return Boundary()
    first, change = images[0], images[np.argmax(labels != labels[0])] - images[0]

    def has_crossed(shares: np.ndarray, rows: int) -> np.ndarray:
        points = first + np.clip(shares, 0, 1).astype(np.float32)[:, None, None, None] * change
        points = np.clip(points, 0, 1) if exact else round_batch(points)
        return top_labels(points, rows) != labels[0]

    share = 0.5
    for stride in 0.5 ** np.arange(2, 2 + _BISECTIONS):
        share += -stride if has_crossed(np.array([share]), 1)[0] else stride
    equal = np.stack([has_crossed(share + _OFFSETS, 3) for _ in range(_EQUAL_PASSES)])
    varies = np.any(equal != equal[0], axis=0) & (np.abs(_OFFSETS) >= _SMALLEST_RANDOM_OFFSET)
    if varies.any():
        return Boundary(is_random=True)
    # The line may cross other boundaries, but those do so at every batch size.
    passes = np.stack([equal[0], has_crossed(share + _OFFSETS, 2)])
    for suspect in np.flatnonzero(np.any(passes != (_OFFSETS > 0), axis=0)):
        if np.any(passes[:, suspect] != has_crossed(share + _OFFSETS[[suspect]], 1)):
            farthest = abs(_OFFSETS[suspect]) * np.linalg.norm(change)
            return Boundary(blur=float(_SAFETY_FACTOR * farthest))
    return Boundary()
