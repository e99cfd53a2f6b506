"""The first queries of an L2 attack with surrogates, which try what fools those."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from gsbak_jax.gradients import Request
from querax import Task
from querax.distances import unit
from querax.types import Count, Flag, Image, Real, Scalar

_STEPS_PER_QUERY = 4
_BLUR = 0.7
_LEAST_FACTOR, _GREATEST_FACTOR = 0.6, 2.5  # On the radius, from one query to the next.


class Transfer(NamedTuple):
    """Before each query, a few steps along the surrogates' gradients turn the perturbation.

    The answer then sets the radius at which the next steps are taken.
    """

    radius: Scalar

    @classmethod
    def first(cls, task: Task) -> Transfer:
        return cls(jnp.maximum(usual_radius(task), within_stop_at(task)))

    def request(self, task: Task, perturbation: Image, queries: Count) -> Request:
        """Takes the last query's perturbation, and how many such queries there have been."""
        steps = _STEPS_PER_QUERY * queries
        weight = 1 / jnp.clip(steps.astype(jnp.float32) ** 0.65, 3, 6)
        count = jnp.int32(_STEPS_PER_QUERY)
        return Request(
            count, steps, _BLUR, 0.0, task.source, self.radius, unit(perturbation), weight
        )

    def after(self, task: Task, progress: Real, is_adversarial: Flag) -> Transfer:
        """Takes the share of the way from the source's margin to a success that a query came."""
        greatest = jnp.where(is_adversarial, 0.95, _GREATEST_FACTOR)
        factor = jnp.clip(1 / jnp.maximum(progress, 1e-3), _LEAST_FACTOR, greatest)
        # A target seldom carries over, and is better walked to from nearby.
        longest = math.sqrt(task.source.size) / (40 if task.goal.is_targeted else 8)
        radius = jnp.minimum(factor * self.radius, longest)
        return Transfer(jnp.maximum(radius, within_stop_at(task)))


def usual_radius(task: Task) -> float:
    """Returns about the L2 length at which a surrogate's perturbation carries over."""
    height, width, _ = task.source.shape
    return 1.5 * (height * width / 224**2) ** 0.42


def within_stop_at(task: Task) -> Real:
    """No smaller radius would end the search sooner."""
    return 0.999 * task.stop_at
