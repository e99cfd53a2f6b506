"""Loads a classifier by its name, whichever library it comes from."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from querax.answers import Outputs
from querax_models import onnx_models, registry, timm_models, transformers_models
from querax_models.description import Pretrained
from querax_models.hub import Location, Repository, is_repository


def pretrained(
    name: Location,
    weights: Location | None = None,
    *,
    mean: float | Sequence[float] | None = None,
    deviation: float | Sequence[float] | None = None,
    outputs: Outputs | None = None,
) -> Pretrained:
    """Returns a classifier of `[B, H, W, C]` images in [0, 1], with its description.

    A model from timm or Transformers runs as a Flax port if its configuration names the
    same network and normalisation as a built-in model. Otherwise it runs in PyTorch, on a
    GPU if there is one. Code from a repository is never run.

    Args:
        name: One of `MODELS`; the hub id of a timm or Transformers image classifier, or a
            folder with its files; an `.onnx` file; or a file of weights, whose tensors
            say which built-in model they fit.
        weights: Only for one of `MODELS`: a safetensors file, a PyTorch state dict, or a
            hub id. The default is the card's `hub_id`.
        mean: Only for ONNX: subtracted from the images in [0, 1]. It is one number or one
            for each channel, and 0 by default.
        deviation: Only for ONNX: divides the images after that. It is 1 by default.
        outputs: Only for ONNX: what the graph returns, as for `querax.JaxModel`.

    Raises:
        ValueError: The model cannot be used, or needs an extra that is not installed.
        OSError: A file is missing, or cannot be downloaded. Both messages are one line.

    Example:
        >>> found = pretrained("timm/resnet18.a1_in1k")  # doctest: +SKIP
        >>> found.input_shape, found.preprocessing.crop_fraction  # doctest: +SKIP
        ((224, 224, 3), 0.95)
    """
    if weights is not None and not registry.is_bare_name(name):
        raise ValueError(f"with `weights`, the model must be one of {', '.join(registry.MODELS)}")
    options: dict[str, Any] = {"mean": mean, "deviation": deviation, "outputs": outputs}
    given = {key: value for key, value in options.items() if value is not None}
    if Path(name).suffix.lower() == ".onnx":
        return onnx_models.load(Path(name), **given)
    if given:
        raise ValueError(f"`{min(given)}` is only for an ONNX file, and {name} has its own")
    if registry.is_bare_name(name):
        return _built_in(str(name), weights)
    if is_repository(name):
        repository = Repository(name)
        if library := _library(repository):
            return library.load(repository)
    found = _built_in(*registry.locate(name))
    return dataclasses.replace(found, name=Path(name).name if Path(name).exists() else str(name))


def load(name: Location, weights: Location | None = None, **options: Any) -> Any:
    """Returns only the model of `pretrained`, whose arguments it takes.

    Example:
        >>> import numpy as np
        >>> load("resnet18")(np.zeros((2, 224, 224, 3), np.float32)).shape  # doctest: +SKIP
        (2, 1000)
    """
    return pretrained(name, weights, **options).model


def _library(repository: Repository) -> Any:
    """Returns our module for the library that wrote a repository's configuration, or None."""
    if "architecture" in repository.config:
        return timm_models
    return transformers_models if "model_type" in repository.config else None


def _built_in(name: str, weights: Location | None) -> Pretrained:
    card = registry.card(name)
    # The CIFAR-10 and VOC models are in no library, so no configuration can describe them.
    if card.hub_id and weights and weights != card.hub_id and is_repository(weights):
        repository = Repository(weights)
        if library := _library(repository):
            if library.find_port(repository) != name.removesuffix("_adv"):
                raise ValueError(
                    f"the configuration of {weights} names another network or normalisation "
                    f"than {name}'s; give it as the model, and not as the weights"
                )
            return library.load(repository)
    files = (registry.weights_file(name, weights),)
    return Pretrained(
        registry.port(name, files),
        name if weights is None else f"{name} ({Path(weights).name})",
        (card.image_size, card.image_size, 3),
        card.preprocessing,
        card.class_names,
        card.wordnet_ids,
        files,
    )
