"""Loads the model that `--model` names, and identifies its weights."""

import dataclasses
import hashlib
from collections.abc import Mapping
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
from querax_experiments.data.images import REVISION
from querax_models import Preprocessing, Pretrained


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model, with what the command line needs to know about it."""

    model: Model
    name: str  # What reports call it.
    classes: Classes  # Without names if the model gives none.
    input_shape: tuple[int | None, int | None, int]  # Without a size if it declares none.
    preprocessing: Preprocessing
    weights: str | None  # The file or hub id that was given, valid in any working directory.
    weights_sha256: str | None  # None for a host model whose weights are out of sight.


def load_classifier(
    name: str,
    weights: str | None,
    incremental: bool = False,
    onnx: Mapping[str, Any] | None = None,
    revision: int = REVISION,
) -> Classifier:
    """Loads a model as a run of that `revision` does. `onnx` holds the `--onnx_` flags."""
    if onnx and not is_onnx(name):
        raise ValueError(f"--onnx_{min(onnx)} is only for an .onnx file, and not for {name}")
    given = str(Path(weights).absolute()) if weights and Path(weights).exists() else weights
    if revision == 1 and not is_factory(name):
        name, weights = map(str, querax_models.locate(name, weights))
    found = find_model(name, weights, **(onnx or {}))
    return Classifier(
        model=as_model(querax_models.Incremental(found.model) if incremental else found.model),
        name=found.name,
        classes=Classes(found.class_names, found.wordnet_ids),
        input_shape=found.input_shape,
        preprocessing=found.preprocessing,
        weights=given,
        weights_sha256=weights_sha256(found),
    )


def find_model(name: str, weights: str | None, **onnx: Any) -> Pretrained:
    """Loads a model by its name, or calls a user's `package.module:function` for one."""
    if not is_factory(name):
        return querax_models.pretrained(name, weights, **onnx)
    with user_code.failing_as(f"cannot load the model {name}"):
        network = user_code.find(name)()
    files = (Path(weights),) if weights else ()
    title = f"{name} ({files[0].name})" if files else name
    return Pretrained(network, title, (None, None, 3), Preprocessing(), (), (), files)


def is_factory(name: str) -> bool:
    return ":" in name and not Path(name).exists()


def is_onnx(name: str) -> bool:
    return Path(name).suffix.lower() == ".onnx"


def weights_sha256(found: Pretrained) -> str | None:
    """Returns the hash of a model's files, or else of its parameters, if it shows any."""
    if digests := [file_sha256(file) for file in found.weights_files]:
        return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
    model = as_model(found.model)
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
