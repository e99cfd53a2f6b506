"""The built-in models: their architecture, weights, input size and classes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from querax_models.checkpoint import Checkpoint, read_tensors
from querax_models.classes import CIFAR10_CLASSES, IMAGENET_CLASSES, IMAGENET_IDS, VOC_CLASSES
from querax_models.description import Preprocessing
from querax_models.hub import Location, Repository, is_repository
from querax_models.inception import inception_resnet_v2, inception_v3
from querax_models.layers import CIFAR10, IMAGENET, SYMMETRIC, Statistics
from querax_models.resnet import ResNet
from querax_models.vgg import VGG16
from querax_models.vit import ViT


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """What there is to know about a model before loading it.

    Attributes:
        build: Builds the network from its tensors.
        hub_id: The Hugging Face repository of the default weights, if there is one.
        image_size: The side of the images it was trained on.
        class_names: For each label, its name and any synonyms, separated by commas.
        wordnet_ids: For each label, its WordNet id; empty if the classes have none.
        preprocessing: How its authors bring a photograph to that size.
    """

    build: Callable[[Checkpoint], Any]
    hub_id: str | None
    image_size: int
    class_names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)


_TORCHVISION = Preprocessing("crop", 0.875, "bilinear")
_TIMM_VIT = Preprocessing("crop", 0.9, "bicubic")
_INCEPTION = Preprocessing("crop", 0.875, "bicubic")
_INCEPTION_RESNET = Preprocessing("crop", 0.8975, "bicubic")


def _imagenet(
    build: Callable[[Checkpoint], Any],
    hub_id: str,
    preprocessing: Preprocessing = _TORCHVISION,
    image_size: int = 224,
) -> ModelCard:
    return ModelCard(build, hub_id, image_size, IMAGENET_CLASSES, IMAGENET_IDS, preprocessing)


def _resnet(*depths: int, **options: Any) -> Callable[[Checkpoint], ResNet]:
    return functools.partial(ResNet, depths=depths, **options)


def _vit(width: int, statistics: Statistics) -> Callable[[Checkpoint], ViT]:
    return functools.partial(ViT, width=width, statistics=statistics)


def _cifar10(*depths: int, **options: Any) -> ModelCard:
    return ModelCard(_resnet(*depths, cifar=True, **options), None, 32, CIFAR10_CLASSES)


MODELS = {
    "resnet18": _imagenet(_resnet(2, 2, 2, 2), "timm/resnet18.tv_in1k"),
    "resnet50": _imagenet(_resnet(3, 4, 6, 3, bottleneck=True), "timm/resnet50.tv_in1k"),
    "resnet101": _imagenet(_resnet(3, 4, 23, 3, bottleneck=True), "timm/resnet101.tv_in1k"),
    "vgg16": _imagenet(VGG16, "timm/vgg16.tv_in1k"),
    "vit_b16": _imagenet(_vit(768, SYMMETRIC), "google/vit-base-patch16-224", Preprocessing()),
    "vit_tiny": _imagenet(
        _vit(192, SYMMETRIC), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", _TIMM_VIT
    ),
    "deit_small": _imagenet(_vit(384, IMAGENET), "timm/deit_small_patch16_224.fb_in1k", _TIMM_VIT),
    "inception_v3": _imagenet(inception_v3, "timm/inception_v3.tv_in1k", _INCEPTION, 299),
    "inception_v3_adv": _imagenet(inception_v3, "timm/inception_v3.tf_adv_in1k", _INCEPTION, 299),
    "inception_resnet_v2": _imagenet(
        inception_resnet_v2, "timm/inception_resnet_v2.tf_in1k", _INCEPTION_RESNET, 299
    ),
    "inception_resnet_v2_adv": _imagenet(
        inception_resnet_v2, "timm/inception_resnet_v2.tf_ens_adv_in1k", _INCEPTION_RESNET, 299
    ),
    "voc_inception_v3": ModelCard(
        functools.partial(inception_v3, classes=len(VOC_CLASSES)), None, 300, VOC_CLASSES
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


def is_bare_name(name: Location) -> bool:
    """Says whether `name` is meant for a built-in model, and not for a path or a hub id."""
    is_word = isinstance(name, str) and not set("./") & set(name)
    return name in MODELS or (is_word and not Path(name).exists())


def weights_file(name: str, weights: Location | None = None) -> Path:
    """Returns the file that holds a built-in model's weights, downloading it if need be."""
    if (location := card(name).hub_id if weights is None else weights) is None:
        raise ValueError(f"{name} has no weights on the hub: give a local file as `weights`")
    return _fetch(location)


def locate(name: Location, weights: Location | None = None) -> tuple[str, Path]:
    """Returns a built-in model's name and its weights. Bare weights go by their tensors."""
    if is_bare_name(name):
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
    if not is_repository(location):
        raise FileNotFoundError(f"there is no weights file at {location}")
    first, *others = Repository(location).weights()
    if others:
        raise ValueError(f"the weights of {location} are in parts, and one file is needed here")
    return first


def build(its_card: ModelCard, checkpoint: Checkpoint) -> Any:
    """Builds a network, which must take exactly the checkpoint's tensors."""
    model = its_card.build(checkpoint)
    checkpoint.finish()
    model.input_shape = (its_card.image_size, its_card.image_size, 3)  # For use as a surrogate.
    return model


def port(name: str, files: Sequence[Path]) -> Any:
    """Returns the built-in model called `name`, with the weights in these files."""
    tensors = {key: tensor for file in files for key, tensor in read_tensors(file).items()}
    return build(card(name), Checkpoint(tensors, files[0]))
