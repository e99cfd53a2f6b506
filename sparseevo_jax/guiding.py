"""What the gradients of surrogates suggest to a sparse search, and how often it follows them.

A query is *guided* if it follows the suggestions, and *plain* if it ignores them.
docs/sparse-surrogates.md has the method.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from querax import Surrogate, Task
from querax.distances import unit
from querax.pixels import blurred, over_channels, pixel_count
from querax.surrogates import in_turn
from querax.types import Count, Field, Flag, Image, Key, Mask, Scalar, Scores
from sparseevo_jax import masks, moves

_MOMENTUM = 0.75
_BLURRED_SHARE = 0.5  # Of a gradient, on large images.

# Hints.
_SMALL_WINDOW, _LARGE_WINDOW = 3, 7  # The side over which sensitivity is averaged.
_SENSITIVITY_WEIGHT, _GAIN_WEIGHT, _WORTH_WEIGHT = 1.5, 3.0, 1.5
_MOST_FOR_WORTH = 40  # Among more pixels than this, the worth of a single one misleads.
_LEAN = 0.075

# A step of the colours at 32x32, and how it falls with the side.
_STEP, _STEP_EXPONENT = 0.04, -0.4

# The sharing of queries.
_CLASSES_PER_RANK = 200  # Among 1,000 classes, a surrogate may put five above the true one.
_ODDS_IF_AGREEING, _ODDS_OTHERWISE = 6.0, 0.15
_PRIOR_SUCCESSES, _PRIOR_TRIALS = 0.75, 3.0
_MEMORY = 0.99
_DECISIVENESS = 4
_LEAST_CHANCE = 0.05


class Hints(NamedTuple):
    """Terms to add to a search's own preferences. The defaults change nothing.

    Attributes:
        usefulness: For keeping each changed pixel.
        promise: For changing each other pixel.
        lean: Towards the bright end of each channel, for `moves.farthest_colours`.
    """

    usefulness: Field | float = 0.0
    promise: Field | float = 0.0
    lean: Image | float = 0.0


class Guide(NamedTuple):
    """The recent gradients of the surrogates, and the record of guided and plain queries."""

    classes: Int[Array, "surrogates classes"]  # The goal's, as each surrogate numbers them.
    momentum: Image
    odds: Scalar  # Of a guided query, while both kinds succeed equally often.
    successes: Float[Array, " 2"]  # Of plain and of guided queries. Older ones count for less.
    trials: Float[Array, " 2"]

    @classmethod
    def first(cls, surrogates: Sequence[Surrogate], task: Task) -> Guide:
        classes, agreements = zip(*(_translate(each, task) for each in surrogates), strict=True)
        odds = jnp.where(jnp.any(jnp.stack(agreements)), _ODDS_IF_AGREEING, _ODDS_OTHERWISE)
        zeros = jnp.zeros(2, jnp.float32)
        return cls(jnp.stack(classes), jnp.zeros_like(task.source), jnp.float32(odds), zeros, zeros)

    def is_followed(self, task: Task) -> Flag:
        """Draws whether this query is guided. `ask` and `tell` agree on it."""
        plain, guided = (self.successes + _PRIOR_SUCCESSES) / (self.trials + _PRIOR_TRIALS)
        odds = self.odds * (guided / plain) ** _DECISIVENESS
        chance = jnp.clip(odds / (1 + odds), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        return jax.random.uniform(jax.random.fold_in(task.key, 100), (), jnp.float32) < chance

    def hints(self, task: Task, image: Image, changed: Mask) -> Hints:
        """Returns this query's hints for changing `image`. They are zero for a plain query."""
        slope = _with_unit_rms(self.momentum, self.momentum.size)
        window = _SMALL_WINDOW if masks.is_small(image) else _LARGE_WINDOW
        sensitivity = jnp.log(blurred(over_channels(slope**2), window) + 1e-12) / 2
        # To first order: what each change gives now, and what each new one would give.
        pixels = pixel_count(changed)
        worth = _with_unit_rms(over_channels(slope * (image - task.source)), pixels)
        colours = moves.farthest_colours(task.source, _LEAN * slope)
        gain = jnp.maximum(over_channels(slope * (colours - task.source)), 0)
        hints = Hints(
            usefulness=sensitivity + jnp.where(pixels <= _MOST_FOR_WORTH, _WORTH_WEIGHT * worth, 0),
            promise=_SENSITIVITY_WEIGHT * sensitivity + _GAIN_WEIGHT * jnp.log1p(gain),
            lean=_LEAN * slope,
        )
        is_followed = self.is_followed(task)
        return Hints(*(jnp.where(is_followed, hint, 0) for hint in hints))

    def colour_step(self, changed: Mask) -> Image:
        """Returns a short step of the `changed` pixels' colours towards the goal."""
        height, width, channels = self.momentum.shape
        size = _STEP * (height * width / 32**2) ** (_STEP_EXPONENT / 2)
        slope = jnp.where(changed[..., None], self.momentum, 0)
        return size * jnp.clip(_with_unit_rms(slope, channels * pixel_count(changed)), -1, 1)

    def after(
        self,
        surrogates: Sequence[Surrogate],
        task: Task,
        query: Image,
        succeeded: Flag,
        counts: Flag,
    ) -> Guide:
        """Takes a gradient at a guided `query`. If the query `counts`, it enters the record."""
        is_guided = self.is_followed(task)
        turn = task.queries % len(surrogates)

        def gradient_of(surrogate: Surrogate, image: Image, classes: Array, key: Key) -> Image:
            def objective(logits: Scores) -> Scalar:
                return _objective(logits, classes, task.goal.is_targeted)

            return surrogate.sampled_gradient(objective, image, key)

        about = query, self.classes[turn], jax.random.fold_in(task.key, 101)
        gradient = in_turn(surrogates, jnp.where(is_guided, turn, -1), gradient_of, *about)
        if not masks.is_small(query):
            gradient += _BLURRED_SHARE * (blurred(gradient, 3) - gradient)
        trial = (counts & jnp.stack([~is_guided, is_guided])).astype(jnp.float32)
        return self._replace(
            momentum=jnp.where(is_guided, _MOMENTUM, 1) * self.momentum + gradient,
            successes=_MEMORY * self.successes + jnp.where(succeeded, trial, 0),
            trials=_MEMORY * self.trials + trial,
        )


