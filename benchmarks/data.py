"""Finds the images, models and attacks that the flags name."""

import argparse
import pkgutil
import shlex
from typing import Any

import querax
import querax_models
from querax_experiments.catalog import parse_attack
from querax_experiments.runs.surrogates import load_surrogate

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


def attack_flags(text: str) -> list[str]:
    """Splits the text of `--attack`, which flags for this attack alone may follow."""
    return shlex.split(f"--attack={text}")


def load_attack(text: str) -> querax.Attack:
    """Builds an attack for a timing, in which only `--surrogate` may follow it."""
    flags = dict(flag.partition("=")[::2] for flag in attack_flags(text))
    name, surrogates = flags.pop("--attack"), flags.pop("--surrogate", "").split(",")
    if flags:
        raise ValueError(f"in a timing, only --surrogate may follow an attack, not {min(flags)}")
    return parse_attack(name, [load_surrogate(each).model for each in surrogates if each])
