"""FMN, the white-box reference for the L2 and L-infinity distances."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from querax import Answer, Attack, Goal, Status, Task, select
from querax.distances import length, unit
from querax.settings import require_choice, require_integer, require_positive
from querax.status import first_status
from querax.types import Count, Image, Real, Scalar, Scores, Whole

_USUAL_STEPS = 1000
_USUAL_STEP_SIZES = {"l2": 1.0, "linf": 10.0}
_LAST_STEP_SHARE = 0.01
_LAST_RADIUS_RATE = 0.001
_BISECTIONS = 10


class Search(NamedTuple):
    point: Image  # The next query. During the bisection, its adversarial end.
    radius: Scalar
    best: Scalar  # The least distance of a success.
    steps: Count
    bisections_left: Count
    clean_share: Scalar  # Of the way from the source to `point`: the bisection's other end.


@dataclasses.dataclass(frozen=True)
class FMN(Attack[Search]):
    """Gradient ascent on the margin, in a ball that shrinks after a success and else grows.

    It sees gradients, so it shows how far a black-box result is from the least distance.
    A forward pass with its backward pass counts as one query. It uses no randomness.

    Attributes:
        norm: "l2" or "linf".
        steps: The queries over which the steps shrink, after which it ends. The default is
            1,000, or the budget if that is less. Then a short run is not the beginning of
            a long one.
        step_size: The L2 length of the first step. The default is 1 for "l2" and 10 for "linf".
        radius_rate: The share by which the radius changes, at first.

    Example:
        >>> querax.run(FMN(norm="linf"), model, images, goal, key=key, budget=50).found.tolist()
        [True, True]

    Reference:
        Pintor, Roli, Brendel and Biggio, "Fast Minimum-norm Adversarial Attacks through
        Adaptive Norm Constraints", 2021.
    """

    norm: str = "l2"  # type: ignore[misc]
    steps: Whole | None = None
    step_size: Real | None = None
    radius_rate: Real = 0.05

    needs_scores = True
    needs_gradient = True

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, _USUAL_STEP_SIZES)
        if self.steps is not None:
            require_integer("steps", self.steps, minimum=1)
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        require_positive("radius_rate", self.radius_rate, maximum=1)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        return goal.margin(logits)

    def init(self, task: Task) -> Search:
        infinity, zero = jnp.float32(jnp.inf), jnp.int32(0)
        return Search(task.source, infinity, infinity, zero, zero, jnp.float32(0))

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        return self._step(search, task, task.source, answer)

    def begin(self, search: Search, task: Task, answer: Answer) -> Search:
        return search if task.start is None else self.resume(search, task, task.start, answer)

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        distance = self.distance.between(image, task.source)
        bisecting = Search(
            image, distance, distance, search.steps, jnp.int32(_BISECTIONS), jnp.float32(0)
        )
        return select(answer.margin > answer.clearance, bisecting, search)

    def ask(self, search: Search, task: Task) -> Image:
        middle = task.source + (1 + search.clean_share) / 2 * (search.point - task.source)
        return jnp.where(search.bisections_left > 0, middle, search.point)

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        distance, middle = self.distance.between(query, task.source), (1 + search.clean_share) / 2
        closer = search._replace(
            point=query, radius=distance, best=distance, clean_share=search.clean_share / middle
        )
        bisected = select(
            answer.margin > answer.clearance, closer, search._replace(clean_share=middle)
        )._replace(steps=search.steps + 1, bisections_left=search.bisections_left - 1)
        return select(search.bisections_left > 0, bisected, self._step(search, task, query, answer))

    def _step(self, search: Search, task: Task, point: Image, answer: Answer) -> Search:
        assert answer.gradient is not None
        # Values that cannot follow the gradient would only use up the radius.
        is_free = jnp.where(answer.gradient > 0, point < 1, point > 0)
        if task.mask is not None:
            is_free &= task.mask[..., None]
        gradient = jnp.where(is_free, answer.gradient, 0)
        steps = jnp.minimum(task.budget, _USUAL_STEPS) if self.steps is None else self.steps
        progress = jnp.minimum(jnp.float32(search.steps) / jnp.float32(steps), 1)
        decay = (1 + jnp.cos(jnp.pi * progress)) / 2
        step_size = _USUAL_STEP_SIZES[self.norm] if self.step_size is None else self.step_size
        step_size = step_size * (_LAST_STEP_SHARE + (1 - _LAST_STEP_SHARE) * decay)
        rate = _LAST_RADIUS_RATE + (self.radius_rate - _LAST_RADIUS_RATE) * decay

        fooled = answer.margin > answer.clearance
        distance = self.distance.between(point, task.source)
        best = jnp.where(fooled, jnp.minimum(distance, search.best), search.best)
        # Until a success, the radius is where a linear model would clear the boundary.
        slope = length(gradient) if self.norm == "l2" else jnp.sum(jnp.abs(gradient))
        estimate = distance + (2 * answer.clearance - answer.margin) / jnp.maximum(slope, 1e-20)
        grown = jnp.where(jnp.isinf(best), estimate, search.radius * (1 + rate))
        radius = jnp.where(fooled, jnp.minimum(search.radius * (1 - rate), best), grown)
        farthest = jnp.round(1 - task.source)
        radius = jnp.minimum(radius, self.distance.between(farthest, task.source))

        point = self.distance.project(point + step_size * unit(gradient), task.source, radius)
        return search._replace(point=point, radius=radius, best=best, steps=search.steps + 1)

    def status(self, search: Search) -> Count:
        is_over = search.steps >= (_USUAL_STEPS if self.steps is None else self.steps)
        return first_status(
            (is_over & jnp.isinf(search.best), Status.NO_START_FOUND), (is_over, Status.CONVERGED)
        )
