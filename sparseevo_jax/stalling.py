"""Tells when the scores have stopped responding to a search."""

import jax.numpy as jnp

from querax import Answer
from querax.types import Count, Scalar


def count_ignored(so_far: Count, answer: Answer, objective: Scalar, previous: Scalar) -> Count:
    """Counts the queries in a row that had no usable answer, or left the objective as it was."""
    responded = answer.valid & ~jnp.isclose(objective, previous, rtol=1e-6, atol=0)
    return jnp.where(responded, 0, so_far + 1)
