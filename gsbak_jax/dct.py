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
    strips = jnp.einsum("uvc,vx->uxc", coefficients, horizontal, precision="highest")
    # In this order, the large product comes out in the image's layout.
    image = jnp.dot(vertical.T, strips.reshape(rows, -1), precision="highest")
    return image.reshape(height, width, -1)


def low_frequency_noise(key: Key, shape: tuple[int, ...], reduction_factor: int) -> Image:
    """Returns noise whose lowest `1 / reduction_factor` of frequencies are standard normal."""
    height, width, channels = shape
    band = (height // reduction_factor, width // reduction_factor, channels)
    noise = sample(jax.random.normal, key, band)
    # An orthonormal transform leaves white noise white.
    return noise if reduction_factor == 1 else inverse(noise, height, width)
