"""The changes that the adaptive sparse attacks try on an image."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from querax import Task, select
from querax.pixels import blurred, over_channels
from querax.types import Field, Image, Key, Mask, Real, Scalar
from sparseevo_jax import draws, masks
from sparseevo_jax.masks import Place

_SHARPENING = 0.6
_BLUR_SIDE = 7
_SMALLEST_PATCH = 3.0
_PATCHES_ACROSS = 3.0  # At the largest scale.
_SPREAD = 0.38  # Of the preference for central pixels, as a share of the side.
_BRIGHTNESS_WEIGHT, _FLATNESS_WEIGHT = 0.8, 0.28
_NEAR_SIDE, _FAR_SIDE = 3, 13  # Of the surroundings whose contrasts are compared.
_LEAST_CONTRAST = 0.02

# The kinds of rearrangement: their chances, and how far in pixels a step tends to reach.
_FLIP, _SHORT_STEP, _LONG_STEP, _JOIN, _JUMP = range(5)
_CHANCES = 0.12, 0.25, 0.2, 0.1, 0.33
_REACHES = 1.0, 1.2, 2.5, 5.0, 1.0
_COPY_RATE = 0.3


class Rearrangement(NamedTuple):
    """Resets the pixel at `origin`, and gives that at `destination` a colour. They may be one."""

    origin: Place
    destination: Place
    colour: Float[Array, " channels"]

    @classmethod
    def none(cls, image: Image) -> Rearrangement:
        outside = jnp.int32(image.shape[0]), jnp.int32(image.shape[1])
        return cls(outside, outside, jnp.zeros(image.shape[-1], jnp.float32))

    def applied(self, image: Image, source: Image) -> Image:
        image = image.at[self.origin].set(source[self.origin], mode="drop")
        return image.at[self.destination].set(self.colour, mode="drop")


def farthest_colours(source: Image, lean: Image | float = 0.0) -> Image:
    """Returns the corner of the colour cube that is farthest from each pixel.

    A positive `lean` favours a channel's bright end, and a negative one its dark end.
    """
    return (source < 0.5 + lean).astype(jnp.float32)


def conspicuousness(source: Image) -> Field:
    """Returns log weights that favour pixels whose farthest colour would stand out.

    Such a pixel changes its brightness much, and lies in a flat spot of a textured region.
    """
    brightness = over_channels(farthest_colours(source) - source) / source.shape[-1]
    detail = over_channels(jnp.square(source - blurred(source, _NEAR_SIDE)))
    near, far = (
        jnp.sqrt(blurred(detail, side)) + _LEAST_CONTRAST for side in (_NEAR_SIDE, _FAR_SIDE)
    )
    return _BRIGHTNESS_WEIGHT * jnp.abs(brightness) + _FLATNESS_WEIGHT * jnp.log(far / near)


def centre_preference(height: int, width: int) -> Field:
    """Returns the logarithm of a wide Gaussian over the image."""
    rows, columns = ((jnp.arange(n, dtype=jnp.float32) + 0.5) / n - 0.5 for n in (height, width))
    return -(rows[:, None] ** 2 + columns[None] ** 2) / (2 * _SPREAD**2)


def closeness(at: Place, shape: tuple[int, ...], reach: Real) -> Field:
    """Returns the logarithm of a narrow Gaussian around a place."""
    rows, columns = (
        (jnp.arange(side, dtype=jnp.int32) - centre).astype(jnp.float32)
        for side, centre in zip(shape, at, strict=True)
    )
    return -(rows[:, None] ** 2 + columns[None] ** 2) / (2 * reach**2)


def patchwise(noise: Field, key: Key) -> Field:
    """Makes `noise` nearly constant on the cells of a grid of random scale and offset."""
    height, width = noise.shape
    grid_key, cell_key = draws.split(key)
    scale, row_offset, column_offset = draws.uniform(grid_key, (3,))
    largest = max(max(height, width) / _PATCHES_ACROSS, _SMALLEST_PATCH)
    side = _SMALLEST_PATCH * (largest / _SMALLEST_PATCH) ** scale
    rows, columns = (
        (jnp.arange(count, dtype=jnp.float32) / side + offset).astype(jnp.int32)
        for count, offset in ((height, row_offset), (width, column_offset))
    )
    return draws.bell_at(cell_key, rows[:, None] * (width + 1) + columns[None]) + 0.05 * noise


def sharpened(image: Image, pixels: Mask) -> Image:
    """Pushes each of the `pixels` away from the mean of its surroundings."""
    push = _SHARPENING * (image - blurred(image, _BLUR_SIDE))
    return jnp.where(pixels[..., None], image + push, image)


def rearrangement(
    task: Task, image: Image, changed: Mask, origin: Place, promise: Field, colours: Image
) -> Rearrangement:
    """Changes the pixel at `origin` and keeps the count. It ends at a corner of the colour cube.

    The pixel has a channel flipped, takes a short or a long step, joins another changed pixel,
    or jumps anywhere. It prefers places of high `promise`, where it mostly takes the `colours`.
    """
    choice_key, noise_key = draws.split(task.key)
    draw, copies, channel = draws.uniform(choice_key, (3,))
    kind = jnp.sum(draw >= jnp.cumsum(jnp.float32(_CHANCES[:-1])))
    # The changed pixels and the free ones do not overlap, so they can share the noise.
    noise, free = draws.bell(noise_key, changed.shape), masks.changeable(task) & ~changed
    anchor = select(kind == _JOIN, masks.highest_place(noise, changed), origin)
    nearby = closeness(anchor, changed.shape, jnp.float32(_REACHES)[kind])
    preference = jnp.where(kind == _JUMP, centre_preference(*changed.shape), nearby)
    destination = masks.highest_place(promise + preference + noise, free)

    own, copied = jnp.round(image[origin]), jnp.round(image[anchor])
    flipped = jnp.where(one_of(len(own), channel), 1 - own, own)
    colour = jnp.where((kind != _JUMP) & (copies < _COPY_RATE), copied, colours[destination])
    return select(
        (kind == _FLIP) | ~free[destination],
        Rearrangement(origin, origin, flipped),
        Rearrangement(origin, destination, colour),
    )


def one_of(count: int, draw: Scalar) -> Bool[Array, " count"]:
    """Marks the one of `count` places that a uniform `draw` falls on."""
    return jnp.arange(count, dtype=jnp.int32) == (draw * count).astype(jnp.int32)
