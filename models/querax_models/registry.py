"""The models by name: their architecture, weights, input size and classes."""

import contextlib
import dataclasses
import functools
import importlib.resources
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub

from querax_models.checkpoint import Checkpoint, read_tensors
from querax_models.inception import inception_resnet_v2, inception_v3
from querax_models.layers import CIFAR10, IMAGENET, SYMMETRIC, Statistics
from querax_models.resnet import ResNet
from querax_models.vgg import VGG16
from querax_models.vit import ViT

Location = str | os.PathLike[str]

_HUB_ID = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.pth)(?<!\.pt)(?<!\.bin)(?<!\.tar)"
)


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

    build: Callable[[Checkpoint], Any]
    hub_id: str | None
    image_size: int
    class_names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()


_TABLE = importlib.resources.files("querax_models").joinpath("imagenet_classes.tsv")
_WORDNET_IDS, _IMAGENET_CLASSES = zip(
    *(row.split("\t") for row in _TABLE.read_text(encoding="utf-8").splitlines()[1:]), strict=True
)
_CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


def _imagenet(build: Callable[[Checkpoint], Any], hub_id: str, image_size: int = 224) -> ModelCard:
    return ModelCard(build, hub_id, image_size, _IMAGENET_CLASSES, _WORDNET_IDS)


def _resnet(*depths: int, **options: Any) -> Callable[[Checkpoint], ResNet]:
    return functools.partial(ResNet, depths=depths, **options)


def _vit(width: int, statistics: Statistics) -> Callable[[Checkpoint], ViT]:
    return functools.partial(ViT, width=width, statistics=statistics)


def _cifar10(*depths: int, **options: Any) -> ModelCard:
    return ModelCard(_resnet(*depths, cifar=True, **options), None, 32, _CIFAR10_CLASSES)


MODELS = {
    "resnet18": _imagenet(_resnet(2, 2, 2, 2), "timm/resnet18.tv_in1k"),
    "resnet50": _imagenet(_resnet(3, 4, 6, 3, bottleneck=True), "timm/resnet50.tv_in1k"),
    "resnet101": _imagenet(_resnet(3, 4, 23, 3, bottleneck=True), "timm/resnet101.tv_in1k"),
    "vgg16": _imagenet(VGG16, "timm/vgg16.tv_in1k"),
    "vit_b16": _imagenet(_vit(768, SYMMETRIC), "google/vit-base-patch16-224"),
    "vit_tiny": _imagenet(_vit(192, SYMMETRIC), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    "deit_small": _imagenet(_vit(384, IMAGENET), "timm/deit_small_patch16_224.fb_in1k"),
    "inception_v3": _imagenet(inception_v3, "timm/inception_v3.tv_in1k", 299),
    "inception_v3_adv": _imagenet(inception_v3, "timm/inception_v3.tf_adv_in1k", 299),
    "inception_resnet_v2": _imagenet(inception_resnet_v2, "timm/inception_resnet_v2.tf_in1k", 299),
    "inception_resnet_v2_adv": _imagenet(
        inception_resnet_v2, "timm/inception_resnet_v2.tf_ens_adv_in1k", 299
    ),
    "voc_inception_v3": ModelCard(
        functools.partial(inception_v3, classes=len(_VOC_CLASSES)), None, 300, _VOC_CLASSES
    ),
    "cifar10_resnet18": _cifar10(2, 2, 2, 2, statistics=CIFAR10),
    "cifar10_resnet20": _cifar10(3, 3, 3, width=16, learned_shortcuts=False),
    "cifar10_resnet56": _cifar10(9, 9, 9, width=16, learned_shortcuts=False),
}


def card(name: str) -> ModelCard:
    """Returns the card of the model called `name`.

    Example:
        >>> card("cifar10_resnet20").class_names[:3]
        ('airplane', 'automobile', 'bird')
    """
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]


def weights_file(name: str, weights: Location | None = None) -> Path:
    """Returns the file that holds a built-in model's weights, downloading it if need be."""
    if (location := card(name).hub_id if weights is None else weights) is None:
        raise ValueError(f"{name} has no weights on the hub: give a local file as `weights`")
    return _fetch(location)


def locate(name: Location, weights: Location | None = None) -> tuple[str, Path]:
    """Returns the built-in model and the file that the arguments of `load` stand for."""
    if name in MODELS or (isinstance(name, str) and not set("./") & set(name)):
        return str(name), weights_file(str(name), weights)
    if weights is not None:
        raise ValueError(f"with `weights`, the model must be one of {', '.join(MODELS)}")
    file = _fetch(name)
    tensors = read_tensors(file)
    for candidate, its_card in MODELS.items():
        with contextlib.suppress(ValueError):
            build(its_card, Checkpoint(tensors, file, hasty=True))
            return candidate, file
    raise ValueError(
        f"{name} fits none of the built-in models; name one, and give this as its `weights`, "
        "to see which tensors differ"
    )


def _fetch(location: Location) -> Path:
    if Path(location).is_file():
        return Path(location)
    if not (isinstance(location, str) and _HUB_ID.fullmatch(location)):
        raise FileNotFoundError(f"there is no weights file at {location}")
    try:
        return Path(huggingface_hub.hf_hub_download(location, "model.safetensors"))
    except OSError as error:
        raise OSError(f"cannot download {location}; give a local file as `weights`") from error


def build(its_card: ModelCard, checkpoint: Checkpoint) -> Any:
    """Builds a network, which must take exactly the checkpoint's tensors."""
    model = its_card.build(checkpoint)
    checkpoint.finish()
    model.input_shape = (its_card.image_size, its_card.image_size, 3)  # For use as a surrogate.
    return model


def load(name: Location, weights: Location | None = None) -> Any:
    """Returns a pretrained classifier that maps `[B, H, W, 3]` images in [0, 1] to logits.

    Args:
        name: One of `MODELS`, or weights as below, whose tensors say which of those they fit.
        weights: A safetensors file, a PyTorch state dict, or the id of a Hugging Face
            repository with a `model.safetensors`. The default is the card's `hub_id`.

    Example:
        >>> import numpy as np
        >>> load("resnet18")(np.zeros((2, 224, 224, 3), np.float32)).shape  # doctest: +SKIP
        (2, 1000)
    """
    name, file = locate(name, weights)
    return build(card(name), Checkpoint(read_tensors(file), file))
