"""BruSLeAttack, the score-based sparse attack at a fixed number of pixels."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from querax import Answer, Attack, Goal, Status, Task, when
from querax.pixels import pixel_count
from querax.settings import require_integer, require_positive
from querax.status import first_status
from querax.types import Count, Field, Flag, Image, Key, Mask, Real, Scalar, Scores, Whole
from sparseevo_jax import masks
from sparseevo_jax.stalling import count_ignored

_UNIFORM_SETS = 10
_PATIENCE = 1000
_PRIOR = 0.01  # Added to both counts of a pixel, so that an untried one has a weight of 1.


class Search(NamedTuple):
    colours: Image  # What each pixel becomes when it is chosen.
    chosen: Mask  # The best set so far.
    objective: Scalar  # Of `chosen`.
    candidate: Mask  # The set of the next query.
    missed: Field  # For each pixel, the rejected candidates that dropped it.
    uses: Field
    steps: Count
    ignored_queries: Count  # In a row, that left the objective as it was.
    succeeded: Flag


@dataclasses.dataclass(frozen=True)
class BruSLeAttack(Attack[Search]):
    """Searches for a set of pixels, whose random colours are fixed at the outset.

    A query replaces a shrinking share of the set, and tends to keep the pixels whose loss
    has hurt before. It stops at its first success, which changes at most `pixels` pixels.
    So each number needs a run of its own. A start, if given, is only a first result.

    Attributes:
        pixels: The size of the set.
        first_share: The share of the set that is replaced, before it shrinks. The default
            is 0.3 for untargeted goals and 0.05 for targeted ones.

    Example:
        >>> attack = BruSLeAttack(pixels=10)
        >>> querax.run(attack, model, images, goal, key=key, budget=300).distance.tolist()
        [10.0, 10.0]

    Reference:
        Vo, Abbasnejad and Ranasinghe, "BruSLeAttack: A Query-Efficient Score-Based
        Black-Box Sparse Adversarial Attack", 2024.
    """

    pixels: Whole = 40
    first_share: Real | None = None

    norm = "l0"
    needs_scores = True
    survives_rounding = True

    def __post_init__(self) -> None:
        require_integer("pixels", self.pixels, minimum=1)
        if self.first_share is not None:
            require_positive("first_share", self.first_share, maximum=1)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        if goal.is_targeted or goal.k > 1:
            return goal.soft_margin(logits)
        # log(1 - p_label + p_rival) ranks images as the published loss does, without saturating.
        rival, labels = goal.sides(logits)
        counted = (~labels).astype(jnp.float32) + rival.astype(jnp.float32)
        return jax.nn.logsumexp(logits, b=counted) - jax.nn.logsumexp(logits)

    def init(self, task: Task) -> Search:
        colour_key, key = jax.random.split(task.key)
        zeros = jnp.zeros(task.source.shape[:2], jnp.float32)
        noise = jax.random.uniform(key, zeros.shape, jnp.float32)
        return Search(
            colours=_random_colours(task.source, colour_key),
            chosen=zeros > 0,
            objective=jnp.float32(-jnp.inf),
            candidate=masks.highest(noise, masks.changeable(task), jnp.int32(self.pixels)),
            missed=zeros,
            uses=zeros,
            steps=jnp.int32(0),
            ignored_queries=jnp.int32(0),
            succeeded=jnp.asarray(False),
        )

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        is_within = self.distance.between(image, task.source) <= jnp.float32(self.pixels)
        return search._replace(succeeded=answer.adversarial & is_within)

    def ask(self, search: Search, task: Task) -> Image:
        return jnp.where(search.candidate[..., None], search.colours, task.source)

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        objective = self.objective(answer.logits, task.goal)
        accepted = answer.valid & (objective > search.objective)
        dropped = search.chosen & ~search.candidate & (search.steps >= _UNIFORM_SETS)
        search = search._replace(
            chosen=jnp.where(accepted, search.candidate, search.chosen),
            objective=jnp.where(accepted, objective, search.objective),
            missed=search.missed + (dropped & ~accepted).astype(jnp.float32),
            uses=search.uses + (dropped | search.candidate).astype(jnp.float32),
            steps=search.steps + 1,
            ignored_queries=count_ignored(
                search.ignored_queries, answer, objective, search.objective
            ),
            succeeded=answer.margin > answer.clearance,
        )
        # A set of all pixels has nowhere to move, so only other colours can help.
        is_full = ~jnp.any(masks.changeable(task) & ~search.candidate)
        search = search._replace(colours=when(is_full, _random_colours, search.colours, task.key))
        return search._replace(candidate=self._next_candidate(search, task))

    def _next_candidate(self, search: Search, task: Task) -> Mask:
        usual_share = 0.05 if task.goal.is_targeted else 0.3
        first_share = usual_share if self.first_share is None else self.first_share
        age = search.steps.astype(jnp.float32) + 1
        share = first_share * (age**-0.24 + 0.997**age) / 2
        change = jnp.mean(jnp.abs(search.colours - task.source), axis=-1)
        outside = masks.changeable(task) & ~search.chosen & (change > 0)
        replaced = jnp.maximum(jnp.int32(share * jnp.float32(self.pixels)), 1)
        replaced = jnp.minimum(replaced, pixel_count(outside))

        # The highest log weights plus Gumbel noise are a weighted draw without replacement.
        noise = jax.random.gumbel(task.key, change.shape, jnp.float32)
        ranks = jnp.log((search.missed + _PRIOR) / (search.uses + _PRIOR)) + noise
        is_uniform = search.steps < _UNIFORM_SETS
        kept = masks.highest(ranks, search.chosen & ~is_uniform, self.pixels - replaced)
        return kept | masks.highest(
            jnp.where(is_uniform, noise, ranks + jnp.log(change)),
            jnp.where(is_uniform, masks.changeable(task), outside),
            self.pixels - pixel_count(kept),
        )

    def status(self, search: Search) -> Count:
        return first_status(
            (search.succeeded, Status.CONVERGED),
            (search.ignored_queries >= _PATIENCE, Status.STALLED),
        )


def _random_colours(like: Image, key: Key) -> Image:
    return jax.random.bernoulli(key, 0.5, like.shape).astype(jnp.float32)
