"""Adapters that give every classifier one form: a batch of images in, outputs out."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Array, Float

from querax.answers import Outputs
from querax.settings import require_choice
from querax.types import Images

# GPUs and TPUs default to 10 or 7 bits of mantissa, which would erase small probes
# and move the decision boundary from one batch size to the next.
_PRECISION = "highest"


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["params"], meta_fields=["apply", "outputs"]
)
@dataclasses.dataclass(frozen=True)
class JaxModel:
    """A classifier that JAX can trace. New `params` of the same shapes do not recompile.

    Attributes:
        apply: Maps `params` and `[B, H, W, C]` float32 images in [0, 1] to outputs.
        params: Any pytree of arrays.
        outputs: "logits", "probabilities", "sigmoid" (independent scores in [0, 1]) or
            "labels" (`[B]`, or the top K as `[B, K]`, best first).

    Example:
        >>> linear = lambda weights, batch: batch.reshape(len(batch), -1) @ weights
        >>> querax.JaxModel(linear, jnp.ones((192, 10)))(images).shape
        (2, 10)
    """

    apply: Callable[[Any, Images], Array]
    params: Any = None
    outputs: Outputs = "logits"

    def __post_init__(self) -> None:
        require_choice("outputs", self.outputs, get_args(Outputs))

    def __call__(self, images: Images) -> Array:
        with jax.default_matmul_precision(_PRECISION):
            return _one_row_each(self.apply(self.params, images), len(images))


@dataclasses.dataclass(frozen=True)
class HostModel:
    """A classifier outside JAX: PyTorch, ONNX Runtime, a web service.

    Attributes:
        function: Maps a NumPy batch of `[B, H, W, C]` float32 images in [0, 1] to
            outputs. Finished images are left out, so B varies.
        outputs: As for `JaxModel`.
        backward: Only for white-box attacks. It is called right after `function`, with
            the same images and a gradient with respect to their outputs, and returns
            that gradient with respect to the images.

    Example:
        >>> service = querax.HostModel(lambda batch: model(batch).argmax(axis=1), outputs="labels")
        >>> service(images).shape
        (2,)
    """

    function: Callable[[np.ndarray], Any]
    outputs: Outputs = "logits"
    backward: Callable[[np.ndarray, np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        require_choice("outputs", self.outputs, get_args(Outputs))

    def __call__(self, images: Images | Float[np.ndarray, "b h w c"]) -> np.ndarray:
        # Both are copies, since a function may work in place or reuse its output buffer.
        output = self.function(np.array(images))
        if isinstance(output, Mapping | tuple) or np.asarray(output).dtype == object:
            raise ValueError(f"the model must return an array, not a {type(output).__name__}")
        return _one_row_each(np.asarray(output).copy(), len(images))


Model = JaxModel | HostModel


def as_model(model: Any) -> Model:
    """Accepts an adapter, a Flax NNX module, or a JAX function from images to logits."""
    if isinstance(model, JaxModel | HostModel):
        return model
    if hasattr(model, "apply") and not jax.tree_util.is_tree_node(type(model)):
        raise ValueError(
            "wrap a Linen module as querax.JaxModel(module.apply, variables), "
            "and a PyTorch module in querax.HostModel"
        )
    if not callable(model):
        raise ValueError(f"the model must be callable, not {type(model).__name__}")
    is_pytree = jax.tree_util.is_tree_node(type(model))
    return JaxModel(_call_module, model if is_pytree else jax.tree_util.Partial(model))


def _call_module(module: Any, images: Images) -> Array:
    # A fresh copy belongs to the current trace, so a module may update its own variables.
    return jax.tree.map(lambda leaf: leaf, module)(images)


def _one_row_each(output: Any, images: int) -> Any:
    shape = getattr(output, "shape", None)
    if shape is None or shape[:1] != (images,):
        found = f"a {type(output).__name__}" if shape is None else f"shape {shape}"
        raise ValueError(f"the model must return one row per image, but {images} gave {found}")
    return output
