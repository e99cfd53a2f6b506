"""Inference layers that build themselves from a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from querax_models import winograd
from querax_models.checkpoint import Checkpoint

_BATCH_NORM_EPSILON = 1e-5
# With fewer channels, Winograd's transforms cost as much as the multiplications they save.
_WINOGRAD_MIN_CHANNELS = 32


def _parameter(value: np.ndarray) -> nnx.Param:
    return nnx.Param(jnp.asarray(value.astype(np.float32)))


class FoldedConv(nnx.Module):
    """A convolution with the batch norm that follows it folded into its weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        conv: str,
        norm: str,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
    ) -> None:
        kernel = checkpoint.take(f"{conv}.weight", outputs, inputs, size, size)
        gain, bias, mean, variance = (
            checkpoint.take(f"{norm}.{name}", outputs)
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
        kernel = kernel.transpose(2, 3, 1, 0) * scale

        self.stride, self.padding = stride, size // 2
        self.uses_winograd = (
            jax.default_backend() == "cpu"
            and (size, stride) == (3, 1)
            and inputs >= _WINOGRAD_MIN_CHANNELS
        )
        self.bias = _parameter(bias - mean * scale)
        if self.uses_winograd:
            self.matrices = nnx.List(map(_parameter, winograd.transform_kernel(kernel)))
        else:
            self.kernel = _parameter(kernel)

    def __call__(self, features: Float[Array, "b h w i"]) -> Float[Array, "b y x o"]:
        if self.uses_winograd:
            output = winograd.convolve(features, [matrix[...] for matrix in self.matrices])
        else:
            output = jax.lax.conv_general_dilated(
                features,
                self.kernel[...],
                window_strides=(self.stride, self.stride),
                padding=2 * [(self.padding, self.padding)],
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
        return output + self.bias[...][None, None, None]


class Dense(nnx.Module):
    """A fully connected layer."""

    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int) -> None:
        self.kernel = _parameter(checkpoint.take(f"{name}.weight", outputs, inputs).T)
        self.bias = _parameter(checkpoint.take(f"{name}.bias", outputs))

    def __call__(self, features: Float[Array, "b i"]) -> Float[Array, "b o"]:
        return features @ self.kernel[...] + self.bias[...][None]


def normalize(images: Float[Array, "b h w 3"]) -> Float[Array, "b h w 3"]:
    """Standardises images in [0, 1] by ImageNet's channel statistics."""
    if images.ndim != 4 or images.shape[-1] != 3:
        raise ValueError(f"this model takes RGB images as [B, H, W, 3], not {images.shape}")
    mean = jnp.array([[[[0.485, 0.456, 0.406]]]], jnp.float32)
    deviation = jnp.array([[[[0.229, 0.224, 0.225]]]], jnp.float32)
    return (images.astype(jnp.float32) - mean) / deviation
