"""Finds the shortest probe whose answer stands out from a model's rounding.

Two things show that probes are too short. Scores that are rounded, or inputs that are,
leave many answers exactly unchanged. Arithmetic in half precision makes answers noisy,
which an echo reveals: the same probe at an eighth of its length should give an eighth
of the change.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from querax.types import Count, Flag, Scalar

ECHO_SHARE = 1 / 8
_CLEAN_ROUNDS = 3  # In a row, after which echoes come only so often:
_PERIOD, _LENGTHENED_PERIOD = 8, 3  # Probes shrink with the step, and may drown late.
# As shares of the round's typical change. Long probes bend, so they are allowed more.
_LARGEST_ERROR, _LARGEST_LENGTHENED_ERROR = 0.25, 0.55
_MOST_UNCHANGED = 1 / 3
_GROWTH, _SILENT_GROWTH, _SHRINKAGE = 1.6, 4.0, 0.9


class Precision(NamedTuple):
    shortest_probe: Scalar
    is_lengthened: Flag
    clean_rounds: Count
    silent_rounds: Count  # In a row at the longest probe, with no change at all.

    @property
    def wants_echo(self) -> Flag:
        period = jnp.where(self.is_lengthened, _LENGTHENED_PERIOD, _PERIOD)
        return (self.clean_rounds % period == 0) | (self.clean_rounds < _CLEAN_ROUNDS)


def init(shortest_probe: float) -> Precision:
    return Precision(jnp.float32(shortest_probe), jnp.asarray(False), jnp.int32(0), jnp.int32(0))


def update(
    precision: Precision,
    changes: Float[Array, " probes"],
    real: Bool[Array, " probes"],
    probe_length: Scalar,
    limits: tuple[float, float],
) -> Precision:
    """Takes a round's changes in the objective. If one is an echo, it is the last, of the first."""
    shortest, longest = limits
    typical = jnp.sqrt(jnp.mean(jnp.square(changes), where=real))
    error = jnp.abs(changes[-1] - ECHO_SHARE * changes[0])
    at_longest = probe_length >= longest
    tolerance = jnp.where(precision.is_lengthened, _LARGEST_LENGTHENED_ERROR, _LARGEST_ERROR)
    noisy = precision.wants_echo & (error > tolerance * typical) & ~at_longest
    coarse = jnp.mean(changes == 0, dtype=jnp.float32, where=real) > _MOST_UNCHANGED
    silent = typical == 0
    longer = jnp.minimum(jnp.where(silent, _SILENT_GROWTH, _GROWTH) * probe_length, longest)
    # Without this, every false alarm would lengthen the probes for good.
    shorter = jnp.maximum(
        jnp.where(precision.wants_echo, _SHRINKAGE, 1) * precision.shortest_probe, shortest
    )
    return Precision(
        jnp.where(noisy | coarse, longer, shorter),
        noisy | coarse | (shorter > shortest),
        jnp.where(noisy, 0, precision.clean_rounds + (~silent).astype(jnp.int32)),
        jnp.where(silent & at_longest, precision.silent_rounds + 1, 0),
    )
