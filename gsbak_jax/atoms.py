"""An orthonormal basis of local cosines: a DCT of each block, in luminance and chroma.

An atom is a product of a vertical wave, a horizontal wave and a colour. It is named by
an index `(row, column, colour)` into an array of the image's shape: the atoms of a block
lie where its pixels do, with the lowest frequency first.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gsbak_jax import dct
from querax.types import Image, Mask


class Axis(NamedTuple):
    """For each index along one axis: its block, and its frequency on a full block's scale."""

    block: Int[np.ndarray, " size"]
    frequency: Int[np.ndarray, " size"]


class Atoms(NamedTuple):
    """Some atoms, as their three factors."""

    vertical: Float[Array, "atoms height"]
    horizontal: Float[Array, "atoms width"]
    colour: Float[Array, "atoms channels"]

    def take(self, members: Int[Array, " members"] | slice) -> "Atoms":
        return Atoms(*(factor[members] for factor in self))

    def _rows(self) -> Float[Array, "atoms row_values"]:
        return (self.horizontal[:, :, None] * self.colour[:, None]).reshape(len(self.colour), -1)

    def coefficients(self, image: Image) -> Float[Array, " atoms"]:
        strips = jnp.dot(self.vertical, image.reshape(len(image), -1), precision="highest")
        return jnp.sum(strips * self._rows(), axis=1)

    def combine(self, coefficients: Float[Array, " atoms"]) -> Image:
        rows = coefficients[:, None] * self._rows()
        image = jnp.dot(self.vertical.T, rows, precision="highest")
        return image.reshape(len(image), -1, self.colour.shape[1])


@dataclasses.dataclass(frozen=True)
class Basis:
    """The basis for images of `shape`. Blocks at the far edges may be smaller than `side`."""

    shape: tuple[int, ...]
    side: int

    def _layout(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        block, place = np.divmod(np.arange(size, dtype=np.int32), self.side)
        return block, place, np.minimum(self.side, size - block * self.side)

    @property
    def axes(self) -> list[Axis]:
        layouts = map(self._layout, self.shape[:2])
        return [Axis(block, place * self.side // extent) for block, place, extent in layouts]

    def coverage(self, mask: Mask) -> Float[Array, "height width 1"]:
        """Returns, for each atom, the share of its block that `mask` marks."""
        rows, columns = (axis.block[:, None] == axis.block for axis in self.axes)
        means = [(same / same.sum(axis=0)).astype(np.float32) for same in (rows, columns)]
        marked = mask.astype(jnp.float32)
        return jnp.einsum("uy,yx,xv->uv", means[0], marked, means[1], precision="highest")[
            ..., None
        ]

    def atoms(self, indices: Int[Array, " atoms"]) -> Atoms:
        """Returns the atoms at these indices into the flattened image."""
        rows, columns, colours = jnp.unravel_index(indices, self.shape)
        height, width, channels = self.shape
        # The cosines over three channels are luminance, red-blue and green-magenta.
        colour = jnp.asarray(dct.basis(channels))[colours]
        return Atoms(self._waves(height, rows), self._waves(width, columns), colour)

    def _waves(self, size: int, indices: Int[Array, " atoms"]) -> Float[Array, "atoms size"]:
        block, place, extent = (jnp.asarray(part, jnp.float32) for part in self._layout(size))
        own_block, frequency, own_extent = (part[indices, None] for part in (block, place, extent))
        waves = jnp.cos(jnp.pi * frequency * (place[None] + 0.5) / own_extent)
        scale = jnp.sqrt(jnp.where(frequency == 0, 1.0, 2.0) / own_extent)
        return jnp.where(block[None] == own_block, scale * waves, 0)
