"""Learns where the gradient is large: in which blocks, and at which frequencies.

An atom's squared slope is modelled as (its block's energy) x (its frequency's energy).
Each factor is a smoothed mean of the squared slopes seen so far, divided by the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gsbak_jax.atoms import Basis, PerBlock
from querax.types import Scalar

PerAtom = Float[Array, " atoms"]
AllAtoms = Float[Array, "height width colours"]
Spectrum = Float[Array, "side side colours"]

_BLOCK_BLUR = 0.45  # In blocks.
_FREQUENCY_BLUR = 0.1  # As a share of the band.
_FREQUENCY_PRIOR_PROBES = 8.0  # Spread over one colour's frequencies.
_LEVEL_MEMORY = 0.8


class Mean(NamedTuple):
    """Weighted sums over a grid. Where there is no weight, the mean is its prior."""

    total: Float[Array, "rows columns layers"]
    weight: Float[Array, "rows columns layers"]

    @classmethod
    def empty(cls, *shape: int) -> Mean:
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def add(self, cells: tuple[Array, ...], values: PerAtom, shares: PerAtom) -> Mean:
        (row, column, layer), (rows, columns, layers) = cells, self.total.shape
        # A scatter would add in an order that depends on a GPU's timing.
        down = jax.nn.one_hot(row, rows, dtype=jnp.float32)
        across = jax.nn.one_hot(column * layers + layer, columns * layers, dtype=jnp.float32)
        added = jnp.stack([shares * values, shares])[:, None] * down.T[None]
        sums = jnp.dot(added, across, precision="highest")
        total, weight = sums.reshape(2, *self.total.shape)
        return Mean(self.total + total, self.weight + weight)

    def value(
        self, blur: float, prior_weight: float, prior: np.ndarray | float = 1.0
    ) -> Float[Array, "rows columns layers"]:
        rows, columns = (_blur(side, blur) for side in self.total.shape[:2])
        total, weight = jnp.einsum(
            "yu,syxl,xv->suvl", rows, jnp.stack(self), columns, precision="highest"
        )
        return (total + prior * prior_weight) / (weight + prior_weight)


def _blur(side: int, deviation: float) -> Float[np.ndarray, "side side"]:
    places = np.arange(side)
    weights = np.exp(-0.5 * ((places[:, None] - places) / deviation) ** 2)
    return (weights / weights.sum(axis=0)).astype(np.float32)


class Energy(NamedTuple):
    blocks: Mean
    frequencies: Mean  # Relative to the prior.
    level: Scalar  # The recent size of squared slopes, which changes along the way.


def init(basis: Basis) -> Energy:
    blocks = (int(axis.block[-1]) + 1 for axis in basis.axes)
    frequencies = Mean.empty(basis.side, basis.side, basis.shape[2])
    return Energy(Mean.empty(*blocks, 1), frequencies, jnp.float32(0))


def squared_frequencies(basis: Basis) -> Float[np.ndarray, "side side 1"]:
    """Returns each frequency's squared length, where 1 is the highest along an axis."""
    squares = (np.arange(basis.side, dtype=np.float32) / basis.side) ** 2
    return (squares[:, None] + squares[None])[..., None]


def _prior(basis: Basis) -> Float[np.ndarray, "side side colours"]:
    """Luminance matters at all but the lowest frequencies, and chroma only at low ones.

    This is the gradients' mean spectrum on ResNets, DeiT and MobileNet. Green against magenta,
    the third colour, hardly varies in photographs, and models are most sensitive to it. They
    are about as sensitive to the sharpness of a whole region.
    """
    squares, colour = squared_frequencies(basis), np.arange(basis.image_shape[2])[None, None]
    luminance = (0.008 + squares) / (0.02 + squares)
    chroma = np.where(colour == 2, 3.0, 1.3) / (1 + (squares / 0.1) ** 2)
    # A tiny image is soon probed in full, and its sharpness then only repeats its luminance.
    room = min(basis.shape[0] * basis.shape[1] / 32**2, 1) ** 2
    sharpness = 2.5 * room / (1 + squares / 0.08)
    return np.dstack([np.where(colour == 0, luminance, chroma), sharpness]).astype(np.float32)


def _central(rows: int, columns: int) -> Float[np.ndarray, "rows columns 1"]:
    """The object is usually in the middle, where blocks begin with twice the energy."""
    down, across = (np.linspace(-1, 1, count, dtype=np.float32) for count in (rows, columns))
    energy = np.exp(-0.7 * np.minimum(down[:, None] ** 2 + across**2, 1))[..., None]
    return energy / energy.mean()


def _factors(energy: Energy, basis: Basis) -> tuple[PerBlock, Spectrum]:
    prior_weight = _FREQUENCY_PRIOR_PROBES / basis.side**2
    learned = energy.frequencies.value(_FREQUENCY_BLUR * basis.side, prior_weight)
    central = _central(*energy.blocks.total.shape[:2])
    return energy.blocks.value(_BLOCK_BLUR, 1.0, central), learned


def expected(energy: Energy, basis: Basis, block_weights: PerBlock, weights: Spectrum) -> AllAtoms:
    """Returns every atom's expected squared slope, times the weights of its block and frequency."""
    (blocks, spectrum), (rows, columns) = _factors(energy, basis), basis.axes
    spectrum = (weights * _prior(basis) * spectrum)[rows.frequency][:, columns.frequency]
    return (block_weights * blocks)[rows.block][:, columns.block] * spectrum


def frequency_cells(basis: Basis, indices: Int[Array, " atoms"]) -> tuple[Array, ...]:
    """Returns the atoms' indices into a spectrum."""
    row, column, colour = jnp.unravel_index(indices, basis.shape)
    rows, columns = basis.axes
    return jnp.asarray(rows.frequency)[row], jnp.asarray(columns.frequency)[column], colour


def update(
    energy: Energy, basis: Basis, indices: Int[Array, " atoms"], slopes: PerAtom, shares: PerAtom
) -> Energy:
    """Takes in, for some atoms, the slope of their probe and their share of it."""
    (blocks, spectrum), (rows, columns) = _factors(energy, basis), basis.axes
    row, column, _ = jnp.unravel_index(indices, basis.shape)
    in_blocks = (
        jnp.asarray(rows.block)[row],
        jnp.asarray(columns.block)[column],
        jnp.zeros_like(row),
    )
    in_spectrum = frequency_cells(basis, indices)

    prior = jnp.asarray(_prior(basis))[in_spectrum]
    surprise = jnp.square(slopes) / (blocks[in_blocks] * spectrum[in_spectrum] * prior)
    memory = jnp.where(energy.level > 0, _LEVEL_MEMORY, 0)
    level = memory * energy.level + (1 - memory) * jnp.sum(shares * surprise) / jnp.maximum(
        jnp.sum(shares), 1
    )
    # Slopes that are all zero say nothing about where the gradient is.
    surprise = jnp.where(level > 0, surprise / level, 1)
    return Energy(
        energy.blocks.add(in_blocks, surprise * blocks[in_blocks], shares),
        energy.frequencies.add(in_spectrum, surprise * spectrum[in_spectrum], shares),
        level,
    )
