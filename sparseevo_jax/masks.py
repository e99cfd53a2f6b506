"""Operations on masks of changed pixels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from querax import Task
from querax.control import repeat
from querax.pixels import cutoff, largest, pixel_count
from querax.types import Count, Field, Image, Key, Mask, Real, Scalar
from sparseevo_jax import draws

_BISECTIONS = 16
_SLACK = 16  # `lowest` may fall short by one pixel in so many.
# The paper has settings for 32x32 and for 224x224 images; this lies between them.
_SMALL_IMAGE_PIXELS = 85 * 85

Place = tuple[Count, Count]  # A row and a column.


def is_small(image: Image) -> bool:
    """Says whether the settings for 32x32 images suit this one better than those for 224x224."""
    return image.shape[0] * image.shape[1] <= _SMALL_IMAGE_PIXELS


def changeable(task: Task) -> Mask:
    """Marks the pixels that may change."""
    return jnp.ones(task.source.shape[:2], bool) if task.mask is None else task.mask


def place(values: Field | Mask) -> Place:
    """Returns the row and the column of the first of the largest values."""
    # An argmax over all pixels is not vectorised, where the rows' maxima are.
    row = jnp.argmax(jnp.max(values, axis=1)).astype(jnp.int32)
    return row, jnp.argmax(values[row]).astype(jnp.int32)


def highest_place(ranks: Field, mask: Mask) -> Place:
    """Returns the place of the pixel of `mask` that ranks highest."""
    return place(jnp.where(mask, ranks, -jnp.inf))


def clear_random(key: Key, mask: Mask, count: Count) -> Mask:
    """Clears `count` of the set bits, chosen uniformly."""
    ranks = jnp.where(mask, (draws.bits(key, mask.shape) >> 1).astype(jnp.int32), -1)
    return mask & (ranks < cutoff(ranks, count))


def recombine(
    key: Key, population: Bool[Array, "members height width"], base: Count, crossover_rate: Real
) -> Mask:
    """Binary differential recombination: the `base` member, and a crossover of two others."""
    choice_key, bits_key = draws.split(key)
    members, height, width = population.shape
    choices = jnp.int32([members - 1, members - 2, height * width])
    first, gap, forced = jax.random.randint(choice_key, (3,), 0, choices, jnp.int32)
    # Two different offsets from the base, each from 1 to members - 1.
    second = (first + 1 + gap) % (members - 1)
    donor, other = (population[(base + 1 + offset) % members] for offset in (first, second))

    from_donor = draws.uniform(bits_key, donor.shape) < crossover_rate
    is_forced = jnp.arange(donor.size, dtype=jnp.int32).reshape(donor.shape) == forced
    from_donor |= is_forced & ~jnp.any(from_donor)
    return population[base] & jnp.where(from_donor, donor, other)


def lowest(ranks: Field, mask: Mask, count: Count) -> Mask:
    """Marks about `count` pixels of `mask`, those that rank lowest, and any that tie with them.

    Bisecting on the threshold costs a few passes, where a sort would cost far more. It ends
    within 6% below `count`, so a count under 16 is exact.
    """

    def halve(carry: tuple[Count, Scalar, Scalar]) -> tuple[Count, Scalar, Scalar]:
        left, low, high = carry
        middle = (low + high) / 2
        marked = pixel_count(masked <= middle)
        enough = marked >= count - count // _SLACK
        left = jnp.where(enough & (marked <= count), 0, left - 1)
        return left, jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    masked = jnp.where(mask, ranks, jnp.inf)
    first = jnp.int32(_BISECTIONS), jnp.min(masked), jnp.max(ranks, where=mask, initial=-jnp.inf)
    return mask & (masked <= repeat(lambda carry: carry[0] > 0, halve, first, count)[2])


def highest(ranks: Field, mask: Mask, count: Count) -> Mask:
    """Marks exactly `count` pixels of `mask`, those that rank highest, or all if it has fewer."""
    least = jnp.min(ranks, where=mask, initial=0)
    return mask & largest(jnp.where(mask, ranks - least + 1, 0), count)
