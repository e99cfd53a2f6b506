"""A sparse attack that learns how much it can remove, and what."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from querax import Attack, Status, Task, select, when
from querax.control import overwrite
from querax.pixels import over_channels, pixel_count
from querax.settings import require_between, require_choice
from querax.status import first_status
from querax.surrogates import as_surrogates
from querax.types import Count, Field, Flag, Image, Mask, Real, Scalar
from sparseevo_jax import draws, masks, moves
from sparseevo_jax.guiding import Guide, Hints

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

# The share of a retouch that outlasts a failed guided query, and any plain one.
_RETOUCH_MEMORY, _RETOUCH_MEMORY_IF_PLAIN = 0.9, 0.45


class Search(NamedTuple):
    image: Image  # The latest adversarial query.
    change: Field  # How far each of its pixels is from the source's, summed over the channels.
    pixels: Count  # How many pixels it changes.
    has_start: Flag
    scatters: Count
    share: Scalar  # Of the changed pixels, for the next removal.
    blame: Field  # Grows on the pixels of failed removals, and where a moved pixel failed.
    needed: Mask  # Pixels of `image` that cannot go alone.
    conspicuousness: Field  # Of the source. It never changes.
    # These two are None without surrogates.
    guide: Guide | None
    retouch: Image | None  # The change of colours that the next guided query also makes.

    @property
    def changed(self) -> Mask:
        return self.change > 0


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
        surrogate: A JAX model or a tuple of them, whose gradients suggest which pixels to
            change, and to which colours. Calling one is no query. docs/sparse-surrogates.md
            has the method.

    Example:
        >>> querax.run(AdaptiveSparseEvo(), model, images, goal, key=key, budget=50).found.tolist()
        [True, True]
    """

    acceptance: Real = 0.22
    size_weight: Real = 1.0
    blame_weight: Real = 1.0
    patches: bool = True
    sharpen_rate: Real = 0.15
    plateau_rate: Real = 0.7
    contrast: Real = 0.9
    surrogate: Any = None

    norm = "l0"
    needs_scores = False
    survives_float16 = True
    survives_rounding = True

    def __post_init__(self) -> None:
        for name in ("acceptance", "sharpen_rate", "plateau_rate", "contrast"):
            require_between(name, getattr(self, name), 0, 1)
        for name in ("size_weight", "blame_weight"):
            require_between(name, getattr(self, name), 0, 100)
        require_choice("patches", self.patches)
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))

    def init(self, task: Task) -> Search:
        guide = Guide.first(self.surrogate, task) if self.surrogate else None
        return _leaving_from(task, moves.conspicuousness(task.source), guide)

    def resume(self, search: Search, task: Task, image: Image, answer: Flag) -> Search:
        # The guide stays: a surrogate need not see the goal's classes in a sparse success.
        return _leaving_from(task.replace(start=image), search.conspicuousness, search.guide)

    def ask(self, search: Search, task: Task) -> Image:
        image, hints = search.image, Hints()
        if search.guide is not None and search.retouch is not None:
            hints = search.guide.hints(task, image, search.changed)
            image += jnp.where(search.guide.is_followed(task), search.retouch, 0)
        about = search, task, hints
        if task.start is None:
            image = when(~search.has_start, self._scatter, image, *about)

        # These moves yield masks and places, so that a single pass writes the query.
        rearranges = search.has_start & self._rearranges(search, task)
        removes = search.has_start & ~rearranges
        nothing = jnp.zeros_like(search.needed)
        removed, boosted = when(removes, self._removal, (nothing, nothing), *about)
        moved = when(rearranges, self._rearrangement, moves.Rearrangement.none(image), *about)
        image = when(removes & self._sharpens(task), moves.sharpened, image, boosted)
        return jnp.where(removed[..., None], task.source, moved.applied(image, task.source))

    def _scatter(self, image: Image, search: Search, task: Task, hints: Hints) -> Image:
        """Sets random pixels, mostly central ones, to colours far from their own."""
        noise_key, colour_key = draws.split(task.key)
        noise = draws.bell(noise_key, search.change.shape)
        promise = moves.centre_preference(*noise.shape) + search.conspicuousness + hints.promise
        wanted = _FIRST_SCATTER * _SCATTER_GROWTH ** search.scatters.astype(jnp.float32)
        count = jnp.minimum(wanted, 2 * noise.size).astype(jnp.int32)
        changeable = masks.changeable(task)
        chosen = masks.lowest(-promise - noise, changeable, count)
        # If covering every pixel has failed, the farthest colours are not the answer.
        contrast = jnp.where(count > pixel_count(changeable), 0.5, self.contrast)
        far = draws.uniform(colour_key, image.shape) < contrast
        farthest = moves.farthest_colours(task.source, hints.lean)
        return jnp.where(chosen[..., None], jnp.where(far, farthest, 1 - farthest), image)

    def _removal(self, _: Any, search: Search, task: Task, hints: Hints) -> tuple[Mask, Mask]:
        """Marks the pixels to remove, and those to sharpen."""
        noise_key, patch_key = draws.split(task.key)
        noise, size = draws.bell(noise_key, search.change.shape), search.pixels
        if self.patches:
            noise = jnp.where(size > _FEWEST_FOR_PATCHES, moves.patchwise(noise, patch_key), noise)
        usefulness = (
            self.size_weight * jnp.log(search.change + 1e-6)
            + self.blame_weight * search.blame
            + hints.usefulness
            + _NOISE * noise
        )
        count = jnp.clip(
            jnp.round(search.share * size.astype(jnp.float32)).astype(jnp.int32), 1, size - 1
        )
        has_untried = size - pixel_count(search.needed) >= count
        removed = masks.lowest(usefulness, search.changed & ~(search.needed & has_untried), count)

        def most_useful(_: Mask, usefulness: Field, changed: Mask) -> Mask:
            return masks.lowest(-usefulness, changed, count)

        nothing = jnp.zeros_like(removed)
        return removed, when(self._sharpens(task), most_useful, nothing, usefulness, search.changed)

    def _rearrangement(
        self, _: Any, search: Search, task: Task, hints: Hints
    ) -> moves.Rearrangement:
        noise_key, key = draws.split(task.key)
        noise = draws.bell(noise_key, search.change.shape)
        weakness = noise - _NOISE * search.blame - hints.usefulness
        suspect = masks.highest_place(weakness, search.changed)
        promise = search.conspicuousness - search.blame + hints.promise
        colours = moves.farthest_colours(task.source, hints.lean)
        about = search.image, search.changed, suspect, promise, colours
        return moves.rearrangement(task.replace(key=key), *about)

    def _sharpens(self, task: Task) -> Flag:
        # Sharpening takes the queries that rearranging is least likely to.
        return _rota(task) >= 1 - self.sharpen_rate

    def _rearranges(self, search: Search, task: Task) -> Flag:
        """Says whether this query keeps the count of pixels. `ask` and `tell` agree on it."""
        on_plateau = search.share * search.pixels.astype(jnp.float32) < _PLATEAU_PIXELS
        exhausted = pixel_count(search.needed) == search.pixels
        return jnp.asarray(self.plateau_rate > 0) & (
            exhausted | (on_plateau & (_rota(task) < self.plateau_rate))
        )

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        change = _change(query, task.source)
        pixels = pixel_count(change > 0)
        removed, added = search.changed & (change == 0), ~search.changed & (change > 0)
        learned = select(
            self._rearranges(search, task),
            _after_rearrangement(search, removed, added, answer),
            self._after_removal(search, removed, pixels == search.pixels - 1, answer),
        )
        learned = select(search.has_start, learned, search._replace(scatters=search.scatters + 1))
        after = learned._replace(
            image=overwrite(task.if_heard(answer), query, search.image),
            change=select(task.if_heard(answer), change, search.change),
            pixels=jnp.where(answer, pixels, search.pixels),
            has_start=search.has_start | answer,
        )
        if search.guide is None or search.retouch is None:
            return after
        guide = search.guide.after(self.surrogate, task, query, answer, search.has_start)
        # A retouch grows with each failure, until a success takes it in.
        memory = jnp.where(
            search.guide.is_followed(task),
            jnp.where(answer, 0, _RETOUCH_MEMORY),
            _RETOUCH_MEMORY_IF_PLAIN,
        )
        retouched = after.image + memory * search.retouch + guide.colour_step(after.changed)
        retouch = jnp.where(after.changed[..., None], jnp.clip(retouched, 0, 1) - after.image, 0)
        return after._replace(guide=guide, retouch=retouch)

    def _after_removal(self, search: Search, removed: Mask, alone: Flag, answer: Flag) -> Search:
        surprise = answer.astype(jnp.float32) - self.acceptance
        share = search.share * jnp.exp(_SHARE_LEARNING_RATE * surprise)
        one_pixel = 1 / jnp.maximum(search.pixels, 1).astype(jnp.float32)
        return search._replace(
            share=jnp.clip(share, one_pixel / 2, 0.5),
            blame=search.blame + jnp.where(removed & ~answer, jnp.where(alone, 1, _GROUP_BLAME), 0),
            needed=(search.needed | (removed & alone)) & ~answer,
        )

    def status(self, search: Search) -> Count:
        return first_status(
            (search.pixels == 1, Status.CONVERGED),
            (~search.has_start & (search.scatters >= _MOST_SCATTERS), Status.NO_START_FOUND),
        )


