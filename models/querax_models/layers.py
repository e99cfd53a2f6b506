"""Layers that build themselves from a checkpoint."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from querax_models import winograd
from querax_models.checkpoint import Checkpoint

Features = Float[Array, "batch height width channels"]
Logits = Float[Array, "batch classes"]
Layer = Callable[[Features], Features]

# With fewer channels, Winograd's transforms cost as much as the multiplications they save.
_WINOGRAD_MIN_CHANNELS = 32


class Stage(NamedTuple):
    """Some local layers. Output j reads inputs `stride * j - before` to `stride * j + after`."""

    apply: Layer
    stride: int
    before: int
    after: int


def through(stages: Sequence[Stage], features: Features) -> Features:
    for stage in stages:
        features = stage.apply(features)
    return features


def parameter(tensors: Any) -> nnx.Param:
    """Returns a float32 parameter that holds one tensor, or a list of them."""
    return nnx.Param(
        jax.tree.map(lambda tensor: jax.device_put(tensor.astype(np.float32)), tensors)
    )


def linear(
    checkpoint: Checkpoint, name: str, inputs: int, outputs: int, *window: int
) -> nnx.Linear:
    """Returns a fully connected layer. `window` reads one that is stored as a convolution."""
    kernel = checkpoint.take(f"{name}.weight", outputs, inputs, *window).reshape(outputs, -1).T
    bias = checkpoint.take(f"{name}.bias", outputs)
    layer = nnx.Linear(*kernel.shape, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    layer.kernel, layer.bias = parameter(kernel), parameter(bias)
    return layer


class Port(nnx.Module):
    """A classifier that ends in a linear `head`, and runs in the precision of its parameters."""

    head: nnx.Linear

    def in_float16(self) -> Self:
        """Returns a copy for tensor cores. The head costs little, and stays in full precision."""
        halved = jax.tree.map(lambda parameter: parameter.astype(jnp.float16), self)
        halved.head = jax.tree.map(lambda parameter: parameter, self.head)
        halved.head.precision = "highest"
        return halved

    def logits(self, features: Float[Array, "batch ... channels"]) -> Logits:
        """Applies the head to the mean over any positions."""
        positions = tuple(range(1, features.ndim - 1))
        return self.head(features.astype(self.head.kernel.dtype).mean(axis=positions))


class BatchNorm(nnx.Module):
    """Normalises by the statistics of each batch. With `nnx.BatchNorm` training is 10% slower."""

    def __init__(self, checkpoint: Checkpoint, name: str, channels: int, epsilon: float) -> None:
        self.gain = parameter(checkpoint.take(f"{name}.weight", channels))
        self.checkpoint, self.name, self.epsilon = checkpoint, name, epsilon

    def __call__(self, features: Features) -> Features:
        mean, variance = features.mean(axis=(0, 1, 2)), features.var(axis=(0, 1, 2))
        assert self.checkpoint.batch_statistics is not None
        self.checkpoint.batch_statistics[f"{self.name}.running_mean"] = mean
        self.checkpoint.batch_statistics[f"{self.name}.running_var"] = variance
        scale = self.gain[...] * jax.lax.rsqrt(variance + self.epsilon)
        return features * scale[None, None, None] - (mean * scale)[None, None, None]


class Conv(nnx.Module):
    """A convolution, then `pool` if there is one, then a batch norm or else a bias.

    `conv` and `norm` name them in the checkpoint. Except in training, the norm is folded
    into the kernel. If `padded`, the convolution keeps the size at stride 1.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        conv: str,
        norm: str | None,
        inputs: int,
        outputs: int,
        size: int | tuple[int, int],
        stride: int = 1,
        *,
        padded: bool = True,
        pool: Layer | None = None,
        epsilon: float = 1e-5,
    ) -> None:
        sides = (size, size) if isinstance(size, int) else size
        kernel = checkpoint.take(f"{conv}.weight", outputs, inputs, *sides).transpose(2, 3, 1, 0)
        bias = checkpoint.take(f"{norm or conv}.bias", outputs)
        batch_norm = matrices = None
        if norm and checkpoint.batch_statistics is not None:
            batch_norm = BatchNorm(checkpoint, norm, outputs, epsilon)
        elif norm:
            gain, mean, variance = (
                checkpoint.take(f"{norm}.{name}", outputs)
                for name in ("weight", "running_mean", "running_var")
            )
            scale = gain / np.sqrt(variance + epsilon)
            kernel, bias = kernel * scale, bias - mean * scale
        if not batch_norm and (size, stride) == (3, 1) and inputs >= _WINOGRAD_MIN_CHANNELS:
            # Both forms are kept, since XLA would repeat the transform in every call.
            matrices = parameter(list(winograd.transform_kernel(kernel)))
        self.kernel, self.bias = parameter(kernel), parameter(bias)
        self.matrices, self.batch_norm, self.pool, self.stride = matrices, batch_norm, pool, stride
        self.padding = tuple((side // 2 * padded,) * 2 for side in sides)

    def __call__(self, features: Features) -> Features:
        if features.dtype == jnp.float16:
            features = jax.lax.platform_dependent(features, cpu=self._widened, default=self._direct)
        elif self.matrices is None:
            features = self._direct(features)
        else:
            tiled = functools.partial(
                winograd.convolve, matrices=self.matrices.get_value(), padding=self.padding[0][0]
            )
            features = jax.lax.platform_dependent(features, cpu=tiled, default=self._direct)
        if self.pool:
            features = self.pool(features)
        if self.batch_norm:
            features = self.batch_norm(features)
        return features + self.bias[...][None, None, None]

    def _widened(self, features: Features) -> Features:
        """Sums the products of float16 values in float32, as tensor cores do."""
        return self._direct(features.astype(jnp.float32)).astype(features.dtype)

    def _direct(self, features: Features) -> Features:
        kernel, layout = self.kernel[...].astype(features.dtype), ("NHWC", "HWIO", "NHWC")
        if kernel.shape[:2] == (1, 1) and self.stride == 1:  # On a CPU a matrix product is faster.
            rows = features.reshape(-1, features.shape[-1])
            return (rows @ kernel[0, 0]).reshape(*features.shape[:3], -1)
        return jax.lax.conv_general_dilated(
            features, kernel, (self.stride,) * 2, self.padding, dimension_numbers=layout
        )


class Statistics(NamedTuple):
    """The mean and standard deviation of each channel, by which a model scales its input."""

    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR10 = Statistics((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
SYMMETRIC = Statistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def normalize(
    images: Features, statistics: Statistics, first_layer: Any, side: int | None = None
) -> Features:
    """Standardises images in [0, 1], in the precision of a layer. `side` is the only one taken."""
    sides = (side, side) if side else ("H", "W")
    if images.ndim != 4 or images.shape[-1] != 3 or (side and images.shape[1:3] != sides):
        shape = f"[B, {sides[0]}, {sides[1]}, 3]"
        raise ValueError(f"this model takes RGB images as {shape}, not {images.shape}")
    mean, deviation = (jnp.array([[[values]]], jnp.float32) for values in statistics)
    return ((images.astype(jnp.float32) - mean) / deviation).astype(first_layer.kernel.dtype)
