"""The models by name: their architecture, weights, input size and classes."""

import dataclasses
import functools
import importlib.resources
import os
from collections.abc import Callable
from pathlib import Path

import huggingface_hub

from querax_models.checkpoint import Checkpoint
from querax_models.resnet import ResNet


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """What there is to know about a model before loading it.

    Attributes:
        build: Builds the network from its tensors.
        hub_id: The Hugging Face repository of the default weights, if there is one.
        image_size: The side of the images it was trained on.
        class_names: For each label, its name and any synonyms, separated by commas.
        wordnet_ids: For each label, its WordNet id; empty if the classes have none.
    """

    build: Callable[[Checkpoint], ResNet]
    hub_id: str | None
    image_size: int
    class_names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()


def _imagenet_resnet(name: str, depths: tuple[int, ...], *, bottleneck: bool) -> ModelCard:
    table = importlib.resources.files("querax_models").joinpath("imagenet_classes.tsv")
    rows = table.read_text(encoding="utf-8").splitlines()[1:]
    wordnet_ids, class_names = zip(*(row.split("\t") for row in rows), strict=True)
    build = functools.partial(ResNet, depths=depths, bottleneck=bottleneck)
    return ModelCard(build, f"timm/{name}.tv_in1k", 224, class_names, wordnet_ids)


_CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)

MODELS = {
    "resnet18": _imagenet_resnet("resnet18", (2, 2, 2, 2), bottleneck=False),
    "resnet50": _imagenet_resnet("resnet50", (3, 4, 6, 3), bottleneck=True),
    "resnet101": _imagenet_resnet("resnet101", (3, 4, 23, 3), bottleneck=True),
    "cifar10_resnet20": ModelCard(
        functools.partial(ResNet, depths=(3, 3, 3), cifar=True), None, 32, _CIFAR10_CLASSES
    ),
}


def card(name: str) -> ModelCard:
    """Returns the card of the model called `name`."""
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]


def weights_file(name: str, weights: str | os.PathLike[str] | None = None) -> Path:
    """Returns the file that `load` reads, downloading it if need be."""
    hub_id = card(name).hub_id
    if weights is not None:
        if not Path(weights).is_file():
            raise FileNotFoundError(f"there is no weights file at {weights}")
        return Path(weights)
    if hub_id is None:
        raise ValueError(f"{name} has no weights on the hub: give a local file as `weights`")
    try:
        return Path(huggingface_hub.hf_hub_download(hub_id, "model.safetensors"))
    except OSError as error:
        raise OSError(f"cannot download {hub_id}; give a local file as `weights`") from error


def load(name: str, weights: str | os.PathLike[str] | None = None) -> ResNet:
    """Returns a pretrained classifier that maps `[B, H, W, 3]` images in [0, 1] to logits.

    Args:
        name: One of `MODELS`.
        weights: A safetensors file or a PyTorch state dict. The default is the
            torchvision weights from the Hugging Face hub.
    """
    checkpoint = Checkpoint(weights_file(name, weights))
    model = card(name).build(checkpoint)
    checkpoint.finish()
    return model
