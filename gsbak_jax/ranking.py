"""Finds the largest few of many values."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def highest(values: Float[Array, " values"], count: int) -> Int[Array, " count"]:
    """Returns the indices of the `count` largest values, largest first.

    A GPU's `top_k` sorts all that it is given. The winners lie in the `count` groups with the
    largest maxima, so two short sorts do instead.
    """
    members = round(math.sqrt(len(values) / count))
    padded = jnp.pad(values, (0, -len(values) % members), constant_values=-jnp.inf)
    groups = padded.reshape(members, -1)
    _, leading = jax.lax.top_k(jnp.max(groups, axis=0), count)
    _, winners = jax.lax.top_k(groups[:, leading].ravel(), count)
    return winners // count * groups.shape[1] + leading[winners % count]
