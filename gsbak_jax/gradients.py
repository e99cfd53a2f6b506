"""Turns surrogates' gradients into directions for the L2 attacks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gsbak_jax.climbing import within_mask
from gsbak_jax.rounds import class_weights
from querax import Goal, Task
from querax.control import repeat
from querax.distances import length, unit
from querax.surrogates import Surrogate, in_turn
from querax.types import Count, Image, Key, Real, Scores

_HINTED_CLASSES = 16
_ENERGY_BLUR = 3.0  # In pixels.


class Hint(NamedTuple):
    """The classes that matter most to the goal now, by the scores of the model under test."""

    classes: Int[Array, " hinted"]
    weights: Float[Array, " hinted"]
    class_count: Count  # Of that model, or 0 if it has shown no scores.

    @classmethod
    def none(cls) -> Hint:
        classes = jnp.zeros(_HINTED_CLASSES, jnp.int32)
        return cls(classes, classes.astype(jnp.float32), jnp.int32(0))

    @classmethod
    def of(cls, weights: Scores) -> Hint:
        padded = jnp.pad(weights, (0, max(_HINTED_CLASSES - len(weights), 0)))
        _, classes = jax.lax.top_k(jnp.abs(padded), _HINTED_CLASSES)
        return cls(classes, padded[classes], jnp.int32(len(weights)))


class Request(NamedTuple):
    """Says which gradients make up a direction.

    A gradient takes seconds to compile. So an attack selects among requests, and then
    calls `direction` in one place.

    Attributes:
        steps: How many gradients to add up.
        first: The number of the surrogate that gives the first. They then take turns.
        blur: The deviation of the Gaussian that smooths each, in pixels at 224x224.
        variety: The weight of a random mix of classes, beside the goal's weight of 1.
        point: Where they are taken, if `reach` is 0.
        reach: How far each is taken from `point`, along the sum so far.
        start: What they are added to.
        weight: The length that each adds.
    """

    steps: Count
    first: Count
    blur: Real
    variety: Real
    point: Image
    reach: Real
    start: Image
    weight: Real

    @classmethod
    def one(cls, is_wanted: Array, first: Count, blur: Real, variety: Real, at: Image) -> Request:
        return cls(is_wanted.astype(jnp.int32), first, blur, variety, at, 0.0, 0 * at, 1.0)


def direction(
    surrogates: tuple[Surrogate, ...], request: Request, hint: Hint, task: Task, key: Key
) -> Image:
    """Returns the sum that `request` describes, at length 1."""
    blur = request.blur * (min(task.source.shape[:2]) / 224) ** 0.5

    def add_one(carry: tuple[Count, Image]) -> tuple[Count, Image]:
        done, total = carry
        point = request.point + request.reach / jnp.maximum(length(total), 1) * total
        turn = jnp.where(done < request.steps, (request.first + done) % len(surrogates), -1)
        about = hint, task.goal, request.variety, jax.random.fold_in(key, done)
        gradient = _blurred(in_turn(surrogates, turn, _gradient, point.clip(0, 1), *about), blur)
        # Models agree best where the gradient is strongest.
        energy = _blurred(jnp.sum(jnp.square(gradient), axis=-1, keepdims=True), _ENERGY_BLUR)
        return done + 1, total + request.weight * unit(within_mask(gradient * energy**0.25, task))

    first, inputs = (jnp.int32(0), request.start), (surrogates, request, hint, task)
    return unit(repeat(lambda carry: carry[0] < request.steps, add_one, first, inputs)[1])


def _gradient(
    surrogate: Surrogate, image: Image, hint: Hint, goal: Goal, variety: Real, key: Key
) -> Image:
    view_key, mix_key = jax.random.split(key)

    def objective(logits: Scores) -> Array:
        own = jax.lax.stop_gradient(logits)
        # The classes that the surrogate sees in the image have the most telling gradients.
        mix = jax.random.normal(mix_key, own.shape, jnp.float32) * jnp.sqrt(jax.nn.softmax(own / 3))
        return jnp.sum((unit(_aim(own, hint, goal)) + variety * unit(mix)) * logits)

    return surrogate.sampled_gradient(objective, image, view_key)


def _aim(logits: Scores, hint: Hint, goal: Goal) -> Scores:
    """Returns the weights of a surrogate's logits that best stand for the goal."""
    # With other classes, it can still be made unsure of what it sees.
    weights = 1 / len(logits) - jax.nn.softmax(logits)
    if goal.k < len(logits):
        fits = (hint.class_count == 0) & goal.is_possible(len(logits))
        weights = jnp.where(fits, class_weights(logits, goal, jnp.float32(10)), weights)
    hinted = jnp.zeros_like(logits).at[hint.classes].add(hint.weights, mode="drop")
    return jnp.where(hint.class_count == len(logits), hinted, weights)


def _blurred(image: Image, deviation: Real) -> Image:
    def along(size: int) -> Float[Array, "size size"]:
        places = jnp.arange(size, dtype=jnp.float32)
        return jnp.exp(-0.5 * jnp.square((places[:, None] - places[None]) / deviation))

    return jnp.einsum("uy,yxc,xv->uvc", along(len(image)), image, along(image.shape[1]))
