"""Array operations in the forms that XLA runs fast and rounds alike in every program."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from querax.types import Key


def ordered_sum(term: Callable[..., Array], *columns: Array) -> Array:
    """Adds `term` of each row of `columns`, first to last.

    A matrix product, a reduction or a scatter adds in an order that depends on the batch
    size or the device's timing, and a search magnifies the difference in rounding.
    """

    def add(total: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        return total + term(*row), None

    blank = jnp.zeros_like(term(*(column[0] for column in columns)))
    return jax.lax.scan(add, blank, columns, unroll=6)[0]


def dot(first: Array, second: Array) -> Array:
    """Returns the sum of the products of two arrays, rounded alike in every program.

    XLA's CPU backend sums one long axis in a fixed tree, but reorders a sum over several
    short ones to suit the code around it. The padding stops it from undoing the flattening.
    """
    return jnp.sum(jnp.pad(rounded(first * second).ravel(), (0, 1)))


def rounded(product: Array) -> Array:
    """Rounds a product before it is added to anything. NaN becomes 0.

    XLA fuses a multiplication with an addition in some programs and not in others.
    """
    return jnp.where(jnp.isnan(product), 0, product)


def sample(sampler: Callable[..., Array], key: Key, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Draws float32 noise. A CPU does not vectorise the generator over a few channels."""
    return sampler(key, (math.prod(shape),), jnp.float32).reshape(shape)
