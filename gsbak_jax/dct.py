"""The orthonormal type-II discrete cosine transform, as small matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from querax.noise import sample
from querax.types import Image, Key


def basis(size: int, frequencies: int | None = None) -> Float[np.ndarray, "frequencies size"]:
    """Returns the lowest cosines over `size` points, as orthonormal rows."""
    frequency = np.arange(size if frequencies is None else frequencies)[:, None]
    cosines = np.cos(np.pi * frequency * (np.arange(size)[None] + 0.5) / size)
    return (cosines * np.sqrt(np.where(frequency == 0, 1, 2) / size)).astype(np.float32)


def inverse(coefficients: Float[Array, "rows columns channels"], height: int, width: int) -> Image:
    """Returns the image with these lowest coefficients, and no higher ones."""
    rows, columns, _ = coefficients.shape
    vertical, horizontal = basis(height, rows), basis(width, columns)
    return jnp.einsum("uy,uvc,vx->yxc", vertical, coefficients, horizontal, precision="highest")


def low_frequency_noise(key: Key, shape: tuple[int, ...], reduction_factor: int) -> Image:
    """Returns noise whose lowest `1 / reduction_factor` of frequencies are standard normal."""
    height, width, channels = shape
    band = (height // reduction_factor, width // reduction_factor, channels)
    noise = sample(jax.random.normal, key, band)
    # An orthonormal transform leaves white noise white.
    return noise if reduction_factor == 1 else inverse(noise, height, width)
