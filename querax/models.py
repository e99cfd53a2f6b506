"""Adapters that give every classifier one form: a batch of images in, outputs out."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from querax.answers import Outputs
from querax.settings import require_choice, require_integer
from querax.types import AnyImages, Images


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params"],
    meta_fields=["apply", "outputs", "matmul_precision"],
)
@dataclasses.dataclass(frozen=True)
class JaxModel:
    """A classifier that JAX can trace. New `params` of the same shapes do not recompile.

    Attributes:
        apply: Maps `params` and `[B, H, W, C]` float32 images in [0, 1] to outputs.
        params: Any pytree of arrays.
        outputs: "logits", "probabilities", "sigmoid" (independent scores in [0, 1]) or
            "labels" (`[B]`, or the top K as `[B, K]`, best first).
        matmul_precision: For `jax.default_matmul_precision`. GPUs and TPUs default to 10 or 7
            bits of mantissa, which would erase small probes and move the decision boundary
            from one batch size to the next.

    Example:
        >>> linear = lambda weights, batch: batch.reshape(len(batch), -1) @ weights
        >>> querax.JaxModel(linear, jnp.ones((192, 10)))(images).shape
        (2, 10)
    """

    apply: Callable[[Any, Images], Array]
    params: Any = None
    outputs: Outputs = "logits"
    matmul_precision: str = "highest"

    def __post_init__(self) -> None:
        require_choice("outputs", self.outputs, get_args(Outputs))

    def __call__(self, images: Images) -> Array:
        with jax.default_matmul_precision(self.matmul_precision):
            return _one_row_each(self.apply(self.params, images), len(images))

    def fast(self) -> JaxModel:
        """Returns a copy for tensor cores: in TF32, or in float16 if `params` has `in_float16`."""
        params = self.params.in_float16() if hasattr(self.params, "in_float16") else self.params
        return dataclasses.replace(self, params=params, matmul_precision="tensorfloat32")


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
        calls_in_flight: How many calls a run may make at once, each from its own thread and
            of at most `batch_size` rows. It hides the delay of a slow service.
        takes_8_bit: Whether the model takes only 8-bit images, as a service that is sent
            PNG files does. Every value that it gets is then a multiple of 1/255. This
            implies `quantize`, and an attack that needs finer queries is refused.
        takes_device_arrays: A subclass sets this class attribute to be handed `jax.Array`
            batches on JAX's device. They are not copies, so it must not write to them.

    Example:
        >>> service = querax.HostModel(lambda batch: model(batch).argmax(axis=1), outputs="labels")
        >>> service(images).shape
        (2,)
    """

    function: Callable[[Any], Any]
    outputs: Outputs = "logits"
    backward: Callable[[Any, np.ndarray], Any] | None = None
    calls_in_flight: int = 1
    takes_8_bit: bool = False

    takes_device_arrays: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_choice("outputs", self.outputs, get_args(Outputs))
        require_integer("calls_in_flight", self.calls_in_flight, minimum=1)
        require_choice("takes_8_bit", self.takes_8_bit)
        if self.backward is not None and self.calls_in_flight > 1:
            raise ValueError("`backward` must follow its own call, so calls_in_flight must be 1")

    def __call__(self, images: AnyImages) -> np.ndarray:
        output = self.function(self.handed_over(images))
        if isinstance(output, Mapping | tuple) or np.asarray(output).dtype == object:
            raise ValueError(f"the model must return an array, not a {type(output).__name__}")
        # A function may reuse its output buffer.
        return _one_row_each(np.asarray(output).copy(), len(images))

    def handed_over(self, images: AnyImages) -> AnyImages:
        """Returns a batch as the model takes it. NumPy gets a copy, which it may write to."""
        return jnp.asarray(images) if self.takes_device_arrays else np.array(images)

    def with_function(self, function: Callable[[Any], Any]) -> Self:
        """Returns a model of the same class and settings that calls another function."""
        other = copy.copy(self)
        object.__setattr__(other, "function", function)
        return other


Model = JaxModel | HostModel


def as_model(model: Any) -> Model:
    """Accepts an adapter, a Flax NNX module, or a JAX function from images to logits."""
    if isinstance(model, JaxModel | HostModel):
        return model
    if hasattr(model, "apply") and not jax.tree_util.is_tree_node(type(model)):
        raise ValueError(
            "wrap a Linen module as querax.JaxModel(module.apply, variables), "
            "and a PyTorch module in querax.TorchModel"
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
