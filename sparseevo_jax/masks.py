"""Operations on masks of changed pixels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from querax import Task
from querax.control import repeat
from querax.pixels import cutoff, largest, pixel_count
from querax.types import Count, Field, Key, Mask, Real, Scalar

_BISECTIONS = 16
# The paper has settings for 32x32 and for 224x224 images; this lies between them.
SMALL_IMAGE_PIXELS = 85 * 85


def changeable(task: Task) -> Mask:
    """Marks the pixels that may change."""
    return jnp.ones(task.source.shape[:2], bool) if task.mask is None else task.mask


def place(values: Field | Mask) -> tuple[Count, Count]:
    """Returns the row and the column of the first of the largest values."""
    # An argmax over all pixels is not vectorised, where the rows' maxima are.
    row = jnp.argmax(jnp.max(values, axis=1)).astype(jnp.int32)
    return row, jnp.argmax(values[row]).astype(jnp.int32)


def clear_random(key: Key, mask: Mask, count: Count) -> Mask:
    """Clears `count` of the set bits, chosen uniformly."""
    draws = (jax.random.bits(key, mask.shape, jnp.uint32) >> 1).astype(jnp.int32)
    ranks = jnp.where(mask, draws, -1)
    return mask & (ranks < cutoff(ranks, count))


def recombine(
    key: Key, population: Bool[Array, "members height width"], base: Count, crossover_rate: Real
) -> Mask:
    """Binary differential recombination: the `base` member, and a crossover of two others."""
    first_key, second_key, bits_key, forced_key = jax.random.split(key, 4)
    members, *shape = population.shape
    # Two different offsets from the base, each from 1 to members - 1.
    first = jax.random.randint(first_key, (), 0, members - 1, jnp.int32)
    second = (first + jax.random.randint(second_key, (), 1, members - 1, jnp.int32)) % (members - 1)
    donor, other = (population[(base + 1 + offset) % members] for offset in (first, second))

    from_donor = jax.random.uniform(bits_key, shape, jnp.float32) < crossover_rate
    forced = jax.random.randint(forced_key, (), 0, donor.size, jnp.int32)
    is_forced = jnp.arange(donor.size, dtype=jnp.int32).reshape(shape) == forced
    from_donor |= is_forced & ~jnp.any(from_donor)
    return population[base] & jnp.where(from_donor, donor, other)


def lowest(ranks: Field, mask: Mask, count: Count) -> Mask:
    """Marks the `count` pixels of `mask` that rank lowest, and any that tie with them.

    Bisecting on the threshold costs a few passes, where a sort would cost far more.
    """

    def halve(carry: tuple[Count, Scalar, Scalar]) -> tuple[Count, Scalar, Scalar]:
        done, low, high = carry
        middle = (low + high) / 2
        enough = pixel_count(masked <= middle) >= count
        return done + 1, jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    masked = jnp.where(mask, ranks, jnp.inf)
    first = jnp.int32(0), jnp.min(masked), jnp.max(ranks, where=mask, initial=-jnp.inf)
    return mask & (masked <= repeat(lambda carry: carry[0] < _BISECTIONS, halve, first, count)[2])


def highest(ranks: Field, mask: Mask, count: Count) -> Mask:
    """Marks exactly `count` pixels of `mask`, those that rank highest, or all if it has fewer."""
    least = jnp.min(ranks, where=mask, initial=0)
    return mask & largest(jnp.where(mask, ranks - least + 1, 0), count)


def highest_one(ranks: Field, mask: Mask) -> Mask:
    """Marks the one pixel of `mask` that ranks highest, if `mask` has any."""
    row, column = place(jnp.where(mask, ranks, -jnp.inf))
    index = row * mask.shape[1] + column
    return mask & (jnp.arange(mask.size, dtype=jnp.int32).reshape(mask.shape) == index)