def _change(image: Image, source: Image) -> Field:
    return over_channels(jnp.abs(image - source))


def _leaving_from(task: Task, conspicuousness: Field, guide: Guide | None) -> Search:
    """Returns a search at the task's origin that knows nothing about its pixels."""
    change = _change(task.origin, task.source)
    return Search(
        image=task.origin,
        change=change,
        pixels=pixel_count(change > 0),
        has_start=jnp.asarray(task.start is not None),
        scatters=jnp.int32(0),
        share=jnp.float32(_FIRST_SHARE),
        blame=jnp.zeros_like(change),
        needed=jnp.zeros(change.shape, bool),
        conspicuousness=conspicuousness,
        guide=guide,
        retouch=None if guide is None else jnp.zeros_like(task.source),
    )


def _after_rearrangement(search: Search, removed: Mask, added: Mask, answer: Flag) -> Search:
    """A pixel that moves takes its blame along. If it was needed, the others still need it."""
    at = masks.place(removed)
    carried = _BLAME_FADE * jnp.where(added, search.blame[at], search.blame)
    return search._replace(
        blame=jnp.where(answer, carried, search.blame + added.astype(jnp.float32)),
        needed=jnp.where(answer, added & search.needed[at], search.needed),
    )


def _rota(task: Task) -> Scalar:
    """Returns a number in [0, 1) that the golden ratio spreads evenly over the queries.

    Unlike a random draw it is the same for a whole batch, which can then skip a move.
    """
    return (task.queries.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) >> 8).astype(
        jnp.float32
    ) / 2**24
