"""GSBA^K's gradient estimates: a weight for each probe, and their running sum."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from querax import Answer, Goal
from querax.types import Flag, Image, Scalar


class Reading(NamedTuple):
    """The part of an answer that the estimators use.

    Attributes:
        adversarial: Whether the query met the goal.
        margin: The goal's margin in logits, which shows whether the model responded at all.
        gap: The goal's margin in probabilities, which is F of Eq. 6 when untargeted.
        targets: The probabilities of the target classes; empty when untargeted.
    """

    adversarial: Flag
    margin: Scalar
    gap: Scalar
    targets: Float[Array, " k"]

    @classmethod
    def of(cls, answer: Answer, goal: Goal) -> "Reading":
        scores = answer.probabilities
        targets = scores[:0] if goal.targets is None else scores[goal.targets]
        return cls(answer.adversarial, answer.margin, goal.margin(scores), targets)

    @classmethod
    def blank(cls, goal: Goal) -> "Reading":
        targets = jnp.zeros(goal.k if goal.is_targeted else 0, jnp.float32)
        return cls(jnp.asarray(False), jnp.float32(0), jnp.float32(0), targets)


def untargeted_walk(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 10: the rise in F."""
    return probe.gap - anchor.gap


def untargeted_boundary(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 13: F itself, which is about 0 at the anchor."""
    return probe.gap


def targeted_walk(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 9: the classes that moved the same way as the weakest target."""
    return _agreement(anchor, probe, jnp.min(probe.targets) > jnp.min(anchor.targets))


def targeted_boundary(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 12: the classes that rose if the probe is adversarial, or fell if it is not."""
    return _agreement(anchor, probe, probe.adversarial)


def _agreement(anchor: Reading, probe: Reading, upwards: Flag) -> Scalar:
    changes = probe.targets - anchor.targets  # Eq. 5
    agrees = jnp.where(upwards, changes > 0, changes < 0)  # Eqs. 8 and 11
    return jnp.sum(agrees, dtype=jnp.float32) * jnp.sum(changes, where=agrees)


def accumulate(total: Image, largest: Scalar, weight: Scalar, probe: Image) -> tuple[Image, Scalar]:
    """Adds a weighted probe to a sum that is kept in units of its `largest` weight.

    Weights are differences of probabilities, and can be small enough for the sum's norm
    to underflow. While all are zero, the sum is the latest probe: a random direction.
    """
    new_largest = jnp.maximum(largest, jnp.abs(weight))
    divisor = jnp.where(new_largest > 0, new_largest, 1)
    share = jnp.where(new_largest > 0, weight / divisor, 1)
    return (largest / divisor) * total + share * probe, new_largest
