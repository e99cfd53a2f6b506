"""The search from scores inside AutoL0."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from querax import Answer, Attack, Status, Surrogate, Task, select
from querax.pixels import changed_pixels, over_channels, pixel_count
from querax.status import first_status
from querax.types import Count, Flag, Image, Mask, Scalar
from sparseevo_jax import masks, moves
from sparseevo_jax.beliefs import Prospects, Worths
from sparseevo_jax.guiding import Guide, Hints
from sparseevo_jax.stalling import count_ignored

# Which move a query makes.
_GROWTH_RATE = 0.6
_NUDGE_RATE = 0.6
_FLIP_RATE = 0.35  # Among nudges.

# How many pixels it takes.
_FIRST_PIXELS = 4  # At 32x32, and in proportion to the side.
_FIRST_SHARE = 0.4
_SHARE_LEARNING_RATE = 0.3
_EARLY_ACCEPTANCE, _ACCEPTANCE = 0.5, 0.3  # The aims before the first success, and after it.
_LEAST_CUT, _SURPLUS_CUT, _MOST_CUT = 0.05, 0.7, 0.5
_CUT_DECAY = 0.0015

# Which pixels, and which colours.
_LEAVING_NOISE, _NUDGING_NOISE = 0.5, 2.0
_CENTRE_WEIGHT = 3.0
_NUDGE_REACH = 1.2
_NUDGED_WORTH = 0.6  # The share of its worth that a nudged pixel is expected to keep.
_CONTRAST = 5.0
_HINT_WEIGHT = 2.0

# The losses that are accepted, in average worths of a pixel.
_REMOVAL_LOSS, _REMOVAL_LOSS_GROWTH = 0.15, 1.3
_SWAP_LOSS = 0.04

# The search has stalled after so many queries in a row that leave the objective as it was.
_PATIENCE = 300


class Search(NamedTuple):
    image: Image  # The last accepted query, which need not be adversarial.
    pixels: Count  # How many pixels it changes.
    objective: Scalar  # Of `image`.
    source_objective: Scalar
    fewest: Scalar  # The pixels of the best success; inf until there is one.
    limit: Scalar  # The most pixels that `image` should change. It is below `fewest`.
    share: Scalar  # Of the changed pixels, for the next addition or swap.
    rejections: Scalar  # In a row.
    ignored_queries: Count
    worths: Worths
    prospects: Prospects
    guide: Guide | None  # None without surrogates.

    @property
    def average_worth(self) -> Scalar:
        gain = jnp.maximum(self.objective - self.source_objective, 1e-6)
        return gain / jnp.float32(jnp.maximum(self.pixels, 1))


class Move(NamedTuple):
    """How many pixels a query takes away and adds. A nudge shifts or recolours a single one."""

    leaving: Count
    arriving: Count
    nudges: Flag
    flips: Flag  # Whether the nudge flips a channel, and leaves the pixel in its place.
    channel: Scalar  # A uniform draw.


@dataclasses.dataclass(frozen=True)
class PixelSwap(Attack[Search]):
    """Raises the score with fewer pixels than its best success has, until it succeeds again.

    It adds pixels until the first success. After each success it removes those of least
    worth, and then swaps them for others. It leaves from the source, even if there is a
    start. docs/sparse-from-scores.md has the method.

    Attributes:
        surrogate: The surrogates that suggest where pixels arrive, and in which colours.
    """

    surrogate: tuple[Surrogate, ...] = ()

    norm = "l0"
    needs_scores = True
    survives_rounding = True

    def init(self, task: Task) -> Search:
        zero, zeros = jnp.float32(0), jnp.zeros(task.source.shape[:2], jnp.float32)
        return Search(
            image=task.source,
            pixels=jnp.int32(0),
            objective=zero,
            source_objective=zero,
            fewest=jnp.float32(jnp.inf),
            limit=jnp.sum(masks.changeable(task), dtype=jnp.float32),
            share=jnp.float32(_FIRST_SHARE),
            rejections=zero,
            ignored_queries=jnp.int32(0),
            worths=Worths(zeros, zeros),
            prospects=Prospects.blank(zeros),
            guide=Guide.first(self.surrogate, task) if self.surrogate else None,
        )

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        objective = self.objective(answer.logits, task.goal)
        return search._replace(objective=objective, source_objective=objective)

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        search = self._moved_to(search._replace(ignored_queries=jnp.int32(0)), task, image, answer)
        ones = jnp.ones_like(search.worths.mean)
        return _cut(search._replace(worths=Worths(search.average_worth * ones, ones)), answer)

    def _moved_to(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        return search._replace(
            image=image,
            pixels=pixel_count(changed_pixels(image, task.source)),
            objective=self.objective(answer.logits, task.goal),
            rejections=jnp.float32(0),
            worths=search.worths.aged(),
            prospects=search.prospects.aged(),
        )

    def ask(self, search: Search, task: Task) -> Image:
        move, changed = _next_move(search, task), changed_pixels(search.image, task.source)
        height, width, channels = task.source.shape
        hints = Hints() if search.guide is None else search.guide.hints(task, search.image, changed)
        # Gumbel noise turns the highest log weights into a draw. Its differences are logistic.
        noise = jax.random.gumbel(task.key, (2 + channels, height, width), jnp.float32)

        doubt = _LEAVING_NOISE * jnp.sqrt(search.worths.variance)
        weakness = jnp.where(move.nudges, _NUDGING_NOISE, doubt) * (noise[0] - noise[1])
        weakness -= search.worths.mean / search.average_worth
        leaving = masks.highest(weakness, changed, move.leaving)

        anywhere = _CENTRE_WEIGHT * moves.centre_preference(height, width)
        largest_change = jnp.square(moves.farthest_colours(task.source) - task.source)
        anywhere += over_channels(largest_change) + search.prospects.promise()
        nearby = moves.closeness(masks.place(leaving), changed.shape, _NUDGE_REACH)
        preference = jnp.where(move.nudges, nearby, anywhere)
        preference += search.prospects.novelty() + _HINT_WEIGHT * hints.promise + noise[1]
        free = masks.changeable(task) & ~changed
        stays = move.flips | ~jnp.any(free)
        arriving = masks.highest(preference, jnp.where(stays, leaving, free), move.arriving)

        coins = jnp.moveaxis(noise[2:] - noise[2:, ::-1, ::-1], 0, -1)
        fresh = coins + _CONTRAST * (1 - 2 * (task.source - hints.lean)) > 0
        own = search.image[masks.place(leaving)] > 0.5
        own ^= stays & moves.one_of(channels, move.channel)
        colours = jnp.where(move.nudges, own[None, None], fresh).astype(jnp.float32)
        image = jnp.where(leaving[..., None], task.source, search.image)
        return jnp.where(arriving[..., None], colours, image)

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        move, touched = _next_move(search, task), changed_pixels(query, search.image)
        leaving = touched & changed_pixels(search.image, task.source)
        arriving = touched & changed_pixels(query, task.source)
        objective = self.objective(answer.logits, task.goal)
        gain = objective - search.objective
        fooled = answer.margin > answer.clearance
        accepted = fooled | (gain > -_bearable_loss(search, move))

        learned = _learn(search, move, leaving, arriving, gain, accepted)
        stayed = learned._replace(rejections=search.rejections + 1)
        after = select(accepted, self._moved_to(learned, task, query, answer), stayed)
        # A cut may have been too deep, so the limit creeps back up to one below the best.
        eased = jnp.minimum(search.limit * (1 + _CUT_DECAY), search.fewest - 1)
        after = after._replace(limit=jnp.where(jnp.isinf(search.fewest), search.limit, eased))
        after = select(answer.valid, select(fooled, _cut(after, answer), after), search)
        ignored = count_ignored(search.ignored_queries, answer, objective, search.objective)
        if search.guide is not None:
            # Only the places and colours of arriving pixels are guided.
            guide = search.guide.after(self.surrogate, task, query, accepted, move.arriving > 0)
            after = after._replace(guide=guide)
        return after._replace(ignored_queries=ignored)

    def status(self, search: Search) -> Count:
        return first_status(
            (search.fewest == 1, Status.CONVERGED),
            (search.ignored_queries >= _PATIENCE, Status.STALLED),
        )


def _next_move(search: Search, task: Task) -> Move:
    """Draws this query's move. `ask` and `tell` agree on it."""
    grows, nudges, flips, channel = jax.random.uniform(
        jax.random.fold_in(task.key, 1), (4,), jnp.float32
    )
    first = math.ceil(_FIRST_PIXELS * math.sqrt(task.source[..., 0].size) / 32)
    count = jnp.maximum(jnp.round(search.share * jnp.float32(search.pixels)), 1)
    room = jnp.int32(search.limit) - search.pixels
    resizes = (room < 0) | (search.pixels == 0) | ((room > 0) & (grows < _GROWTH_RATE))
    # Nudges matter once swaps have come down to a few pixels.
    nudges = ~resizes & jnp.isfinite(search.fewest) & (nudges * count < _NUDGE_RATE)
    count = jnp.where(nudges, 1, jnp.where(search.pixels == 0, first, jnp.int32(count)))
    return Move(
        leaving=jnp.where(resizes, jnp.maximum(-room, 0), count),
        arriving=jnp.where(resizes, jnp.clip(room, 0, count), count),
        nudges=nudges,
        flips=nudges & (flips < _FLIP_RATE),
        channel=channel,
    )


