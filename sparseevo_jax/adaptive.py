"""A sparse attack that learns how much it can remove, and what."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from querax import Attack, Status, Task, select, when
from querax.pixels import changed_pixels, pixel_count
from querax.settings import require_between, require_choice
from querax.status import first_status
from querax.types import Count, Field, Flag, Image, Mask, Real, Scalar
from sparseevo_jax import masks, moves

# The start of an untargeted attack.
_FIRST_SCATTER = 2.0
_SCATTER_GROWTH = 1.3
_MOST_SCATTERS = 500

# Removal.
_FIRST_SHARE = 0.2
_SHARE_LEARNING_RATE = 0.3
_NOISE = 1.5
_GROUP_BLAME = 0.25
_FEWEST_FOR_PATCHES = 40

# The plateau begins where a removal takes fewer pixels than this.
_PLATEAU_PIXELS = 2.0
_BLAME_FADE = 0.9


class Search(NamedTuple):
    image: Image  # The latest adversarial query.
    pixels: Count  # How many pixels it changes.
    has_start: Flag
    scatters: Count
    share: Scalar  # Of the changed pixels, for the next removal.
    blame: Field  # Grows on the pixels of failed removals.
    needed: Mask  # Pixels of `image` that cannot go alone.


@dataclasses.dataclass(frozen=True)
class AdaptiveSparseEvo(Attack[Search]):
    """Finds few pixels that fool a model, from its labels alone.

    It keeps one adversarial image. A query removes the pixels that seem least useful, in a
    number that follows the recent rate of success. When only single pixels can still go,
    it also recolours and moves pixels, which opens new removals. docs/adaptive.md has the
    method. The defaults suit any image size and goal.

    Attributes:
        acceptance: The share of removals that should succeed.
        size_weight: How much the logarithm of a pixel's change counts in its usefulness.
        blame_weight: How much its part in failed removals counts.
        patches: Whether neighbouring pixels tend to be removed together.
        sharpen_rate: The share of queries on which a removal also sharpens useful pixels.
        plateau_rate: The share of queries on the plateau that rearrange a pixel.
        contrast: The chance that a channel of a starting pixel takes its farther extreme.

    Example:
        >>> querax.run(AdaptiveSparseEvo(), model, images, goal, key=key, budget=50).found.tolist()
        [True, True]
    """

    acceptance: Real = 0.22
    size_weight: Real = 1.0
    blame_weight: Real = 1.0
    patches: bool = True
    sharpen_rate: Real = 0.15
    plateau_rate: Real = 0.6
    contrast: Real = 0.9

    norm = "l0"
    needs_scores = False
    survives_rounding = True

    def __post_init__(self) -> None:
        for name in ("acceptance", "sharpen_rate", "plateau_rate", "contrast"):
            require_between(name, getattr(self, name), 0, 1)
        for name in ("size_weight", "blame_weight"):
            require_between(name, getattr(self, name), 0, 100)
        require_choice("patches", self.patches)

    def init(self, task: Task) -> Search:
        return Search(
            image=task.origin,
            pixels=pixel_count(changed_pixels(task.origin, task.source)),
            has_start=jnp.asarray(task.start is not None),
            scatters=jnp.int32(0),
            share=jnp.float32(_FIRST_SHARE),
            blame=jnp.zeros(task.source.shape[:2], jnp.float32),
            needed=jnp.zeros(task.source.shape[:2], bool),
        )

    def ask(self, search: Search, task: Task) -> Image:
        noise_key, key = jax.random.split(task.key)
        noise = jax.random.normal(noise_key, search.blame.shape, jnp.float32)
        rearranges = self._rearranges(search, task)
        options = [
            (search.has_start & rearranges, self._rearrangement),
            (search.has_start & ~rearranges, self._removal),
        ]
        if task.start is None:
            options.append((~search.has_start, self._scatter))
        query = search.image
        for wanted, move in options:
            query = when(wanted, move, query, search, task.replace(key=key), noise)
        return query

    def _rearrangement(self, image: Image, search: Search, task: Task, noise: Field) -> Image:
        changed = changed_pixels(image, task.source)
        suspect = masks.highest_one(noise - _NOISE * search.blame, changed)
        return moves.rearranged(task, image, changed, suspect, noise)

    def _scatter(self, image: Image, search: Search, task: Task, noise: Field) -> Image:
        """Sets random pixels, mostly central ones, to colours far from their own."""
        ranks = -moves.centre_preference(*noise.shape) - noise
        wanted = _FIRST_SCATTER * _SCATTER_GROWTH ** search.scatters.astype(jnp.float32)
        count = jnp.minimum(wanted, 2 * noise.size).astype(jnp.int32)
        changeable = masks.changeable(task)
        chosen = masks.lowest(ranks, changeable, count)
        # If covering every pixel has failed, the farthest colours are not the answer.
        contrast = jnp.where(count > pixel_count(changeable), 0.5, self.contrast)
        far = (
            jax.random.bits(task.key, task.source.shape, jnp.uint8).astype(jnp.float32)
            < 256 * contrast
        )
        farthest = moves.farthest_colours(task.source)
        return jnp.where(chosen[..., None], jnp.where(far, farthest, 1 - farthest), image)

    def _removal(self, image: Image, search: Search, task: Task, noise: Field) -> Image:
        changed, size = changed_pixels(image, task.source), search.pixels
        if self.patches:
            noise = when(size > _FEWEST_FOR_PATCHES, moves.patchwise, noise, task.key)
        change = sum(jnp.unstack(jnp.square(image - task.source), axis=-1))
        usefulness = (
            self.size_weight * jnp.log(change + 1e-12) / 2
            + self.blame_weight * search.blame
            + _NOISE * noise
        )
        count = jnp.clip(
            jnp.round(search.share * size.astype(jnp.float32)).astype(jnp.int32), 1, size - 1
        )
        untried = changed & ~search.needed
        removed = masks.lowest(
            usefulness, jnp.where(pixel_count(untried) >= count, untried, changed), count
        )

        def sharpen(image: Image, usefulness: Field) -> Image:
            boosted = masks.lowest(-usefulness, changed, count)
            return jnp.where(boosted[..., None], moves.sharpened(image), image)

        # Sharpening takes the queries that rearranging is least likely to.
        image = when(_rota(task) >= 1 - self.sharpen_rate, sharpen, image, usefulness)
        return jnp.where(removed[..., None], task.source, image)

    def _rearranges(self, search: Search, task: Task) -> Flag:
        """Says whether this query keeps the count of pixels. `ask` and `tell` agree on it."""
        on_plateau = search.share * search.pixels.astype(jnp.float32) < _PLATEAU_PIXELS
        exhausted = pixel_count(search.needed) == search.pixels
        return jnp.asarray(self.plateau_rate > 0) & (
            exhausted | (on_plateau & (_rota(task) < self.plateau_rate))
        )

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        changed, kept = (changed_pixels(image, task.source) for image in (search.image, query))
        removed, added = changed & ~kept, kept & ~changed

        # A pixel that moves takes its blame along.
        carried = jnp.where(added, jnp.sum(search.blame, where=removed), search.blame)
        rearranged = search._replace(blame=jnp.where(answer, _BLAME_FADE * carried, search.blame))

        alone = pixel_count(removed) == 1
        surprise = answer.astype(jnp.float32) - self.acceptance
        one_pixel = 1 / jnp.maximum(search.pixels, 1).astype(jnp.float32)
        thinned = search._replace(
            share=jnp.clip(
                search.share * jnp.exp(_SHARE_LEARNING_RATE * surprise), one_pixel / 2, 0.5
            ),
            blame=search.blame + jnp.where(removed & ~answer, jnp.where(alone, 1, _GROUP_BLAME), 0),
            needed=search.needed | (removed & alone),
        )

        scattered = search._replace(scatters=search.scatters + 1)
        search = select(
            search.has_start,
            select(self._rearranges(search, task), rearranged, thinned),
            scattered,
        )
        return search._replace(
            image=jnp.where(answer, query, search.image),
            has_start=search.has_start | answer,
            needed=search.needed & ~answer,
            pixels=jnp.where(answer, pixel_count(kept), search.pixels),
        )

    def status(self, search: Search) -> Count:
        return first_status(
            (search.pixels == 1, Status.CONVERGED),
            (~search.has_start & (search.scatters >= _MOST_SCATTERS), Status.NO_START_FOUND),
        )


def _rota(task: Task) -> Scalar:
    """Returns a number in [0, 1) that the golden ratio spreads evenly over the queries.

    Unlike a random draw it is the same for a whole batch, which can then skip a move.
    """
    return (task.queries.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) >> 8).astype(
        jnp.float32
    ) / 2**24
