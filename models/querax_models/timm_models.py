"""Reads the configuration that timm stores with a model, and loads such a model."""

from collections.abc import Mapping
from typing import Any

from querax_models.classes import IMAGENET_CLASSES, IMAGENET_IDS, Names, names_and_ids
from querax_models.description import Preprocessing, Pretrained
from querax_models.extras import import_extra
from querax_models.hub import Repository
from querax_models.layers import IMAGENET, SYMMETRIC, Statistics
from querax_models.registry import port
from querax_models.torch_modules import loading, on_best_device

# The built-in models, by timm's name for the network and the normalisation.
_PORTS = {
    ("resnet18", IMAGENET): "resnet18",
    ("resnet50", IMAGENET): "resnet50",
    ("resnet101", IMAGENET): "resnet101",
    ("vgg16", IMAGENET): "vgg16",
    ("vit_base_patch16_224", SYMMETRIC): "vit_b16",
    ("vit_tiny_patch16_224", SYMMETRIC): "vit_tiny",
    ("deit_small_patch16_224", IMAGENET): "deit_small",
    ("inception_v3", SYMMETRIC): "inception_v3",
    ("inception_resnet_v2", SYMMETRIC): "inception_resnet_v2",
}
# What timm assumes where a configuration is silent.
_DEFAULTS = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": IMAGENET.mean,
    "std": IMAGENET.deviation,
    "num_classes": 1000,
}


def find_port(repository: Repository) -> str | None:
    """Returns the built-in model that computes what the configuration describes, if any."""
    settings = _settings(repository.config)
    name = _PORTS.get((settings["architecture"], _statistics(settings)))
    if name is None or settings.get("model_args"):
        return None
    is_vit = "patch16" in settings["architecture"]
    channels, *size = settings["input_size"]
    pooling = "token" if is_vit else "avg"
    same = (
        (channels, settings["num_classes"]) == (3, 1000)
        and settings.get("global_pool", pooling) == pooling
        and (size == [224, 224] or not (is_vit or name == "vgg16"))  # The others take any size.
    )
    return name if same else None


def load(repository: Repository) -> Pretrained:
    settings, files = _settings(repository.config), repository.weights()
    if not settings["num_classes"]:
        raise ValueError(f"{repository.name} is not a classifier: it has no classes")
    name = find_port(repository)
    if name:
        model = port(name, files)
    else:
        timm = import_extra("timm", extra="torch", needed_by=repository.name)
        with loading(repository):
            module = timm.create_model(f"local-dir:{files[0].parent}", pretrained=True)
        # The network's own arguments may change the input's size and channels.
        settings |= timm.data.resolve_model_data_config(module)
        model = on_best_device(module, *_statistics(settings), channels_last=True)
    channels, height, width = settings["input_size"]
    shape = (height, width, channels)
    if name:
        model.input_shape = shape
    preprocessing = Preprocessing(
        "crop" if settings["crop_mode"] == "center" else "squash",
        settings["crop_pct"],
        settings["interpolation"],
    )
    return Pretrained(model, repository.name, shape, preprocessing, *_classes(settings), files)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the configuration, whose older form is flat already."""
    given = {**config.get("pretrained_cfg", {}), **config}
    return _DEFAULTS | {key: value for key, value in given.items() if value is not None}


def _statistics(settings: Mapping[str, Any]) -> Statistics:
    return Statistics(tuple(settings["mean"]), tuple(settings["std"]))


def _classes(settings: Mapping[str, Any]) -> tuple[Names, Names]:
    """Without labels, timm takes the number of classes to say which part of ImageNet they are."""
    if labels := settings.get("label_names", settings.get("labels")):
        if isinstance(labels, Mapping):  # Names by index, of which some may be left out.
            labels = [labels.get(str(index), index) for index in range(settings["num_classes"])]
        return names_and_ids(labels, settings.get("label_descriptions"))
    if settings["num_classes"] == len(IMAGENET_CLASSES):
        return IMAGENET_CLASSES, IMAGENET_IDS
    import timm.data

    if subset := timm.data.infer_imagenet_subset(dict(settings)):
        classes = timm.data.ImageNetInfo(subset)
        return tuple(classes.label_descriptions()), tuple(classes.label_names())
    return (), ()