def _bearable_loss(search: Search, move: Move) -> Scalar:
    """Returns how far the objective may fall. It grows with each rejection, so none is final."""
    removed = jnp.float32(move.leaving - move.arriving)
    for_removal = removed * _REMOVAL_LOSS * _REMOVAL_LOSS_GROWTH**search.rejections
    for_swap = _SWAP_LOSS * search.rejections / jnp.float32(jnp.maximum(search.pixels, 1))
    return search.average_worth * jnp.select([removed > 0, removed == 0], [for_removal, for_swap])


def _learn(
    search: Search, move: Move, leaving: Mask, arriving: Mask, gain: Scalar, accepted: Flag
) -> Search:
    """Updates the beliefs, and the share of the pixels that a move takes."""
    kept = _NUDGED_WORTH * jnp.sum(search.worths.mean, where=leaving)
    expected = jnp.where(move.nudges, kept, search.prospects.usual_worth)
    worths = search.worths.after(leaving, arriving, expected, gain)
    worth = worths.mean[masks.place(arriving)]
    is_sample = jnp.any(arriving) & ~move.nudges

    aim = jnp.where(jnp.isinf(search.fewest), _EARLY_ACCEPTANCE, _ACCEPTANCE)
    share = search.share * jnp.exp(_SHARE_LEARNING_RATE * (jnp.float32(accepted) - aim))
    share = jnp.clip(share, 0.5 / jnp.float32(jnp.maximum(search.pixels, 1)), 0.5)
    return search._replace(
        share=jnp.where(is_sample, share, search.share),
        # A pixel whose new colour was rejected keeps the worth of its old one.
        worths=select(move.flips & ~accepted, search.worths, worths),
        prospects=search.prospects.after(arriving, worth, is_sample),
    )


def _cut(search: Search, answer: Answer) -> Search:
    """Notes that `search.image` is a success, and lowers the limit by what its margin can spare."""
    pixels = jnp.float32(search.pixels)
    surplus = answer.margin / (search.average_worth * jnp.maximum(pixels, 1))
    cut = jnp.clip(_LEAST_CUT + _SURPLUS_CUT * surplus, 0, _MOST_CUT)
    return search._replace(fewest=pixels, limit=jnp.clip(pixels * (1 - cut) + 0.5, 1, pixels - 1))
