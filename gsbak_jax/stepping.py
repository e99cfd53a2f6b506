"""How far AdaptiveGSBAK moves in a round: along the boundary, and across it."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from querax.distances import unit
from querax.types import Count, Flag, Image, Real, Scalar


@dataclasses.dataclass(frozen=True)
class StepRule:
    """Sets the step, which is the distance that a round moves for each of its probes.

    The walk is the time before the first success. Short steps arrive closest, but a far
    goal is reached in fewer queries by long ones. After the walk, a round turns the
    perturbation by an angle that shrinks as the queries grow.

    Attributes:
        probes: How many probes a round has.
        angle: The first turn, in radians for 12 probes.
        first_step: The shortest step of the walk.
        patient_rounds: After so many, that shortest step has doubled.
        urgent_stride: It grows until a round moves this far.
        wanted_yield: The share of the promised gain above which the walk's step grows.
        annealing_queries: After so many, the squared turn has halved.
        saturating_radius: Slopes flatten over about this length, so farther from the source
            an equal angle would overshoot.
    """

    probes: int
    angle: Real
    first_step: float
    patient_rounds: int
    urgent_stride: float
    wanted_yield: float = 0.65
    annealing_queries: int = 300
    saturating_radius: float = 6.0

    def stride(self, step: Scalar | float) -> Scalar:
        """Returns how far a whole round moves."""
        return jnp.float32(step * math.sqrt(self.probes))

    def adapted(self, step: Scalar, gain: Scalar, promised: Scalar) -> Scalar:
        """Lengthens a step that yielded most of what its slopes promised, and else shortens it."""
        achieved = gain / jnp.where(promised > 0, promised, jnp.inf)
        excess = jnp.clip(achieved - self.wanted_yield, -1, 1)
        return step * jnp.exp(jnp.where(excess > 0, 0.5, 0.2) * excess)

    def due(self, walk_step: Scalar, walking: Flag, radius: Scalar, queries: Count) -> Scalar:
        """Returns the step at this radius, after so many queries."""
        spent = queries.astype(jnp.float32)
        damping = (1 + spent / self.annealing_queries) * (1 + radius / self.saturating_radius)
        turn = self.angle * radius * jax.lax.rsqrt(12 * damping)
        urgency = 1 + jnp.square(spent / (self.patient_rounds * (self.probes + 1)))
        longest_floor = max(self.urgent_stride / math.sqrt(self.probes), self.first_step)
        floor = jnp.maximum(jnp.minimum(self.first_step * urgency, longest_floor), 0.9 * turn)
        return jnp.where(walking, jnp.maximum(walk_step, floor), turn)


@dataclasses.dataclass(frozen=True)
class BoundaryHolder:
    """Rescales the perturbation so that it stays just adversarial, without a bisection.

    Attributes:
        gain: How much of the last error a round corrects.
        aim: The margin to keep, as a share of what the source lacked.
        largest_shrink: The largest share of the radius to remove in a round.
    """

    gain: float = 1.5
    aim: float = 0.002
    largest_shrink: float = 0.3

    def rescaled(self, perturbation: Image, radius: Scalar, surplus: Scalar, turn: Scalar) -> Image:
        """Takes the last radius, and its spare margin as a share of what the source lacked.

        The margin rose by about that much from the source to here, which gives the radial
        slope more reliably than a probe does.
        """
        growth = jnp.clip(self.gain * (self.aim - surplus), -self.largest_shrink, turn**2 / 2)
        return (1 + growth) * radius * unit(perturbation)