def _translate(surrogate: Surrogate, task: Task) -> tuple[Int[Array, " classes"], Flag]:
    """Returns the classes for a surrogate to raise or lower, and whether they are the goal's.

    It agrees with the goal if it knows the classes of the start, or else those of the source.
    If it does not, its own top class for that image stands in for them.
    """
    goal = task.goal
    wanted = goal.labels if goal.targets is None else goal.targets
    lacks_start = goal.is_targeted and task.start is None
    logits = surrogate(task.origin if goal.is_targeted else task.source)
    known = _marked(goal.labels if lacks_start else wanted, logits)
    rank = jnp.sum(logits >= jnp.max(logits, where=known, initial=-jnp.inf))
    agrees = jnp.any(known) & (rank <= 1 + len(logits) // _CLASSES_PER_RANK)
    # Without a start, no image shows what the targets look like.
    return jnp.where(agrees | lacks_start, wanted, jnp.argmax(logits).astype(jnp.int32)), agrees


def _objective(logits: Scores, classes: Int[Array, " classes"], is_targeted: bool) -> Scalar:
    """Returns a score that does not saturate, since a surrogate is fooled long before the model."""
    marked = _marked(classes, logits)
    if is_targeted:
        return -jax.nn.logsumexp(-logits, where=marked) - jnp.mean(logits)
    return jax.nn.logsumexp(logits, where=~marked) - jax.nn.logsumexp(logits, where=marked)


def _marked(classes: Int[Array, " classes"], logits: Scores) -> Array:
    return jnp.any(jnp.arange(len(logits), dtype=jnp.int32)[:, None] == classes[None], axis=1)


def _with_unit_rms(values: Array, count: Count | int) -> Array:
    """Scales `values`, all but `count` of which are zero, to a root mean square of 1 on those."""
    return jnp.sqrt(jnp.float32(count)) * unit(values)
