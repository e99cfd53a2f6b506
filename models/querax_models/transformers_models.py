"""Reads the configuration that Transformers stores with a model, and loads such a model."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from querax_models.classes import Names, names_and_ids
from querax_models.description import Preprocessing, Pretrained
from querax_models.extras import import_extra
from querax_models.hub import Repository
from querax_models.layers import IMAGENET, SYMMETRIC
from querax_models.registry import port
from querax_models.torch_modules import loading, on_best_device

_PROCESSOR = "preprocessor_config.json"
# The built-in models, by a ViT's width, heads and perceptron's width, and its normalisation.
_PORTS = {
    (768, 12, 3072, SYMMETRIC): "vit_b16",
    (192, 3, 768, SYMMETRIC): "vit_tiny",
    (384, 6, 1536, IMAGENET): "deit_small",
}
# What those ports compute. These are also the defaults of Transformers' ViT.
_VIT = {
    "num_hidden_layers": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "qkv_bias": True,
}
_VIT_PROCESSOR = {
    "do_resize": True,
    "resample": Image.Resampling.BILINEAR,
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}


def find_port(repository: Repository) -> str | None:
    """Returns the built-in model that computes what the configuration describes, if any."""
    config = repository.config
    if config["model_type"] != "vit" or len(config.get("id2label", ())) != 1000:
        return None
    processor = repository.read_json(_PROCESSOR)
    kind = processor.get("image_processor_type", processor.get("feature_extractor_type", "ViT"))
    same = (
        kind.startswith("ViT")
        and processor.get("size") in (224, {"height": 224, "width": 224})
        and _agrees(processor, _VIT_PROCESSOR)
        and _agrees(config, _VIT)
    )
    widths = map(config.get, ("hidden_size", "num_attention_heads", "intermediate_size"))
    statistics = (np.ravel(processor.get(key, [0.5] * 3)) for key in ("image_mean", "image_std"))
    network: Any = (*widths, tuple(map(tuple, statistics)))
    return _PORTS.get(network) if same else None


def _agrees(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    return all(settings.get(key) in (None, default) for key, default in defaults.items())


def load(repository: Repository) -> Pretrained:
    if not repository.find(_PROCESSOR):
        raise ValueError(f"{repository.name} is not an image classifier: it has no {_PROCESSOR}")
    config = repository.config
    files, classes = repository.weights(), _classes(config)
    if name := find_port(repository):
        model = port(name, files)
        return Pretrained(model, repository.name, (224, 224, 3), Preprocessing(), *classes, files)
    transformers = import_extra("transformers", extra="torch", needed_by=repository.name)
    import_extra("torchvision", extra="torch", needed_by=repository.name)
    if "quantization_config" in config:
        raise ValueError(f"{repository.name} is quantised, which may need code from the hub")
    with loading(repository):
        module = _module(transformers, files[0].parent)
        processor = transformers.AutoImageProcessor.from_pretrained(
            files[0].parent, trust_remote_code=False
        )
        mode = "L" if config.get("num_channels") == 1 else "RGB"
        black, white = (_processed(processor, mode, level=level) for level in ("black", "white"))
        preprocessing = _preprocessing(processor, mode, side=min(black.shape[:2]))
    if getattr(processor, "do_flip_channel_order", False):
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    # Processors scale and shift in several ways, and two levels tell the result of them all.
    deviation = 1 / (white - black)[0, 0]
    model = on_best_device(module, -black[0, 0] * deviation, deviation)
    return Pretrained(model, repository.name, black.shape, preprocessing, *classes, files)


def _module(transformers: Any, folder: Path) -> Any:
    # A configuration could otherwise name an implementation that is code on the hub.
    module, report = transformers.AutoModelForImageClassification.from_pretrained(
        folder,
        trust_remote_code=False,
        attn_implementation=None,
        experts_implementation=None,
        dtype="float32",
        output_loading_info=True,
    )
    # Transformers fills missing weights with random numbers, as for a model with no head.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it is not a trained classifier, as it lacks {', '.join(missing[:4])}")
    return module


def _processed(
    processor: Any,
    mode: str,
    size: tuple[int, int] = (64, 64),
    level: str = "black",
    **options: Any,
) -> Any:
    """Returns what the processor makes of a plain picture, with the channels last."""
    (pixels,) = processor(Image.new(mode, size, level), **options)["pixel_values"]
    return np.asarray(pixels, np.float64).transpose(1, 2, 0)


def _preprocessing(processor: Any, mode: str, side: int) -> Preprocessing:
    """Finds how the processor resizes, from the shapes that it gives before it crops."""
    wide, tall = (
        _processed(processor, mode, size, do_center_crop=False).shape[:2]
        for size in ((128, 64), (64, 128))
    )
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    if type(processor).__name__.startswith("ConvNext") and side < 384:  # It crops as it resizes.
        return Preprocessing("crop", processor.crop_pct, interpolation)
    fraction = side / min(wide)
    if math.floor(side / fraction) < min(wide):
        fraction = math.nextafter(fraction, 0)
    return Preprocessing("squash" if wide == tall else "crop", fraction, interpolation)


def _classes(config: Mapping[str, Any]) -> tuple[Names, Names]:
    by_label = config.get("id2label", {})
    labels = [by_label[label] for label in sorted(by_label, key=int)]
    return ((), ()) if labels[:1] == ["LABEL_0"] else names_and_ids(labels)
