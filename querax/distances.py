"""The distances that attacks minimise."""

from typing import Literal

import jax.numpy as jnp

from querax.arithmetic import dot
from querax.types import Image, Mask, Scalar

Norm = Literal["l2", "l0"]


def length(vector: Image) -> Scalar:
    """Returns the L2 norm over all pixels and channels."""
    return jnp.sqrt(dot(vector, vector))


def unit(vector: Image) -> Image:
    """Scales `vector` to length 1. Zero stays zero."""
    norm = length(vector)
    # XLA turns a division by a scalar into this, but not under vmap, and the two round apart.
    return vector * (1 / jnp.where(norm > 0, norm, 1))


def changed_pixels(image: Image, source: Image) -> Mask:
    """Marks the pixels at which any channel differs."""
    return jnp.any(image != source, axis=-1)


def distance(norm: Norm, image: Image, source: Image) -> Scalar:
    """Returns the L2 distance in [0, 1] units, or the number of changed pixels."""
    if norm == "l2":
        return length(image - source)
    return jnp.sum(changed_pixels(image, source), dtype=jnp.float32)
