"""Residual networks (He et al. 2016), under torchvision's tensor names."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from querax_models.checkpoint import Checkpoint
from querax_models.layers import (
    IMAGENET,
    Conv,
    Features,
    Logits,
    Port,
    Stage,
    Statistics,
    linear,
    normalize,
    through,
)


class Block(nnx.Module):
    """A residual block: two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        inputs: int,
        width: int,
        stride: int,
        *,
        bottleneck: bool,
        learned_shortcut: bool,
    ) -> None:
        self.stride, self.reach = stride, 1 if bottleneck else 1 + stride
        self.outputs = 4 * width if bottleneck else width
        shapes = (
            [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3, 1)]
        )
        self.convs = nnx.List(
            Conv(checkpoint, f"{name}.conv{index}", f"{name}.bn{index}", *shape)
            for index, shape in enumerate(shapes, start=1)
        )
        conv, norm = f"{name}.downsample.0", f"{name}.downsample.1"
        self.projection = (
            Conv(checkpoint, conv, norm, inputs, self.outputs, size=1)
            if learned_shortcut and inputs != self.outputs
            else None
        )

    def __call__(self, features: Float[Array, "b h w i"]) -> Float[Array, "b y x o"]:
        shortcut = features[:, :: self.stride, :: self.stride]
        if self.projection is not None:
            shortcut = self.projection(shortcut)
        elif extra := (self.outputs - shortcut.shape[-1]) // 2:
            shortcut = jnp.pad(shortcut, ((0, 0), (0, 0), (0, 0), (extra, extra)))
        *hidden, last = self.convs
        for conv in hidden:
            features = nnx.relu(conv(features))
        return nnx.relu(last(features) + shortcut)


class ResNet(Port):
    """Maps images in [0, 1] to logits, in the precision of its parameters.

    Args:
        checkpoint: The tensors.
        depths: The number of blocks in each stage.
        bottleneck: Whether the blocks are bottlenecks.
        cifar: Builds a CIFAR-10 variant, which has a 3x3 stem and no pooling.
        width: The channels of the stem.
        learned_shortcuts: If false, a shortcut widens by padding with zeros.
        statistics: Those of the training images.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        depths: Sequence[int],
        *,
        bottleneck: bool = False,
        cifar: bool = False,
        width: int = 64,
        learned_shortcuts: bool = True,
        statistics: Statistics = IMAGENET,
    ) -> None:
        # Most CIFAR-10 checkpoints have other names for these.
        head = "linear" if checkpoint.shape("linear.weight") else "fc"
        checkpoint.rename({".shortcut.": ".downsample."})
        size, stride, classes = (3, 1, 10) if cifar else (7, 2, 1000)
        self.pools, self.statistics = not cifar, statistics
        self.stem = Conv(checkpoint, "conv1", "bn1", 3, width, size, stride)
        self.blocks = nnx.List[Block]()
        channels = width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                block = Block(
                    checkpoint,
                    f"layer{stage + 1}.{index}",
                    channels,
                    width * 2**stage,
                    stride=2 if stage > 0 and index == 0 else 1,
                    bottleneck=bottleneck,
                    learned_shortcut=learned_shortcuts,
                )
                self.blocks.append(block)
                channels = block.outputs
        self.head = linear(checkpoint, head, channels, classes)

    def __call__(self, images: Features) -> Logits:
        return self.classify(through(self.stages(), self.normalize(images)))

    def normalize(self, images: Features) -> Features:
        return normalize(images, self.statistics, self.stem)

    def stages(self) -> list[Stage]:
        stem = Stage(self._stem, 4, 5, 5) if self.pools else Stage(self._stem, 1, 1, 1)
        return [stem, *(Stage(b, b.stride, b.reach, b.reach) for b in self.blocks)]

    def _stem(self, features: Features) -> Features:
        features = self.stem(features)
        if self.pools:
            features = nnx.max_pool(features, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        # The ReLU commutes with max-pooling, and has a quarter of the work after it.
        return nnx.relu(features)

    def classify(self, features: Features) -> Logits:
        return self.logits(features)
