"""VGG-16 (Simonyan and Zisserman 2015), under timm's or torchvision's tensor names."""

from flax import nnx

from querax_models.checkpoint import Checkpoint
from querax_models.layers import IMAGENET, Dense, Features, FoldedConv, Logits, normalize

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Channels and convolutions.


class VGG16(nnx.Module):
    """Maps 224x224 images in [0, 1] to logits."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.stages = nnx.List[nnx.List[FoldedConv]]()
        channels, index = 3, 0  # PyTorch numbers the ReLUs and the pools too.
        for width, depth in _STAGES:
            stage = nnx.List[FoldedConv]()
            for _ in range(depth):
                stage.append(FoldedConv(checkpoint, f"features.{index}", None, channels, width, 3))
                channels, index = width, index + 2
            self.stages.append(stage)
            index += 1
        timm = {"pre_logits.fc1": (512, 4096, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1)}
        torchvision = {"classifier.0": (512 * 7 * 7, 4096), "classifier.3": (4096, 4096)}
        hidden, head = (
            (timm, "head.fc") if checkpoint.shape("head.fc.bias") else (torchvision, "classifier.6")
        )
        self.hidden = nnx.List(Dense(checkpoint, name, *shape) for name, shape in hidden.items())
        self.head = Dense(checkpoint, head, 4096, 1000)

    def __call__(self, images: Features) -> Logits:
        features = normalize(images, IMAGENET, self.head, side=224)
        for *convs, last in self.stages:
            for conv in convs:
                features = nnx.relu(conv(features))
            features = nnx.relu(nnx.max_pool(last(features), (2, 2), (2, 2)))
        features = features.transpose(0, 3, 1, 2).reshape(len(features), -1)
        for layer in self.hidden:
            features = nnx.relu(layer(features))
        return self.head(features)
