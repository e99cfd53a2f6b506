"""VGG-16 (Simonyan and Zisserman 2015), under timm's or torchvision's tensor names."""

import functools

from flax import nnx

from querax_models.checkpoint import Checkpoint
from querax_models.layers import (
    IMAGENET,
    Conv,
    Features,
    Logits,
    Port,
    Stage,
    linear,
    normalize,
    through,
)

_LEVELS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Channels and convolutions.


class VGG16(Port):
    """Maps 224x224 images in [0, 1] to logits."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.levels = nnx.List[nnx.List[Conv]]()
        channels, index = 3, 0  # PyTorch numbers the ReLUs and the pools too.
        for width, depth in _LEVELS:
            level = nnx.List[Conv]()
            for _ in range(depth):
                level.append(Conv(checkpoint, f"features.{index}", None, channels, width, 3))
                channels, index = width, index + 2
            self.levels.append(level)
            index += 1
        timm = {"pre_logits.fc1": (512, 4096, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1)}
        torchvision = {"classifier.0": (512 * 7 * 7, 4096), "classifier.3": (4096, 4096)}
        hidden, head = (
            (timm, "head.fc") if checkpoint.shape("head.fc.bias") else (torchvision, "classifier.6")
        )
        self.hidden = nnx.List(linear(checkpoint, name, *shape) for name, shape in hidden.items())
        self.head = linear(checkpoint, head, 4096, 1000)

    def __call__(self, images: Features) -> Logits:
        return self.classify(through(self.stages(), self.normalize(images)))

    def normalize(self, images: Features) -> Features:
        return normalize(images, IMAGENET, self.hidden[0], side=224)

    def stages(self) -> list[Stage]:
        stages = []
        for *convs, last in self.levels:
            stages += [Stage(functools.partial(_rectified, conv), 1, 1, 1) for conv in convs]
            stages.append(Stage(functools.partial(_pooled, last), 2, 1, 2))
        return stages

    def classify(self, features: Features) -> Logits:
        features = features.transpose(0, 3, 1, 2).reshape(len(features), -1)
        for layer in self.hidden:
            features = nnx.relu(layer(features))
        return self.logits(features)


def _rectified(conv: Conv, features: Features) -> Features:
    return nnx.relu(conv(features))


def _pooled(conv: Conv, features: Features) -> Features:
    return nnx.relu(nnx.max_pool(conv(features), (2, 2), (2, 2)))
