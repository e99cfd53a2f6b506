"""Marks, counts and averages pixels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from querax.control import repeat
from querax.types import Count, Field, Image, Mask


def changed_pixels(image: Image, source: Image) -> Mask:
    """Marks the pixels at which any channel differs."""
    return jnp.any(image != source, axis=-1)


def pixel_count(mask: Mask) -> Count:
    """Counts the marked pixels."""
    # A CPU sums floats several times faster than integers, and exactly up to 4096x4096.
    return jnp.sum(mask, dtype=jnp.float32).astype(jnp.int32)


def cutoff(ranks: Int[Array, "height width"], count: Count) -> Count:
    """Returns a rank that `count` pixels reach, or more if some tie. It is never negative.

    Finding it bit by bit costs a few passes, where a sort would cost far more.
    """

    def try_bit(carry: tuple[Count, Count]) -> tuple[Count, Count]:
        rank, bit = carry
        reached = pixel_count(ranks >= rank | bit)
        return jnp.where(reached >= count, rank | bit, rank), jnp.where(
            reached == count, 0, bit >> 1
        )

    first = jnp.int32(0), jnp.int32(1 << 30)
    return repeat(lambda carry: carry[1] > 0, try_bit, first, (ranks, count))[0]


def largest(values: Field, count: Count) -> Mask:
    """Marks exactly `count` pixels, those with the largest `values`. None may be negative."""
    # Such floats are ordered as their bits are.
    ranks = jax.lax.bitcast_convert_type(jnp.abs(values), jnp.int32)
    lowest = cutoff(ranks, count)
    above, tied = ranks > lowest, ranks == lowest
    places = jnp.cumsum(tied.ravel(), dtype=jnp.int32).reshape(tied.shape)
    return above | (tied & (places <= count - pixel_count(above)))


def over_channels(image: Image) -> Field:
    """Sums the channels, in the form that a CPU vectorises."""
    first, *others = jnp.unstack(image, axis=-1)
    return sum(others, first)


def blurred(values: Field | Image, side: int) -> Field | Image:
    """Returns the mean of the square around each pixel, whose `side` is odd."""
    channels = values.ndim - 2
    sums = jnp.pad(values, 2 * [(side // 2, side // 2)] + channels * [(0, 0)], mode="edge")
    for strip in (side, 1), (1, side):
        sums = jax.lax.reduce_window(sums, 0.0, jax.lax.add, strip + channels * (1,))
    return sums / side**2
