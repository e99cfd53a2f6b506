"""PGD0, the white-box sparse attack, with a search over its number of pixels."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from querax import Answer, Attack, Goal, Status, Task, select, when
from querax.settings import require_choice, require_integer, require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Real, Scalar, Scores, Whole
from sparseevo_jax import masks


class Plan(NamedTuple):
    steps: Whole
    step_size: Real
    most_pixels: Whole


# SparseEvo's authors' settings, by whether the image is small and whether the goal is targeted.
_PLANS = {
    (True, False): Plan(100, 120_000 / 255 / 3072, 100),
    (True, True): Plan(250, 120_000 / 255 / 3072, 200),
    (False, False): Plan(2000, 0.05, 800),
    (False, True): Plan(5000, 0.025, 4000),
}


class Search(NamedTuple):
    point: Image  # The next query.
    steps: Count  # Made with this number of pixels.
    too_few: Count
    enough: Count  # Only a guess until `has_fooled`.
    has_fooled: Flag


@dataclasses.dataclass(frozen=True)
class PGD0(Attack[Search]):
    """Projected gradient ascent on k pixels, inside a bisection on k.

    It sees gradients. A forward pass with its backward pass counts as one query. A start,
    if given, is only a first result. Settings left at None are those of SparseEvo's
    authors, for the image's size and the goal.

    Attributes:
        steps: The queries for each k.
        step_size: The mean absolute change that a step makes to a value, before projection.
        most_pixels: The upper end of the bisection. It doubles while it does not suffice.
        resolution: The bisection ends when its ends are at most this far apart.
        margin_loss: Whether to raise the goal's margin, in place of the published losses.

    Example:
        >>> querax.run(PGD0(), model, images, goal, key=key, budget=200).found.tolist()
        [True, True]

    Reference:
        Croce and Hein, "Sparse and Imperceivable Adversarial Attacks", 2019.
    """

    steps: Whole | None = None
    step_size: Real | None = None
    most_pixels: Whole | None = None
    resolution: Whole = 5
    margin_loss: bool = False

    norm = "l0"
    needs_scores = True
    needs_gradient = True
    survives_rounding = True

    def __post_init__(self) -> None:
        for name in ("steps", "most_pixels"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), minimum=1)
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        require_integer("resolution", self.resolution, minimum=1)
        require_choice("margin_loss", self.margin_loss)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        if self.margin_loss:
            return goal.margin(logits)
        if goal.targets is None or goal.k > 1:
            return goal.soft_margin(logits)
        # The target's logit less all the others, once the logits are centred.
        return logits[goal.targets[0]] - jnp.mean(logits)

    def _plan(self, task: Task) -> Plan:
        pixels = task.source[..., 0].size
        default = _PLANS[masks.is_small(task.source), task.goal.is_targeted]
        given = {name: getattr(self, name) for name in Plan._fields}
        plan = default._replace(**{name: x for name, x in given.items() if x is not None})
        return plan._replace(most_pixels=jnp.minimum(plan.most_pixels, pixels))

    def _pixels(self, search: Search) -> Count:
        is_open = search.enough - search.too_few > self.resolution
        return jnp.where(is_open, (search.too_few + search.enough) // 2, search.enough)

    def init(self, task: Task) -> Search:
        zero, most = jnp.int32(0), jnp.int32(self._plan(task).most_pixels)
        search = Search(task.source, zero, zero, most, jnp.asarray(False))
        return self._moved_to(_random_image(task.source, task.key), search, task)

    def _moved_to(self, wanted: Image, search: Search, task: Task) -> Search:
        point = self.distance.project(task.confine(wanted), task.source, self._pixels(search))
        return search._replace(point=point)

    def ask(self, search: Search, task: Task) -> Image:
        return search.point

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        assert answer.gradient is not None
        plan, pixels = self._plan(task), self._pixels(search)
        fooled = answer.margin > answer.clearance
        ended = fooled | (search.steps + 1 >= plan.steps)
        doubled = jnp.minimum(2 * pixels, task.source[..., 0].size)
        failed = search._replace(
            too_few=pixels, enough=jnp.where(pixels == search.enough, doubled, search.enough)
        )
        succeeded = search._replace(enough=pixels, has_fooled=jnp.asarray(True))
        search = select(fooled, succeeded, select(ended, failed, search))

        typical = jnp.maximum(jnp.mean(jnp.abs(answer.gradient)), 1e-30)
        stepped = query + (plan.step_size / typical) * answer.gradient
        wanted = when(ended, _random_image, stepped, task.key)
        search = search._replace(steps=jnp.where(ended, 0, search.steps + 1))
        return self._moved_to(wanted, search, task)

    def status(self, search: Search) -> Count:
        gap = search.enough - search.too_few
        return first_status(
            (search.has_fooled & (gap <= self.resolution), Status.CONVERGED),
            (gap == 0, Status.NO_START_FOUND),
        )


def _random_image(like: Image, key: Key) -> Image:
    return jax.random.uniform(key, like.shape, jnp.float32)
