"""Finds a first adversarial image for an untargeted goal, by salt-and-pepper noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from querax import Task, select
from querax.distances import changed_pixels
from querax.types import Count, Flag, Image, Scalar

_ROUNDS = 2
_LEVELS = 109


def require_start_if_targeted(task: Task) -> None:
    if task.goal.is_targeted and task.start is None:
        raise ValueError(
            "a targeted label-only attack needs a start: give `starts`, "
            "images that the model puts in the target classes"
        )


class NoiseSearch(NamedTuple):
    """Two rounds of ever denser noise. The second refines the density that the first found."""

    candidate: Image
    round: Count
    level: Count
    top_density: Scalar
    fewest_pixels: Count  # Among adversarial candidates; above the pixel count if none.

    @property
    def finished(self) -> Flag:
        return self.round >= _ROUNDS

    @property
    def density(self) -> Scalar:
        return self.top_density * self.level.astype(jnp.float32) / _LEVELS


def init(task: Task) -> NoiseSearch:
    height, width, _ = task.source.shape
    zero = jnp.int32(0)
    search = NoiseSearch(task.source, zero, zero, jnp.float32(1), jnp.int32(height * width + 1))
    return _next_candidate(search, task, jnp.asarray(True))


def tell(search: NoiseSearch, task: Task, adversarial: Flag) -> NoiseSearch:
    """Takes the answer for `search.candidate`. A finished search stays as it is."""
    refining = search._replace(
        round=search.round + 1,
        level=jnp.int32(0),
        top_density=1.2 * search.density,
        fewest_pixels=_pixels(search, task),
    )
    active = ~search.finished
    return _next_candidate(select(active & adversarial, refining, search), task, active)


def _pixels(search: NoiseSearch, task: Task) -> Count:
    return jnp.sum(changed_pixels(search.candidate, task.source), dtype=jnp.int32)


def _next_candidate(search: NoiseSearch, task: Task, wanted: Flag) -> NoiseSearch:
    """Goes up the levels to a candidate sparser than the best. The others cost no query."""

    def draw(carry: tuple[NoiseSearch, Flag]) -> tuple[NoiseSearch, Flag]:
        search, _ = carry
        next_round = search._replace(round=search.round + 1, level=jnp.int32(1))
        search = select(search.level < _LEVELS, search._replace(level=search.level + 1), next_round)
        key = jax.random.fold_in(task.key, search.round * _LEVELS + search.level)
        chance = jax.random.uniform(key, (*task.source.shape[:2], 1), jnp.float32)
        half = search.density / 2
        candidate = jnp.where(chance < half, 0, jnp.where(chance >= 1 - half, 1, task.source))
        search = search._replace(candidate=candidate)
        return search, ~search.finished & (_pixels(search, task) >= search.fewest_pixels)

    return jax.lax.while_loop(lambda carry: carry[1], draw, (search, wanted & ~search.finished))[0]
