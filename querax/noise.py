"""Random images."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from querax.types import Key


def sample(sampler: Callable[..., Array], key: Key, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Draws float32 noise as one long vector, which is the form that a CPU vectorises."""
    return sampler(key, (math.prod(shape),), jnp.float32).reshape(shape)
