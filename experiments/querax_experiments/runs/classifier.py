"""Loads the model that `--model` names, and identifies its weights."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

import querax_models
from querax import HostModel
from querax.answers import Outputs
from querax.checks import evaluate
from querax.models import Model, as_model
from querax_experiments import user_code
from querax_experiments.data.classes import Classes
from querax_experiments.data.datasets import file_sha256


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model, with what the command line needs to know about it."""

    model: Model
    name: str  # What reports call it.
    classes: Classes  # Without names if the model is a user's.
    image_size: int | None  # The side of its images; None if the model is a user's.
    weights: str | None  # The file or hub id that was given, valid in any working directory.
    weights_sha256: str | None  # None for a host model whose weights are out of sight.


def load_classifier(name: str, weights: str | None, incremental: bool = False) -> Classifier:
    """Loads a built-in model, or calls a user's `package.module:function` for one."""

    def adapt(network: Any) -> Model:
        return as_model(querax_models.Incremental(network) if incremental else network)

    given = str(Path(weights).absolute()) if weights and Path(weights).is_file() else weights
    title = readable_name(name, weights)
    if not is_factory(name):
        name, file = querax_models.locate(name, weights)
        card, model = querax_models.card(name), adapt(querax_models.load(name, file))
        classes = Classes(card.class_names, card.wordnet_ids)
        return Classifier(model, title, classes, card.image_size, given, file_sha256(file))
    with user_code.failing_as(f"cannot load the model {name}"):
        network = user_code.find(name)()
    model = adapt(network)
    digest = file_sha256(Path(weights)) if weights else parameters_sha256(model)
    return Classifier(model, title, Classes(()), None, given, digest)


def is_factory(name: str) -> bool:
    return ":" in name and not Path(name).is_file()


def readable_name(model: str, weights: str | None) -> str:
    """Names a model and its weights, without the folders that their files are in."""

    def short(name: str) -> str:
        return Path(name).name if Path(name).is_file() else name

    return f"{short(model)} ({short(weights)})" if weights else short(model)


def parameters_sha256(model: Any) -> str | None:
    leaves = [] if isinstance(model, HostModel) else jax.tree.leaves(model)
    digest = hashlib.sha256()
    for leaf in leaves:
        if not jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
            digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest() if leaves else None


def require_declared_form(output: np.ndarray, outputs: Outputs) -> None:
    fits = np.issubdtype(output.dtype, np.integer) if outputs == "labels" else output.ndim == 2
    if not fits:
        raise ValueError(
            f"it returned {output.dtype} shaped {output.shape}, which does not fit "
            f"outputs={outputs!r}: scores are [B, classes], and outputs='labels' takes integers"
        )


def rank_labels(output: np.ndarray, outputs: Outputs) -> Int[np.ndarray, "images places"]:
    """Returns all the labels that the model shows for each image, best first."""
    if outputs == "labels":
        return output.reshape(len(output), -1)
    return np.argsort(-output.astype(np.float64), axis=1, kind="stable")


def top_labels(model: Model, images: np.ndarray, count: int) -> Int[np.ndarray, "images count"]:
    """Returns the best labels of a built-in model, which needs no watching."""
    return rank_labels(evaluate(model, images), model.outputs)[:, :count]
