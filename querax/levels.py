"""The 256 levels that an 8-bit file can hold."""

import jax.numpy as jnp
import numpy as np

from querax.types import Batch, Flag, Image, Scalar

# XLA divides by a constant through its reciprocal, which rounds differently from the
# division with which users read a file. A table gives their values exactly.
LEVELS = np.arange(256, dtype=np.float32) / np.float32(255)
ROUND_OFF = 1e-6


def round_image(image: Image, source: Image) -> Image:
    """Rounds to the nearest levels. Values that round to those of `source` stay equal to them."""
    rounded = jnp.asarray(LEVELS)[jnp.round(jnp.clip(image, 0, 1) * 255).astype(jnp.int32)]
    return jnp.where(jnp.abs(rounded - source) <= ROUND_OFF, source, rounded)


def round_batch(images: Batch) -> Batch:
    """Rounds to the nearest levels, on the host."""
    return LEVELS[np.round(np.clip(images, 0, 1) * 255).astype(int)]


def snap_to_level(difference: Scalar) -> Scalar:
    """Undoes the round-off in a difference of two levels, so that 4 levels are within 4/255."""
    level = jnp.asarray(LEVELS)[jnp.round(difference * 255).astype(jnp.int32)]
    is_just_above = (level > 0) & (difference > level) & (difference < level + 2.0**-23)
    return jnp.where(is_just_above, level, difference)


def is_8_bit(image: Image) -> Flag:
    """Says whether every value is a level, up to float32 round-off."""
    return jnp.all(jnp.abs(image * 255 - jnp.round(image * 255)) <= 255 * ROUND_OFF)
