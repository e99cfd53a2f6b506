"""Networks of parallel branches, built from a nested description."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from querax_models import layers
from querax_models.checkpoint import Checkpoint
from querax_models.layers import SYMMETRIC, Features, Layer, Logits, linear, normalize

_BATCH_NORM_EPSILON = 1e-3


class Conv(NamedTuple):
    """A convolution, batch norm and ReLU. One with a stride is never padded.

    One of size 1 may follow a mean `pool`. The two commute, so the pool runs second, on
    far fewer channels.
    """

    name: str
    outputs: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True
    pool: Layer | None = None


class Fork(NamedTuple):
    """Branches whose outputs are joined. Names in them follow `prefix`."""

    prefix: str
    branches: Sequence[Sequence["Part"]]


class Residual(NamedTuple):
    """A fork that is mapped back to its input's channels, scaled and added to that input."""

    fork: Fork
    scale: float
    rectified: bool = True


Part = Conv | Fork | Residual | Layer  # A bare layer has no weights, and keeps the channels.


class _Joined(nnx.Module):
    def __init__(self, branches: Sequence[Layer]) -> None:
        self.branches = nnx.List(branches)

    def __call__(self, features: Features) -> Features:
        return jnp.concatenate([branch(features) for branch in self.branches], axis=-1)


class _Added(nnx.Module):
    def __init__(self, branch: Layer, scale: float) -> None:
        self.branch, self.scale = branch, scale

    def __call__(self, features: Features) -> Features:
        return features + self.scale * self.branch(features)


def _build(
    checkpoint: Checkpoint, prefix: str, parts: Sequence[Part], channels: int
) -> tuple[nnx.Sequential, int]:
    """Returns the parts in sequence, and the channels of their output."""
    built: list[Layer] = []
    for part in parts:
        match part:
            case Conv(name, outputs, size, stride, padded, pool):
                names = f"{prefix}{name}.conv", f"{prefix}{name}.bn"
                conv = layers.Conv(
                    checkpoint,
                    *names,
                    channels,
                    outputs,
                    size,
                    stride,
                    padded=padded and stride == 1,
                    pool=pool,
                    epsilon=_BATCH_NORM_EPSILON,
                )
                built += [conv, nnx.relu]
                channels = outputs
            case Fork(name, branches):
                chains = [_build(checkpoint, prefix + name, each, channels) for each in branches]
                built.append(_Joined([chain for chain, _ in chains]))
                channels = sum(outputs for _, outputs in chains)
            case Residual(fork, scale, rectified):
                joined, outputs = _build(checkpoint, prefix, [fork], channels)
                name = f"{prefix}{fork.prefix}conv2d"
                projection = layers.Conv(checkpoint, name, None, outputs, channels, 1)
                added = _Added(nnx.Sequential(joined, projection), scale)
                built += [added, nnx.relu] if rectified else [added]
            case _:
                built.append(part)
    return nnx.Sequential(*built), channels


class BranchedNetwork(layers.Port):
    """Maps images in [0, 1] through `parts`, a mean over positions and a head, to logits."""

    def __init__(
        self, checkpoint: Checkpoint, parts: Sequence[Part], head: str, classes: int
    ) -> None:
        self.body, channels = _build(checkpoint, "", parts, 3)
        self.head = linear(checkpoint, head, channels, classes)

    def __call__(self, images: Features) -> Logits:
        features = normalize(images, SYMMETRIC, self.body.layers[0])
        if min(images.shape[1:3]) < 75:
            raise ValueError(f"this model needs at least 75x75 pixels, not {images.shape[1:3]}")
        return self.logits(self.body(features))
