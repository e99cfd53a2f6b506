"""Networks of parallel branches, built from a nested description."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx

from querax_models.checkpoint import Checkpoint
from querax_models.layers import (
    SYMMETRIC,
    Dense,
    Features,
    FoldedConv,
    Logits,
    normalize,
    normed_conv,
)

_BATCH_NORM_EPSILON = 1e-3


class Conv(NamedTuple):
    """A convolution, batch norm and ReLU. One with a stride is never padded.

    One of size 1 may follow a 3x3 `pool`. "mean" counts the padding, and "inner mean" does not.
    """

    name: str
    outputs: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True
    pool: Literal["mean", "inner mean"] | None = None


class MaxPool(NamedTuple):
    """A 3x3 pool with stride 2."""


class Fork(NamedTuple):
    """Branches whose outputs are joined. Names in them follow `prefix`."""

    prefix: str
    branches: Sequence[Sequence["Part"]]


class Residual(NamedTuple):
    """A fork that is mapped back to its input's channels, scaled and added to that input."""

    fork: Fork
    scale: float
    rectified: bool = True


Part = Conv | MaxPool | Fork | Residual


class Chain(nnx.Module):
    """Parts that follow each other."""

    def __init__(
        self, checkpoint: Checkpoint, prefix: str, parts: Sequence[Part], channels: int
    ) -> None:
        self.layers = nnx.List[nnx.Module]()
        for part in parts:
            layer = _LAYERS[type(part)](checkpoint, prefix, part, channels)
            self.layers.append(layer)
            channels = layer.outputs
        self.outputs = channels

    def __call__(self, features: Features) -> Features:
        for layer in self.layers:
            features = layer(features)
        return features


class _Conv(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, part: Conv, channels: int) -> None:
        self.outputs, self.pool, name = part.outputs, part.pool, prefix + part.name
        self.conv = normed_conv(
            checkpoint,
            f"{name}.conv",
            f"{name}.bn",
            channels,
            part.outputs,
            part.size,
            part.stride,
            padded=part.padded and part.stride == 1,
            epsilon=_BATCH_NORM_EPSILON,
        )

    def __call__(self, features: Features) -> Features:
        # The pool commutes with the convolution, which leaves it far fewer channels.
        return nnx.relu(self.conv(features, self._pooled))

    def _pooled(self, features: Features) -> Features:
        if self.pool is None:
            return features
        return nnx.avg_pool(features, (3, 3), padding="SAME", count_include_pad=self.pool == "mean")


class _MaxPool(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, part: MaxPool, channels: int) -> None:
        self.outputs = channels

    def __call__(self, features: Features) -> Features:
        return nnx.max_pool(features, (3, 3), (2, 2))


class _Fork(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, part: Fork, channels: int) -> None:
        self.branches = nnx.List(
            Chain(checkpoint, prefix + part.prefix, branch, channels) for branch in part.branches
        )
        self.outputs = sum(branch.outputs for branch in self.branches)

    def __call__(self, features: Features) -> Features:
        return jnp.concatenate([branch(features) for branch in self.branches], axis=-1)


class _Residual(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, part: Residual, channels: int) -> None:
        self.outputs, self.scale, self.rectified = channels, part.scale, part.rectified
        self.fork = _Fork(checkpoint, prefix, part.fork, channels)
        name = f"{prefix}{part.fork.prefix}conv2d"
        self.projection = FoldedConv(checkpoint, name, None, self.fork.outputs, channels, 1)

    def __call__(self, features: Features) -> Features:
        features += self.scale * self.projection(self.fork(features))
        return nnx.relu(features) if self.rectified else features


_LAYERS: dict[type, type] = {Conv: _Conv, MaxPool: _MaxPool, Fork: _Fork, Residual: _Residual}


class BranchedNetwork(nnx.Module):
    """Maps images in [0, 1] through `parts`, a mean over positions and a head, to logits."""

    def __init__(
        self, checkpoint: Checkpoint, parts: Sequence[Part], head: str, classes: int
    ) -> None:
        self.body = Chain(checkpoint, "", parts, 3)
        self.head = Dense(checkpoint, head, self.body.outputs, classes)

    def __call__(self, images: Features) -> Logits:
        features = normalize(images, SYMMETRIC, self.head)
        if min(images.shape[1:3]) < 75:
            raise ValueError(f"this model needs at least 75x75 pixels, not {images.shape[1:3]}")
        return self.head(self.body(features).mean(axis=(1, 2)))
