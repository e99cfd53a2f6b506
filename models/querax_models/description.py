"""What a loaded model says about itself."""

import dataclasses
from pathlib import Path
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a photograph is brought to a model's input size: it is resized, and then cropped.

    The resized side is `floor(side / crop_fraction)`, as in timm, and the crop is central.
    So `Preprocessing("crop", 0.875)` is torchvision's `Resize(256)` and `CenterCrop(224)`.

    Attributes:
        resize: "crop" keeps the aspect ratio, and brings the shorter side to the resized
            side. "squash" brings both sides to it.
        crop_fraction: The share of the resized side that is kept.
        interpolation: One of Pillow's filters, in lower case: "nearest", "box",
            "bilinear", "hamming", "bicubic" or "lanczos".
    """

    resize: Literal["squash", "crop"] = "squash"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A classifier with its description.

    Attributes:
        model: What `querax.run` takes, with the normalisation inside: a Flax NNX module
            for a port, and otherwise a `querax.TorchModel` or a `querax.HostModel`.
        name: A name for people to read: the built-in name, the hub id, or the file's name.
        input_shape: The height, width and channels of its images. The height and the width
            are None for an ONNX graph that leaves them open.
        preprocessing: How a photograph is brought to that size.
        class_names: For each label, its name and any synonyms, separated by commas.
            It is empty if the model does not name its classes.
        wordnet_ids: For each label, its WordNet id; empty if the classes have none.
        weights_files: The local files that hold the weights. Most models have one.
    """

    model: Any = dataclasses.field(repr=False)
    name: str
    input_shape: tuple[int | None, int | None, int]
    preprocessing: Preprocessing
    class_names: tuple[str, ...] = dataclasses.field(repr=False)
    wordnet_ids: tuple[str, ...] = dataclasses.field(repr=False)
    weights_files: tuple[Path, ...]
