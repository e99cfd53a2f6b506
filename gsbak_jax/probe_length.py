"""Finds the shortest probe whose answer stands out from a model's rounding."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from querax import select
from querax.types import Count, Flag, Real, Scalar


class Resolution(NamedTuple):
    shortest_probe: Scalar
    is_lengthened: Flag
    clean_rounds: Count
    silent_rounds: Count  # In a row at the longest probe, with no change at all.

    @property
    def wants_echo(self) -> Flag:
        """Echoes become rare after three clean ones. Probes shrink, and so may drown late."""
        period = jnp.where(self.is_lengthened, 3, 8)
        return (self.clean_rounds % period == 0) | (self.clean_rounds < 3)


@dataclasses.dataclass(frozen=True)
class ProbeLength:
    """Makes probes a share of the step, and longer if the model cannot resolve them.

    Two things show that probes are too short. Rounded scores, or rounded inputs, leave many
    answers exactly unchanged. Arithmetic in half precision makes answers noisy, which an
    echo reveals: it repeats a probe at a share of its length, and should give that share
    of its change.

    Attributes:
        shortest: The least length.
        longest: The greatest length.
        step_share: The usual length, as a share of the step.
        longest_usual: The most that the usual length can be. Some networks, such as
            MobileNetV3, bend so sharply that a longer probe measures more curvature than slope.
        echo_share: The length of an echo, as a share of its probe's.
        tolerance: The largest error of an echo, as a share of the round's typical change.
        lengthened_tolerance: The same for lengthened probes, whose answers bend more.
        signal_to_noise: The change to aim at, as a multiple of noise that is known.
    """

    shortest: Real
    longest: float
    step_share: float = 0.25
    longest_usual: float = 0.03
    echo_share: float = 1 / 8
    tolerance: float = 0.25
    lengthened_tolerance: float = 0.55
    signal_to_noise: float = 7.0

    def init(self) -> Resolution:
        zero = jnp.int32(0)
        return Resolution(jnp.float32(self.shortest), jnp.asarray(False), zero, zero)

    def usual(self, step: Scalar) -> Scalar:
        """Returns the length for a model that resolves any probe."""
        return jnp.minimum(self.step_share * step, self.longest_usual)

    def of(self, resolution: Resolution, step: Scalar) -> Scalar:
        return jnp.minimum(jnp.maximum(self.usual(step), resolution.shortest_probe), self.longest)

    def update(
        self,
        resolution: Resolution,
        changes: Float[Array, " probes"],
        measured: Bool[Array, " probes"],
        length: Scalar,
        noise: Scalar,
    ) -> Resolution:
        """Takes a round's changes in the objective. An echo comes last, and repeats the first.

        `noise` is the objective's error if the driver has measured it, and else 0.
        """
        typical = jnp.sqrt(jnp.mean(jnp.square(changes), where=measured))
        error = jnp.abs(changes[-1] - self.echo_share * changes[0])
        tolerance = jnp.where(resolution.is_lengthened, self.lengthened_tolerance, self.tolerance)
        at_longest, silent = length >= self.longest, typical == 0
        noisy = resolution.wants_echo & (error > tolerance * typical) & ~at_longest
        coarse = jnp.mean(changes == 0, dtype=jnp.float32, where=measured) > 1 / 3
        longer = jnp.minimum(jnp.where(silent, 4, 1.6) * length, self.longest)
        # Without this, every false alarm would lengthen the probes for good.
        shrinkage = jnp.where(resolution.wants_echo, 0.9, 1)
        shorter = jnp.maximum(shrinkage * resolution.shortest_probe, self.shortest)
        found = Resolution(
            jnp.where(noisy | coarse, longer, shorter),
            noisy | coarse | (shorter > self.shortest),
            jnp.where(noisy, 0, resolution.clean_rounds + (~silent).astype(jnp.int32)),
            jnp.where(silent & at_longest, resolution.silent_rounds + 1, 0),
        )
        # Known noise needs no echoes.
        factor = jnp.clip(jnp.sqrt(self.signal_to_noise * noise / typical), 0.7, 1.6)
        fitted = jnp.maximum(factor * length, self.shortest)
        known = Resolution(fitted, jnp.asarray(False), jnp.int32(4), found.silent_rounds)
        return select(noise > 0, known, found)
