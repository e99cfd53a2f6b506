"""GSBA^K's gradient estimates: a weight for each probe, and their running sum."""

from collections.abc import Callable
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
    def of(cls, answer: Answer, goal: Goal) -> Reading:
        scores = answer.probabilities
        targets = scores[:0] if goal.targets is None else scores[goal.targets]
        return cls(answer.adversarial, answer.margin, goal.margin(scores), targets)

    @classmethod
    def blank(cls, goal: Goal) -> Reading:
        targets = jnp.zeros(goal.k if goal.is_targeted else 0, jnp.float32)
        return cls(jnp.asarray(False), jnp.float32(0), jnp.float32(0), targets)


Estimator = Callable[[Reading, Reading], Scalar]  # From the anchor and a probe, to a weight.


def gap_rise(anchor: Reading, probe: Reading) -> Scalar:
    """Eqs. 10 and 15: the rise in F."""
    return probe.gap - anchor.gap


def gap(anchor: Reading, probe: Reading) -> Scalar:
    """Eqs. 13 and 21: F itself, which is about 0 at the anchor."""
    return probe.gap


def logit_margin(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 22."""
    return probe.margin


def decision(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 18, which is CGBA's: 1 if the probe is adversarial, and else -1."""
    return jnp.where(probe.adversarial, jnp.float32(1), -1)


def weakest_rise(anchor: Reading, probe: Reading) -> Scalar:
    """Eqs. 14 and 20: the rise in the lowest target probability."""
    return jnp.min(probe.targets) - jnp.min(anchor.targets)


def total_rise(anchor: Reading, probe: Reading) -> Scalar:
    """Eq. 19: the rise in the sum of the target probabilities."""
    return jnp.sum(probe.targets - anchor.targets)


def _agreement(lead: Estimator, *, count: bool = True, strength: bool = True) -> Estimator:
    """Weighs the targets that moved the way `lead` did: by their number, their change or both."""

    def weight(anchor: Reading, probe: Reading) -> Scalar:
        upwards = lead(anchor, probe) > 0
        changes = probe.targets - anchor.targets  # Eq. 5
        agrees = jnp.where(upwards, changes > 0, changes < 0)  # Eqs. 8 and 11
        size = jnp.sum(changes, where=agrees) if strength else jnp.where(upwards, 1.0, -1.0)
        return jnp.sum(agrees, dtype=jnp.float32) * size if count else size

    return weight


targeted_walk = _agreement(weakest_rise)  # Eq. 9
targeted_boundary = _agreement(decision)  # Eq. 12

WALK_METHODS: dict[int, Estimator] = {
    1: weakest_rise,
    2: gap_rise,
    3: _agreement(weakest_rise, strength=False),  # Eq. 16
    4: _agreement(weakest_rise, count=False),  # Eq. 17
}
BOUNDARY_APPROACHES: dict[int, Estimator] = {
    1: decision,
    2: total_rise,
    3: weakest_rise,
    4: gap,
    5: logit_margin,
    6: _agreement(decision, strength=False),  # Eq. 23
    7: _agreement(decision, count=False),  # Eq. 24
}


def choose(goal: Goal, method: int | None, approach: int | None) -> tuple[Estimator, Estimator]:
    """Returns the estimators for the walk and for the boundary. None is the paper's own."""
    walk, boundary = (targeted_walk, targeted_boundary) if goal.is_targeted else (gap_rise, gap)
    walk = walk if method is None else WALK_METHODS[method]
    boundary = boundary if approach is None else BOUNDARY_APPROACHES[approach]
    if not (goal.is_targeted or {walk, boundary} <= {gap_rise, gap, logit_margin, decision}):
        raise ValueError(
            "an untargeted goal has no target classes to weigh: "
            "walk_method must be 2, and boundary_approach 1, 4 or 5"
        )
    return walk, boundary


def accumulate(total: Image, largest: Scalar, weight: Scalar, probe: Image) -> tuple[Image, Scalar]:
    """Adds a weighted probe to a sum that is kept in units of its `largest` weight.

    Weights are differences of probabilities, and can be small enough for the sum's norm
    to underflow. While all are zero, the sum is the latest probe: a random direction.
    """
    new_largest = jnp.maximum(largest, jnp.abs(weight))
    divisor = jnp.where(new_largest > 0, new_largest, 1)
    share = jnp.where(new_largest > 0, weight / divisor, 1)
    return largest / divisor * total + share * probe, new_largest
