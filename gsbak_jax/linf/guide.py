"""Moves that flip the values on which the surrogates' gradients disagree with the change."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gsbak_jax.climbing import within_mask
from querax import Goal, Surrogate, Task
from querax.distances import unit
from querax.surrogates import in_turn
from querax.types import Count, Flag, Image, Key, Scalar, Scores

_MOMENTUM = 0.75
# The threshold settles where one move in three is accepted.
_RAISING, _LOWERING, _HIGHEST_THRESHOLD = 0.15, 0.3, 3.0
_CLASS_NOISE = 0.5  # The weight of a random mix of logits, which keeps the gradients varied.


class Guide(NamedTuple):
    gradient: Image  # A running sum of the surrogates' gradients.
    threshold: Scalar  # A value flips if its gradient is so many times the typical one.

    @classmethod
    def first(cls, task: Task) -> Guide:
        return cls(jnp.zeros_like(task.source), jnp.float32(0))

    def after(self, step: Image, accepted: Flag) -> Guide:
        """Flips more values after a success. After a failure it flips fewer, and other ones."""
        threshold = self.threshold + jnp.where(accepted, -_LOWERING, jnp.float32(_RAISING))
        gradient = jnp.where((step != 0) & ~accepted, 0, self.gradient)
        return Guide(gradient, jnp.clip(threshold, 0, _HIGHEST_THRESHOLD))

    def propose(self, change: Image, gradient: Image, task: Task) -> tuple["Guide", Image]:
        """Takes in one more gradient, and returns `change` with the doubted values flipped."""
        total = _MOMENTUM * self.gradient + unit(within_mask(gradient, task))
        strength = jnp.abs(unit(total)) * (total.size * task.changeable_share) ** 0.5
        proposal = jnp.where(strength > self.threshold, jnp.sign(total), change)
        return self._replace(gradient=total), proposal


def sample_gradient(
    surrogates: tuple[Surrogate, ...], turn: Count, image: Image, task: Task, classes: int | None
) -> Image:
    """Returns a gradient of surrogate number `turn`. The model has `classes`, if that is known."""

    def sample(surrogate: Surrogate, image: Image, goal: Goal, key: Key) -> Image:
        view_key, noise_key = jax.random.split(key)

        def objective(logits: Scores) -> Scalar:
            noise = unit(jax.random.normal(noise_key, logits.shape, jnp.float32))
            return _aim(logits, goal, classes) + _CLASS_NOISE * jnp.sum(noise * logits)

        return surrogate.sampled_gradient(objective, image, view_key)

    return in_turn(surrogates, turn, sample, image, task.goal, task.key)


def _aim(logits: Scores, goal: Goal, classes: int | None) -> Scalar:
    """Follows the goal if it fits the surrogate's classes, and else erases what it recognises."""
    erasing = jnp.mean(logits) - jax.nn.logsumexp(logits)
    if classes not in (None, len(logits)) or goal.k >= len(logits):
        return erasing
    return jnp.where(goal.is_possible(len(logits)), goal.soft_margin(logits), erasing)
