"""Finds a first adversarial image for an untargeted goal, by adding noise."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from querax import Task, select
from querax.control import repeat
from querax.pixels import changed_pixels, pixel_count
from querax.types import Count, Flag, Image, Key, Scalar
from sparseevo_jax import draws

Noise = Literal["salt_and_pepper", "uniform", "gaussian"]

_ROUNDS = 2
_LEVELS = 109


class NoiseSearch(NamedTuple):
    """Two rounds of ever denser noise. The second refines the density that the first found.

    Uniform and Gaussian noise change every pixel, and their density is their amplitude.
    """

    candidate: Image
    round: Count
    level: Count
    top_density: Scalar
    fewest_pixels: Count  # Among adversarial candidates; above the pixel count if none.

    @property
    def finished(self) -> Flag:
        return self.round >= _ROUNDS

    @property
    def failed(self) -> Flag:
        return self.finished & (self.fewest_pixels > self.candidate[..., 0].size)

    @property
    def density(self) -> Scalar:
        return self.top_density * self.level.astype(jnp.float32) / _LEVELS


def init(task: Task, noise: Noise = "salt_and_pepper") -> NoiseSearch:
    """Returns the first candidate. With a start, the search is finished at once."""
    zero, one = jnp.int32(0), jnp.float32(1)
    if task.start is not None:
        return NoiseSearch(task.start, jnp.int32(_ROUNDS), zero, one, zero)
    search = NoiseSearch(task.source, zero, zero, one, jnp.int32(task.source[..., 0].size + 1))
    return _next_candidate(search, task, jnp.asarray(True), noise)


def tell(
    search: NoiseSearch, task: Task, adversarial: Flag, noise: Noise = "salt_and_pepper"
) -> NoiseSearch:
    """Takes the answer for `search.candidate`. A finished search stays as it is."""
    refining = search._replace(
        round=search.round + 1,
        level=jnp.int32(0),
        top_density=1.2 * search.density,
        fewest_pixels=_pixels(search, task),
    )
    active = ~search.finished
    return _next_candidate(select(active & adversarial, refining, search), task, active, noise)


def _pixels(search: NoiseSearch, task: Task) -> Count:
    return pixel_count(changed_pixels(search.candidate, task.source))


def _noisy(key: Key, source: Image, density: Scalar, noise: Noise) -> Image:
    if noise == "uniform":
        return source + density * jax.random.uniform(key, source.shape, jnp.float32, -1, 1)
    if noise == "gaussian":
        return source + density * jax.random.normal(key, source.shape, jnp.float32)
    chance = draws.uniform(key, (*source.shape[:2], 1))
    return jnp.where(chance < density / 2, 0, jnp.where(chance >= 1 - density / 2, 1, source))


def _next_candidate(search: NoiseSearch, task: Task, wanted: Flag, noise: Noise) -> NoiseSearch:
    """Goes up the levels to a candidate sparser than the best. The others cost no query."""

    def draw(carry: tuple[NoiseSearch, Flag]) -> tuple[NoiseSearch, Flag]:
        search, _ = carry
        next_round = search._replace(round=search.round + 1, level=jnp.int32(1))
        search = select(search.level < _LEVELS, search._replace(level=search.level + 1), next_round)
        key = jax.random.fold_in(task.key, search.round * _LEVELS + search.level)
        search = search._replace(candidate=_noisy(key, task.source, search.density, noise))
        return search, ~search.finished & (_pixels(search, task) >= search.fewest_pixels)

    return repeat(lambda carry: carry[1], draw, (search, wanted & ~search.finished), task)[0]
