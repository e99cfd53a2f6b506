"""The cube of images within an L∞ radius of the source."""

import math

import jax.numpy as jnp

from querax import Task
from querax.levels import ROUND_OFF
from querax.types import Image, Real, Scalar

LEVEL = 1 / 255
_FLOAT_ROOM = 2.0**-23  # Adding a change to a value and taking it off again can add this much.


def inside(task: Task, change: Image, radius: Real | Image) -> Image:
    """Returns the source plus `change`, with each value cut off at `radius`.

    A change of -1 or 1 in every value gives a corner of the cube. Under `quantize`, the cut
    is at the last 8-bit level within the radius.
    """
    low, high = task.source - (radius - _FLOAT_ROOM), task.source + (radius - _FLOAT_ROOM)
    if task.quantize:
        low, high = jnp.ceil((low - ROUND_OFF) * 255), jnp.floor((high + ROUND_OFF) * 255)
        low, high = low * LEVEL, high * LEVEL
    return jnp.clip(jnp.clip(task.source + change, low, high), 0, 1)


def clear_of_boundary(task: Task, radius: Scalar) -> Scalar:
    """Lengthens a radius at which a corner just meets the goal, until rounding cannot undo that."""
    diagonal = math.sqrt(task.source.size)
    return task.clear_of_boundary(radius * diagonal) / diagonal


def levels_below(radius: Scalar) -> Scalar:
    """Rounds a radius down to a whole number of 8-bit levels, but to no less than one."""
    return jnp.maximum(jnp.floor((radius + ROUND_OFF) * 255), 1) * LEVEL


def levels_above(radius: Scalar) -> Scalar:
    """Rounds a radius up to a whole number of 8-bit levels."""
    return jnp.ceil((radius - ROUND_OFF) * 255) * LEVEL
