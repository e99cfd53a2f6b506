"""Finds the images and weights of a model, in the folder that `--data` names."""

import argparse
import pkgutil
from typing import Any

import querax_models

Options = argparse.Namespace  # The flags of `python -m benchmarks`.


def image_folder(options: Options, model: str) -> str:
    name = "cifar10_test" if model.startswith("cifar10") else "imagenet"
    return options.images or str(options.data / name)


def image_size(options: Options, model: str) -> int:
    return int(options.image_size or querax_models.card(model).image_size)


def local_weights(options: Options, model: str) -> str | None:
    file = options.data / "weights" / f"{model}.safetensors"
    return str(file) if file.exists() else None


def load_model(name: str, weights: str | None = None) -> Any:
    """Loads a built-in model, or calls `package.module:function` for one."""
    return pkgutil.resolve_name(name)() if ":" in name else querax_models.load(name, weights)


def model_flags(options: Options, model: str, **more: Any) -> list[str]:
    """Returns the flags with which `querax attack` attacks this model on its images."""
    flags = {name: getattr(options, name) for name in ("image_size", "width", "batch_size")}
    flags |= {"model": model, "weights": local_weights(options, model)}
    flags |= {"images": image_folder(options, model), **more}
    return [f"--{name}={value}" for name, value in flags.items() if value]
