"""Finds the shortest probe whose answer stands out from a model's rounding.

Two things show that probes are too short. Scores that are rounded, or inputs that are,
leave many answers exactly unchanged. Arithmetic in half precision makes answers noisy,
which an echo reveals: the same probe at an eighth of its length should give an eighth
of the change.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from querax.types import Count, Flag, Scalar

ECHO_SHARE = 1 / 8
_CLEAN_ECHOES = 3  # In a row, after which no more are sent.
_LARGEST_ECHO_ERROR = 0.25  # As a share of the round's typical change.
_MOST_UNCHANGED = 1 / 3


class Precision(NamedTuple):
    shortest_probe: Scalar
    clean_echoes: Count
    silent_rounds: Count  # In a row at the longest probe, with no change at all.

    @property
    def wants_echo(self) -> Flag:
        return self.clean_echoes < _CLEAN_ECHOES


def init(shortest_probe: float) -> Precision:
    return Precision(jnp.float32(shortest_probe), jnp.int32(0), jnp.int32(0))


def update(
    precision: Precision, changes: Float[Array, " probes"], probe_length: Scalar, longest: float
) -> Precision:
    """Takes a round's changes in the objective. If one is an echo, it is the last, of the first."""
    probes, echo = changes[:-1], changes[-1]
    typical = jnp.sqrt(jnp.mean(jnp.square(probes)))
    error = jnp.abs(echo - ECHO_SHARE * probes[0])
    at_longest = probe_length >= longest
    noisy = precision.wants_echo & (error > _LARGEST_ECHO_ERROR * typical) & ~at_longest
    coarse = jnp.mean(probes == 0, dtype=jnp.float32) > _MOST_UNCHANGED
    silent = typical == 0
    longer = jnp.minimum(jnp.where(silent, 4.0, 1.6) * probe_length, longest)
    return Precision(
        jnp.where(noisy | coarse, longer, precision.shortest_probe),
        jnp.where(noisy, 0, precision.clean_echoes + (~silent).astype(jnp.int32)),
        jnp.where(silent & at_longest, precision.silent_rounds + 1, 0),
    )
