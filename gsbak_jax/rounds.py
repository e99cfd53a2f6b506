"""What AdaptiveGSBAK plans for a round, and hears in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gsbak_jax.cosines import Probes
from querax import Answer, Goal
from querax.types import Count, Scalar, Scores

_ROUND_OFF = 3e-7  # Equal scores can give objectives that differ by this share.


class Heard(NamedTuple):
    """The answers of a round: first the centre's, then the probes'."""

    objective: Float[Array, " queries"]
    surplus: Float[Array, " queries"]  # The margin beyond what a success needs.
    adversarial: Bool[Array, " queries"]
    valid: Bool[Array, " queries"]

    @classmethod
    def nothing(cls, queries: int) -> Heard:
        return cls(*jnp.zeros((2, queries), jnp.float32), *jnp.zeros((2, queries), bool))

    def changes(self, deficit: Scalar) -> Float[Array, " probes"]:
        """Returns each probe's change of the objective in units of the deficit, or else 0."""
        changes = self.objective[1:] - self.objective[0]
        responded = jnp.abs(changes) > _ROUND_OFF * (jnp.abs(self.objective[0]) + deficit)
        return jnp.where(self.valid[0] & self.valid[1:] & responded, changes, 0) / deficit


class Round(NamedTuple):
    """A centre and its probes. All are planned before any is answered."""

    probes: Probes
    probe_length: Scalar
    # The walk arrives close but late. So one of its queries, the scout, tries a multiple of
    # the perturbation as an early result. This is that multiple, or 0 if there is no scout.
    scout: Scalar
    heard: Heard
    answered: Count

    def after(self, answer: Answer, goal: Goal, deficit: Scalar) -> Round:
        reached = objective(answer.logits, goal, deficit)
        new = Heard(reached, answer.margin - answer.clearance, answer.adversarial, answer.valid)
        is_next = jnp.arange(len(self.heard.valid), dtype=jnp.int32) == self.answered
        heard = Heard(*map(jnp.where, [is_next] * len(new), new, self.heard, strict=True))
        return self._replace(heard=heard, answered=self.answered + 1)


def _temperature(deficit: Scalar) -> Scalar:
    return jnp.minimum(deficit / 10, 1)


def objective(logits: Scores, goal: Goal, deficit: Scalar) -> Scalar:
    """Returns the margin with a soft minimum and maximum, so that all close classes count."""
    rising, falling = goal.sides(logits)
    temperature = _temperature(deficit)
    scores = (logits - jnp.max(logits)) * (1 / temperature)
    return -temperature * (
        jax.nn.logsumexp(-scores, where=rising) + jax.nn.logsumexp(scores, where=falling)
    )


def class_weights(logits: Scores, goal: Goal, deficit: Scalar) -> Scores:
    """Returns the gradient of `objective` with respect to the logits."""
    rising, falling = goal.sides(logits)
    scores = (logits - jnp.max(logits)) / _temperature(deficit)
    return jax.nn.softmax(-scores, where=rising) - jax.nn.softmax(scores, where=falling)
