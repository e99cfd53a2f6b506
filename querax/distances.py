"""The distances that attacks minimise."""

import abc
import dataclasses
from typing import ClassVar

import jax.numpy as jnp

from querax import pixels
from querax.levels import round_image, snap_to_level
from querax.settings import require_choice
from querax.types import Image, Real, Scalar


def dot(first: Image, second: Image) -> Scalar:
    """Returns the sum of the products over all pixels and channels."""
    return jnp.sum((first * second).ravel())


def length(vector: Image) -> Scalar:
    """Returns the L2 norm over all pixels and channels."""
    return jnp.sqrt(dot(vector, vector))


def unit(vector: Image) -> Image:
    """Scales `vector` to length 1. Zero stays zero."""
    norm = length(vector)
    return vector * (1 / jnp.where(norm > 0, norm, 1))


@dataclasses.dataclass(frozen=True)
class Distance(abc.ABC):
    """How far an image lies from its source. An attack's `norm` is one of these, or its name.

    Attributes:
        name: What runs and reports call it.
        needs_8_bit_source: Whether rounding any other source would spoil every result.

    Example:
        >>> source = jnp.zeros((2, 2, 3))
        >>> image = source.at[0, 0].set(jnp.array([0.3, 0.4, 0.0]))
        >>> [round(float(d.between(image, source)), 2) for d in (querax.L2, querax.L0, querax.LINF)]
        [0.5, 1.0, 0.4]
    """

    name: ClassVar[str]
    needs_8_bit_source: ClassVar[bool] = False

    @abc.abstractmethod
    def between(self, image: Image, source: Image) -> Scalar:
        """Returns the length of `image - source`."""

    @abc.abstractmethod
    def project(self, image: Image, source: Image, radius: Real) -> Image:
        """Returns an image in [0, 1], close to `image`, that is within `radius` of `source`."""

    def to_8_bit(self, image: Image, source: Image) -> Image:
        """Returns the 8-bit image that stands for `image`."""
        return round_image(image, source)


class _Euclidean(Distance):
    name = "l2"

    def between(self, image: Image, source: Image) -> Scalar:
        return length(image - source)

    def project(self, image: Image, source: Image, radius: Real) -> Image:
        share = jnp.minimum(radius / jnp.maximum(self.between(image, source), 1e-30), 1)
        return jnp.clip(source + share * (image - source), 0, 1)


class _LargestChange(Distance):
    name = "linf"

    def between(self, image: Image, source: Image) -> Scalar:
        return snap_to_level(jnp.max(jnp.abs(image - source)))

    def project(self, image: Image, source: Image, radius: Real) -> Image:
        return jnp.clip(jnp.clip(image, source - radius, source + radius), 0, 1)


class _ChangedPixels(Distance):
    name = "l0"
    needs_8_bit_source = True

    def between(self, image: Image, source: Image) -> Scalar:
        return jnp.sum(pixels.changed_pixels(image, source), dtype=jnp.float32)

    def project(self, image: Image, source: Image, radius: Real) -> Image:
        clipped = jnp.clip(image, 0, 1)
        gains = jnp.sum(jnp.square(image - source) - jnp.square(image - clipped), axis=-1)
        return jnp.where(pixels.largest(gains, jnp.int32(radius))[..., None], clipped, source)


L2, L0, LINF = _Euclidean(), _ChangedPixels(), _LargestChange()
_BY_NAME = {distance.name: distance for distance in (L2, L0, LINF)}


def by_name(norm: str | Distance) -> Distance:
    """Returns the distance that `norm` names. A distance stands for itself."""
    if isinstance(norm, Distance):
        return norm
    require_choice("norm", norm, _BY_NAME)
    return _BY_NAME[norm]
