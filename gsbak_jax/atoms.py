"""Local cosines: a DCT of each block, in luminance, in chroma and in sharpness.

An atom is a product of a vertical wave, a horizontal wave and a colour. Those of luminance
and chroma are an orthonormal basis. Sharpness is one further colour, which brightens the
pixels that are brighter than their surroundings, and darkens the others.

An atom is named by an index `(row, column, colour)`: the atoms of a block lie where its
pixels do, with the lowest frequency first.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gsbak_jax import dct
from querax.pixels import over_channels
from querax.types import Field, Image, Mask

PerBlock = Float[Array, "rows columns 1"]


class Axis(NamedTuple):
    """For each index along one axis: its block, and its frequency on a full block's scale."""

    block: Int[np.ndarray, " size"]
    frequency: Int[np.ndarray, " size"]


class Atoms(NamedTuple):
    """Some atoms, as their three factors. Those of sharpness have no other colour."""

    vertical: Float[Array, "atoms height"]
    horizontal: Float[Array, "atoms width"]
    colour: Float[Array, "atoms channels"]
    sharpness: Float[Array, " atoms"]
    peaks: Mask  # The pixels that sharpening brightens.

    def take(self, members: Int[Array, " members"] | slice) -> Atoms:
        *factors, peaks = self
        return Atoms._make([*(factor[members] for factor in factors), peaks])

    def _rows(self) -> Float[Array, "atoms row_values"]:
        return (self.horizontal[:, :, None] * self.colour[:, None]).reshape(len(self.colour), -1)

    def coefficients(self, image: Image) -> Float[Array, " atoms"]:
        def against(rows: Array, values: Array) -> Float[Array, " atoms"]:
            return jnp.sum(jnp.dot(self.vertical, values, precision="highest") * rows, axis=1)

        plain = against(self._rows(), image.reshape(len(image), -1))
        return plain + self.sharpness * against(self.horizontal, self._signed(over_channels(image)))

    def combine(self, coefficients: Float[Array, " atoms"]) -> Image:
        def summed(rows: Array, weights: Array) -> Array:
            return jnp.dot(self.vertical.T, weights[:, None] * rows, precision="highest")

        plain = summed(self._rows(), coefficients).reshape(*self.peaks.shape, -1)
        sharpening = self._signed(summed(self.horizontal, coefficients * self.sharpness))
        return plain + sharpening[..., None]

    def _signed(self, values: Field) -> Field:
        return jnp.where(self.peaks, values, -values)


@dataclasses.dataclass(frozen=True)
class Basis:
    """The atoms for images of `image_shape`. Blocks at the far edges may be smaller than `side`."""

    image_shape: tuple[int, ...]
    side: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of the atoms' indices. The last colour is sharpness."""
        height, width, channels = self.image_shape
        return height, width, channels + 1

    def _layout(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        block, place = np.divmod(np.arange(size, dtype=np.int32), self.side)
        return block, place, np.minimum(self.side, size - block * self.side)

    @property
    def axes(self) -> list[Axis]:
        layouts = map(self._layout, self.shape[:2])
        return [Axis(block, place * self.side // extent) for block, place, extent in layouts]

    def block_means(self, values: Field | Mask) -> PerBlock:
        members = (np.unique(axis.block)[:, None] == axis.block for axis in self.axes)
        down, across = (np.float32(each / each.sum(axis=1, keepdims=True)) for each in members)
        means = jnp.einsum(
            "uy,yx,vx->uv", down, values.astype(jnp.float32), across, precision="highest"
        )
        return means[..., None]

    def atoms(self, indices: Int[Array, " atoms"], peaks: Mask) -> Atoms:
        """Returns the atoms at these flat indices. Sharpness brightens the `peaks`."""
        rows, columns, colours = jnp.unravel_index(indices, self.shape)
        height, width, channels = self.image_shape
        # The cosines over three channels are luminance, red-blue and green-magenta.
        colour = jnp.pad(dct.basis(channels), ((0, 1), (0, 0)))[colours]
        sharpness = (colours == channels).astype(jnp.float32) / math.sqrt(channels)
        waves = self._waves(height, rows), self._waves(width, columns)
        return Atoms(*waves, colour, sharpness, peaks)

    def _waves(self, size: int, indices: Int[Array, " atoms"]) -> Float[Array, "atoms size"]:
        block, place, extent = (jnp.asarray(part, jnp.float32) for part in self._layout(size))
        own_block, frequency, own_extent = (part[indices, None] for part in (block, place, extent))
        waves = jnp.cos(jnp.pi * frequency * (place[None] + 0.5) / own_extent)
        scale = jnp.sqrt(jnp.where(frequency == 0, 1.0, 2.0) / own_extent)
        return jnp.where(block[None] == own_block, scale * waves, 0)
