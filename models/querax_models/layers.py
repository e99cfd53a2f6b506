"""Layers that build themselves from a checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from querax_models import winograd
from querax_models.checkpoint import Checkpoint

Features = Float[Array, "batch height width channels"]
Logits = Float[Array, "batch classes"]
Pooling = Callable[[Features], Features]

# With fewer channels, Winograd's transforms cost as much as the multiplications they save.
_WINOGRAD_MIN_CHANNELS = 32


class Stage(NamedTuple):
    """Some local layers. Output j reads inputs `stride * j - before` to `stride * j + after`."""

    apply: Callable[[Features], Features]
    stride: int
    before: int
    after: int


def through(stages: Sequence[Stage], features: Features) -> Features:
    for stage in stages:
        features = stage.apply(features)
    return features


def parameter(value: np.ndarray) -> nnx.Param:
    return nnx.Param(jnp.asarray(value.astype(np.float32)))


def _unchanged(features: Features) -> Features:
    return features


class FoldedConv(nnx.Module):
    """A convolution with the batch norm that follows it folded into its weights.

    Without a `norm` it has a bias. If `padded`, it keeps the size at stride 1.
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
        epsilon: float = 1e-5,
    ) -> None:
        sides = (size, size) if isinstance(size, int) else size
        kernel = checkpoint.take(f"{conv}.weight", outputs, inputs, *sides).transpose(2, 3, 1, 0)
        bias = checkpoint.take(f"{norm or conv}.bias", outputs)
        if norm is not None:
            gain, mean, variance = (
                checkpoint.take(f"{norm}.{name}", outputs)
                for name in ("weight", "running_mean", "running_var")
            )
            scale = gain / np.sqrt(variance + epsilon)
            kernel, bias = kernel * scale, bias - mean * scale

        self.stride, self.outputs = stride, outputs
        self.padding = _padding(sides, padded)
        self.uses_winograd = (
            jax.default_backend() == "cpu"
            and (size, stride) == (3, 1)
            and inputs >= _WINOGRAD_MIN_CHANNELS
        )
        self.bias = parameter(bias)
        if self.uses_winograd:
            self.matrices = nnx.List(map(parameter, winograd.transform_kernel(kernel)))
        else:
            self.kernel = parameter(kernel)

    def __call__(self, features: Features, pool: Pooling = _unchanged) -> Features:
        """`pool` comes between the convolution and its norm."""
        if self.uses_winograd:
            matrices = [matrix[...] for matrix in self.matrices]
            output = winograd.convolve(features, matrices, self.padding[0][0])
        else:
            output = _convolve(features, self.kernel[...], self.stride, self.padding)
        return pool(output) + self.bias[...][None, None, None]


class TrainingConv(nnx.Module):
    """A convolution that is normalised by the statistics of each batch."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        conv: str,
        norm: str,
        inputs: int,
        outputs: int,
        size: int | tuple[int, int],
        stride: int = 1,
        *,
        padded: bool = True,
        epsilon: float = 1e-5,
    ) -> None:
        sides = (size, size) if isinstance(size, int) else size
        kernel = checkpoint.take(f"{conv}.weight", outputs, inputs, *sides)
        self.kernel = parameter(kernel.transpose(2, 3, 1, 0))
        self.gain, self.bias = (
            parameter(checkpoint.take(f"{norm}.{name}", outputs)) for name in ("weight", "bias")
        )
        self.stride, self.padding, self.epsilon = stride, _padding(sides, padded), epsilon
        self.norm, self.checkpoint = norm, checkpoint

    def __call__(self, features: Features, pool: Pooling = _unchanged) -> Features:
        output = pool(_convolve(features, self.kernel[...], self.stride, self.padding))
        mean, variance = output.mean(axis=(0, 1, 2)), output.var(axis=(0, 1, 2))
        assert self.checkpoint.batch_statistics is not None
        self.checkpoint.batch_statistics |= {
            f"{self.norm}.running_mean": mean,
            f"{self.norm}.running_var": variance,
        }
        scale = self.gain[...] * jax.lax.rsqrt(variance + self.epsilon)
        return output * scale[None, None, None] + (self.bias[...] - mean * scale)[None, None, None]


def normed_conv(checkpoint: Checkpoint, *arguments: Any, **options: Any) -> Any:
    """Returns a convolution and its batch norm, for training or inference as the checkpoint is."""
    kind = FoldedConv if checkpoint.batch_statistics is None else TrainingConv
    return kind(checkpoint, *arguments, **options)


def _padding(sides: tuple[int, int], padded: bool) -> tuple[Any, ...]:
    return tuple((side // 2 * padded,) * 2 for side in sides)


def _convolve(features: Features, kernel: Array, stride: int, padding: tuple[Any, ...]) -> Features:
    if kernel.shape[:2] == (1, 1) and stride == 1:  # On a CPU a matrix product is faster.
        rows = features.reshape(-1, features.shape[-1])
        return (rows @ kernel[0, 0]).reshape(*features.shape[:3], -1)
    return jax.lax.conv_general_dilated(
        features, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


class Dense(nnx.Module):
    """A fully connected layer. `window` reads one that is stored as a convolution."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int, *window: int
    ) -> None:
        kernel = checkpoint.take(f"{name}.weight", outputs, inputs, *window)
        self.kernel = parameter(kernel.reshape(outputs, -1).T)
        self.bias = parameter(checkpoint.take(f"{name}.bias", outputs))

    def __call__(self, features: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return features @ self.kernel[...] + self.bias[...][None]


class Statistics(NamedTuple):
    """The mean and standard deviation of each channel, by which a model scales its input."""

    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR10 = Statistics((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
SYMMETRIC = Statistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def normalize(
    images: Features, statistics: Statistics, like: Dense, side: int | None = None
) -> Features:
    """Standardises images in [0, 1], in the precision of a layer. `side` is the only one taken."""
    sides = (side, side) if side else ("H", "W")
    if images.ndim != 4 or images.shape[-1] != 3 or (side and images.shape[1:3] != sides):
        shape = f"[B, {sides[0]}, {sides[1]}, 3]"
        raise ValueError(f"this model takes RGB images as {shape}, not {images.shape}")
    mean, deviation = (jnp.array([[[values]]], jnp.float32) for values in statistics)
    return ((images.astype(jnp.float32) - mean) / deviation).astype(like.kernel.dtype)
