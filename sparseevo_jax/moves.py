"""The changes that the adaptive sparse attacks try on an image."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from querax import Task
from querax.types import Field, Image, Key, Mask, Real, Scalar
from sparseevo_jax import masks

_SHARPENING = 0.6
_BLUR_SIDE = 7
_SMALLEST_PATCH = 3.0
_PATCHES_ACROSS = 3.0  # At the largest scale.
_SPREAD = 0.38  # Of the preference for central pixels, as a share of the side.
_REACH = 2.5  # Of a short move, in pixels.


def farthest_colours(source: Image) -> Image:
    """Returns the corner of the colour cube that is farthest from each pixel."""
    return (source < 0.5).astype(jnp.float32)


def centre_preference(height: int, width: int) -> Field:
    """Returns the logarithm of a wide Gaussian over the image."""
    rows, columns = ((jnp.arange(n, dtype=jnp.float32) + 0.5) / n - 0.5 for n in (height, width))
    return -(rows[:, None] ** 2 + columns[None] ** 2) / (2 * _SPREAD**2)


def closeness(pixel: Mask, reach: Real = _REACH) -> Field:
    """Returns the logarithm of a narrow Gaussian around the one marked pixel."""
    rows, columns = (
        (jnp.arange(side, dtype=jnp.int32) - centre).astype(jnp.float32)
        for side, centre in zip(pixel.shape, masks.place(pixel), strict=True)
    )
    return -(rows[:, None] ** 2 + columns[None] ** 2) / (2 * reach**2)


def patchwise(noise: Field, key: Key) -> Field:
    """Makes `noise` nearly constant on the cells of a grid of random scale and offset."""
    height, width = noise.shape
    scale, row_offset, column_offset = jax.random.uniform(key, (3,), jnp.float32)
    largest = max(max(height, width) / _PATCHES_ACROSS, _SMALLEST_PATCH)
    side = _SMALLEST_PATCH * (largest / _SMALLEST_PATCH) ** scale
    rows, columns = (
        (jnp.arange(count, dtype=jnp.float32) / side + offset).astype(jnp.int32)
        for count, offset in ((height, row_offset), (width, column_offset))
    )
    return noise[rows][:, columns] + 0.05 * noise


def sharpened(image: Image) -> Image:
    """Pushes each pixel away from the mean of its surroundings."""
    height, width, _ = image.shape
    padded = jnp.pad(image, (*2 * [(_BLUR_SIDE // 2,) * 2], (0, 0)), mode="edge")
    strips: Any = sum(padded[shift : shift + height] for shift in range(_BLUR_SIDE))
    blurred = sum(strips[:, shift : shift + width] for shift in range(_BLUR_SIDE))
    return image + _SHARPENING * (image - blurred / _BLUR_SIDE**2)


def rearranged(task: Task, image: Image, changed: Mask, pixel: Mask, noise: Field) -> Image:
    """Changes one `pixel` and keeps the count. It takes a colour at the cube's corners.

    With equal chances the pixel has a channel flipped, moves a little, moves close to
    another changed pixel, whose colour it takes half of the time, or jumps anywhere.
    """
    source = task.source
    kind, copies, channel = jax.random.uniform(task.key, (3,), jnp.float32)
    flips, steps, jumps = kind < 1 / 4, kind < 2 / 4, kind >= 3 / 4
    anchor = jnp.where(steps, pixel, masks.highest_one(noise[::-1, ::-1], changed))
    preference = jnp.where(jumps, centre_preference(*noise.shape), closeness(anchor))
    neighbour = masks.highest_one(noise[::-1] + preference, masks.changeable(task) & ~changed)
    flips |= ~jnp.any(neighbour)
    destination = jnp.where(flips, pixel, neighbour)

    def colour_at(where: Mask, colours: Image) -> Float[Array, " channels"]:
        return jnp.round(colours[masks.place(where)])

    own = colour_at(pixel, image)
    moved = jnp.where(
        steps | (~jumps & (copies < 0.5)),
        colour_at(anchor, image),
        colour_at(destination, farthest_colours(source)),
    )
    colour = jnp.where(flips, jnp.where(one_of(len(own), channel), 1 - own, own), moved)
    return jnp.where(
        destination[..., None], colour[None, None], jnp.where(pixel[..., None], source, image)
    )


def one_of(count: int, draw: Scalar) -> Bool[Array, " count"]:
    """Marks the one of `count` places that a uniform `draw` falls on."""
    return jnp.arange(count, dtype=jnp.int32) == (draw * count).astype(jnp.int32)
